//! The rules that span fields or objects, as far as they can be checked without opening anything.

mod access;
mod identity;
mod scheduling;
mod secrets;
mod storage;

pub use storage::describe_overlap;

use crate::fault::Fault;
use crate::model::Document;

impl Document {
    /// A new document has passed this. Do it again after changing a field in place, as by assigning NSIDs.
    pub fn check(&self) -> Result<(), Fault> {
        identity::check_subsystems(self)?;
        access::check_roles(self)?;
        access::check_sockets(self)?;
        for (name, volume) in &self.volumes {
            identity::check_references(self, name, volume)?;
            storage::check_volume(name, volume)?;
        }
        identity::check_namespaces(self)?;
        secrets::check_requirements(self)?;
        scheduling::check(self)?;
        self.check_slices(|_, size_bytes| size_bytes)
    }
}
