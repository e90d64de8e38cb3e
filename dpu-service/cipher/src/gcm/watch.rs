//! Looking at the header while a volume is open, with or without I/O. It runs on the reactor that opened it.

use std::sync::{Arc, Weak};
use std::time::Duration;

use forebay_block::{Channel, IoError};
use forebay_reactor::Reactor;
use tokio::sync::oneshot;

use super::Gcm;
use super::challenge::ANSWER_EVERY;
use super::header::Header;
use super::health::Halt;
use crate::CipherError;

const FOLLOW_EVERY: Duration = Duration::from_secs(1);

/// Goes on until the sender of `stop` is dropped.
pub fn start(volume: &Arc<Gcm>, reactor: &Reactor, stop: oneshot::Receiver<()>) {
    let period = if volume.read_only { FOLLOW_EVERY } else { ANSWER_EVERY };
    let watching = watch(Arc::downgrade(volume), reactor.clone(), period);
    reactor.spawn(async move {
        tokio::select! {
            biased;
            _ = stop => {}
            () = watching => {}
        }
    });
}

async fn watch(volume: Weak<Gcm>, reactor: Reactor, period: Duration) {
    let mut disk = None;
    loop {
        reactor.sleep(period).await;
        let Some(volume) = volume.upgrade() else { return };
        let disk = disk.get_or_insert_with(|| volume.device.clone().channel(&reactor));
        // I/O makes its own check where it must have an answer.
        let _ = match volume.read_only {
            true => volume.follow_header(&**disk).await,
            false => volume.check_header(&**disk, &reactor).await.map(drop),
        };
    }
}

impl Gcm {
    /// Halts a reader whose keys are no longer the volume's. A header that is damaged says nothing.
    pub(super) async fn follow_header(&self, disk: &dyn Channel) -> Result<(), IoError> {
        let copies = match Header::load(disk, self.device.geometry().size_bytes).await {
            Ok(copies) => copies,
            Err(CipherError::Io(error)) => return Err(error),
            Err(_) => return Ok(()),
        };
        let newest = &copies[0].header;
        let keys = self.keys.get();
        self.summarize(newest);
        if newest.is_erased() {
            self.halt(Halt::Erased);
        } else if !newest.is_signed_by(keys.current()) {
            self.halt(Halt::Rekeyed);
        } else if !newest.is_reencrypting() && !keys.retired().is_empty() {
            self.keys.set(&keys.without_retired());
        }
        self.running()
    }
}
