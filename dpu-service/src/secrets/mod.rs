//! Fetches volumes' keys and NVMe-oF secrets. A document holds only references to them: a file or a command.

mod cache;
mod hosts;

pub(crate) use cache::SecretCache;
pub(crate) use hosts::{HostSecrets, NewHostSecrets, Outcome, changed_hosts};
