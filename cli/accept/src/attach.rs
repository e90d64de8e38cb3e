//! The test's attachments: one for each workload, within its tenant's caps.

use std::sync::Arc;
use std::time::{Duration, Instant};

use forebay_admin::Control;
use forebay_gpu_client::{Client, Options, Volume};
use forebay_host_shim::{Attachment, Namespace};
use parking_lot::Mutex;

use crate::error::{Error, Result};

/// How long the service may take to give back what an attachment held of its tenant's caps.
const RELEASE_TIME: Duration = Duration::from_secs(10);

pub struct Attached {
    pub tenant: String,
    pub client: Client,
    /// What the client is told in place of the service's next list of namespaces.
    injected: Arc<Mutex<Option<Namespace>>>,
}

impl Attached {
    /// Two of the tenants may be the same.
    pub fn all(control: &Control, tenants: [&str; 3], options: &Options) -> Result<[Self; 3]> {
        let attach = |index: usize| Self::new(control, tenants[index], options.clone());
        // The pair that shares a tenant, if any, is all but the workload `other`.
        let Some(other) = (0..3).find(|other| tenants[(other + 1) % 3] == tenants[(other + 2) % 3]) else {
            return Ok([attach(0)?, attach(1)?, attach(2)?]);
        };
        let [first, second] = Self::pair(control, tenants[(other + 1) % 3], options)?;
        let mut all = [first, second, attach(other)?];
        all[other..].rotate_right(1);
        Ok(all)
    }

    /// Two attachments of one tenant, which share its queues evenly.
    fn pair(control: &Control, tenant: &str, options: &Options) -> Result<[Self; 2]> {
        let attach = |queues| Self::new(control, tenant, options.clone().queues(queues));
        let connections = || control.tenant_activity(tenant).map(|it| it.connections);
        let held_before = connections()?;
        let mut first = attach(0)?;
        let mut second = attach(0);
        // Left to the service, the first takes all the queues that the caps have room for.
        let taken = first.client.queues();
        let left = second.as_ref().map_or(0, |it| it.client.queues());
        if taken > left + 1 {
            drop((first, second));
            let dropped = Instant::now();
            while connections()? > held_before && dropped.elapsed() < RELEASE_TIME {
                std::thread::sleep(Duration::from_millis(10));
            }
            first = attach((taken + left) / 2)?;
            second = attach(0);
        }
        Ok([first, second.map_err(|cause| Error::SecondAttachment(Box::new(cause)))?])
    }

    fn new(control: &Control, tenant: &str, options: Options) -> Result<Self> {
        let injected = Arc::new(Mutex::new(None));
        let address = control.address.to_string();
        let client = Client::attach_by(&address, tenant, &control.with_tls(options), |request| {
            let mut attachment = Attachment::open(&request)?;
            let listed = attachment.namespaces;
            let injected = injected.clone();
            attachment.namespaces =
                Box::new(move || injected.lock().take().map_or_else(&listed, |it| Ok(vec![it])));
            Ok(attachment)
        });
        let client = client.map_err(|cause| Error::Attach(tenant.into(), cause))?;
        Ok(Self { tenant: tenant.into(), client, injected })
    }

    /// Tells the kernels that the tenant has an NSID that it lacks, so that they pass its commands on.
    pub fn inject_namespace(&self, nsid: u32, like: &Volume) -> Result<Volume> {
        let name = format!("NSID {nsid}");
        let size_bytes = like.size_bytes();
        let block_size = like.block_size();
        let namespace =
            Namespace { volume: name.clone(), nsid, size_bytes, block_size, ..Default::default() };
        *self.injected.lock() = Some(namespace);
        Ok(self.client.volume(&name)?)
    }
}
