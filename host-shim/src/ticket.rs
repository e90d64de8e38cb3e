//! What the service needs to resume an attachment. It grows as the client learns of volumes.

use forebay_control::v1::{Namespace, NamespacesRequest};
use parking_lot::Mutex;

use crate::Error;
use crate::control::Control;

pub(crate) struct Ticket {
    bytes: Mutex<Vec<u8>>,
    /// Held for a call that replaces the bytes, so that none undoes another.
    updating: Mutex<()>,
}

impl Ticket {
    pub fn new(bytes: Vec<u8>) -> Self {
        Self { bytes: Mutex::new(bytes), updating: Mutex::new(()) }
    }

    pub fn get(&self) -> Vec<u8> {
        self.bytes.lock().clone()
    }

    /// Lists the tenant's volumes, and has the service bind the attachment to them.
    pub fn namespaces(&self, control: &Control, tenant: &str) -> Result<Vec<Namespace>, Error> {
        let _updating = self.updating.lock();
        let response =
            control.namespaces(NamespacesRequest { tenant: tenant.into(), resume_ticket: self.get() })?;
        if !response.resume_ticket.is_empty() {
            *self.bytes.lock() = response.resume_ticket;
        }
        Ok(response.namespaces)
    }
}
