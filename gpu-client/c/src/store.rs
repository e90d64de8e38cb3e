//! A client's way to its volumes' stores. Calls need CPU lanes, so a client on a GPU gets a second attachment.

use std::collections::HashMap;
use std::sync::Arc;

use forebay_gpu_client::{Client, HostVolume, Lanes, Launcher, Options, Volume};
use parking_lot::Mutex;

use crate::failure::{Failure, invalid};

const ERASE_VOLUME: u32 = 1;

pub(crate) fn erases(flags: u32) -> Result<bool, Failure> {
    if flags & !ERASE_VOLUME == 0 {
        Ok(flags != 0)
    } else {
        Err(invalid(format!("{flags:#x} are unknown flags")))
    }
}

/// What the client has attached to, and how.
pub(crate) struct Target {
    pub control: String,
    pub tenant: String,
    pub options: Options,
}

#[derive(Default)]
struct Made {
    own: Option<Arc<Launcher>>,
    host: Option<Arc<Launcher>>,
    disks: HashMap<String, Arc<HostVolume>>,
}

pub(crate) struct Stores {
    target: Target,
    client: Client,
    made: Mutex<Made>,
}

impl Stores {
    pub fn new(target: Target, client: &Client) -> Self {
        Self { target, client: client.clone(), made: Mutex::default() }
    }

    fn own(&self, made: &mut Made) -> Result<Arc<Launcher>, Failure> {
        let launcher = made.own.take().map_or_else(|| Launcher::new(&self.client).map(Arc::new), Ok)?;
        Ok(made.own.insert(launcher).clone())
    }

    /// What moves bytes between a volume and the kernels' memory.
    pub fn launcher(&self, volume: &str) -> Result<(Arc<Launcher>, Volume), Failure> {
        Ok((self.own(&mut self.made.lock())?, self.client.volume(volume)?))
    }

    pub fn disk(&self, volume: &str) -> Result<Arc<HostVolume>, Failure> {
        let made = &mut *self.made.lock();
        if let Some(disk) = made.disks.get(volume) {
            return Ok(disk.clone());
        }
        let Target { control, tenant, options } = &self.target;
        let host = match made.host.clone() {
            Some(host) => host,
            None if self.client.gpu().is_none() => self.own(made)?,
            None => {
                Launcher::new(&Client::attach(control, tenant, options.clone().lanes(Lanes::Cpu))?)?.into()
            }
        };
        made.host = Some(host.clone());
        let found = host.client().volume(volume)?;
        Ok(made.disks.entry(volume.into()).or_insert(HostVolume::new(host, found)?.into()).clone())
    }
}
