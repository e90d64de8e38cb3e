//! The test's attachments: one for each workload, within its tenant's caps.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use forebay_gpu_client::{Client, Options, Volume};
use forebay_host_shim::{Attachment, Namespace};

use crate::client::Control;

/// How long the service may take to give back what an attachment held of its tenant's caps.
const RELEASE_TIME: Duration = Duration::from_secs(10);

pub struct Attached {
    pub client: Client,
    /// What the client is told in place of the service's next list of volumes.
    pretence: Arc<Mutex<Option<Namespace>>>,
}

impl Attached {
    /// Two of the tenants may be the same.
    pub fn all(control: &Control, tenants: [&str; 3], options: &Options) -> Result<[Self; 3]> {
        let attach = |index: usize, queues| {
            Self::new(control, tenants[index], options.clone().queues(queues))
                .with_context(|| format!("cannot attach as {:?}", tenants[index]))
        };
        let pair = [(0, 1, 2), (0, 2, 1), (1, 2, 0)].into_iter().find(|it| tenants[it.0] == tenants[it.1]);
        let Some((first, second, other)) = pair else {
            return Ok([attach(0, 0)?, attach(1, 0)?, attach(2, 0)?]);
        };
        let held_before = connections(control, tenants[first])?;
        let (mut one, mut two) = (attach(first, 0)?, attach(second, 0));
        // Left to the service, the first takes all the queues that the caps have room for.
        let (taken, left) = (one.client.queues(), two.as_ref().map_or(0, |it| it.client.queues()));
        if taken > left + 1 {
            drop((one, two));
            let dropped = Instant::now();
            while connections(control, tenants[first])? > held_before && dropped.elapsed() < RELEASE_TIME {
                std::thread::sleep(Duration::from_millis(10));
            }
            (one, two) = (attach(first, (taken + left) / 2)?, attach(second, 0));
        }
        let two = two.context("a tenant with two workloads needs two attachments")?;
        let mut all = [(first, one), (second, two), (other, attach(other, 0)?)];
        all.sort_by_key(|(index, _)| *index);
        Ok(all.map(|(_, attached)| attached))
    }

    fn new(control: &Control, tenant: &str, options: Options) -> Result<Self> {
        let pretence = Arc::new(Mutex::new(None));
        let (address, options) = (control.address()?.to_string(), control.with_tls(options));
        let client = Client::attach_by(&address, tenant, &options, |request| {
            let (mut attachment, pretence) = (Attachment::open(&request)?, pretence.clone());
            let listed = attachment.namespaces;
            attachment.namespaces = Box::new(move || {
                let pretended = pretence.lock().expect("nothing panics here").take();
                pretended.map_or_else(&listed, |namespace| Ok(vec![namespace]))
            });
            Ok(attachment)
        })?;
        Ok(Self { client, pretence })
    }

    /// Tells the kernels that the tenant has an NSID that it lacks, so that they pass its commands on.
    pub fn pretend(&self, nsid: u32, like: &Volume) -> Result<Volume> {
        let (volume, size_bytes, block_size) = (format!("NSID {nsid}"), like.size_bytes(), like.block_size());
        *self.pretence.lock().expect("nothing panics here") =
            Some(Namespace { volume: volume.clone(), nsid, size_bytes, block_size, ..Namespace::default() });
        Ok(self.client.volume(&volume)?)
    }
}

fn connections(control: &Control, tenant: &str) -> Result<u64> {
    Ok(control.activity()?.tenants.iter().find(|it| it.name == tenant).map_or(0, |it| it.connections))
}
