//! Attaches to a service and maps its rings; takes no part in I/O.
//!
//! Once [`Attachment::open`] has returned, nothing here runs until it is called again: there is no
//! thread and no heartbeat. The service notices the end of the process by its socket closing.

mod control;
mod error;
mod rings;

use std::os::unix::net::UnixStream;
use std::time::Duration;

use forebay_control::Address;
use forebay_control::v1::attach_response::Link;
use forebay_queue::Layout;

pub use error::Error;
pub use forebay_control::v1::Namespace;
pub use rings::Rings;

/// How long any step of attaching or detaching may take.
const PATIENCE: Duration = Duration::from_secs(10);

/// One client's rings in a service. Dropping it detaches, and waits for the service to drain.
pub struct Attachment {
    id: u64,
    control: Address,
    tenant: String,
    link: UnixStream,
    rings: Rings,
}

impl Attachment {
    /// `control` is `unix:PATH` or a path. Zero for `queues` or `depth` leaves the choice to the service.
    pub fn open(control: &str, tenant: &str, queues: u32, depth: u32) -> Result<Self, Error> {
        let control: Address = control.parse()?;
        let offer = control::attach(&control, tenant, queues, depth)?;
        let layout = Layout::new(offer.queues, offer.depth)
            .ok()
            .filter(|_| offer.ring_version == forebay_queue::VERSION);
        let (Some(layout), Some(Link::SharedMemory(link))) = (layout, offer.link) else {
            return Err(Error::Refused(
                "it offers rings that this client cannot use; upgrade the client".into(),
            ));
        };
        let (link, rings) = rings::receive(&control.link_path(), &link.token, layout)?;
        Ok(Self { id: offer.id, control, tenant: tenant.into(), link, rings })
    }

    /// The number under which `forebay status` lists the attachment.
    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn tenant(&self) -> &str {
        &self.tenant
    }

    pub fn rings(&self) -> &Rings {
        &self.rings
    }

    /// Asks the service which volumes the tenant has now.
    pub fn namespaces(&self) -> Result<Vec<Namespace>, Error> {
        control::namespaces(&self.control, &self.tenant)
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        // If the service is gone or stuck there is nobody to tell, and its mapping is its own.
        if self.link.shutdown(std::net::Shutdown::Write).is_ok() {
            let _ = std::io::copy(&mut self.link, &mut std::io::sink());
        }
    }
}
