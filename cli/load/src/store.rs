//! Load on a volume that holds a store.

use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use forebay_admin::Control;
use forebay_gpu_client::{HostVolume, Lanes, Launcher, Options};

use crate::error::Result;

/// Longer than a store takes to learn that an attachment has ended.
const LULL: Duration = Duration::from_millis(600);
const PATIENCE: Duration = Duration::from_secs(30);

/// A store logs and trims for a moment after its last change. Raw reads would see those bytes change.
pub fn wait_for_store(control: &Control, name: &str) -> Result<()> {
    if control.volume(name)?.store.is_some() {
        let started = Instant::now();
        sleep(LULL);
        while started.elapsed() < PATIENCE && control.volume(name)?.store.is_some_and(|store| store.busy) {
            sleep(LULL);
        }
    }
    Ok(())
}

/// A store refuses raw writes, so one on a scratch volume goes first.
pub fn erase_scratch_store(control: &Control, tenant: Option<&str>, name: &str) -> Result<()> {
    if control.volume(name)?.store.is_some() {
        let (client, volume) = control.attach(tenant, name, Options::default().lanes(Lanes::Cpu))?;
        if volume.is_scratch() {
            forebay_catalogue::erase_for_blocks(&HostVolume::new(
                Arc::new(Launcher::new(&client)?),
                volume,
            )?)?;
        }
    }
    Ok(())
}
