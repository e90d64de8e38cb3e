//! Polls the header of an open volume, even an idle one, so that a reader sees a rotation and a writer answers a
//! challenge. It runs on the reactor that opened the volume.

use std::sync::{Arc, Weak};
use std::time::Duration;

use forebay_reactor::Reactor;

use crate::gcm::header::ANSWER_EVERY;
use crate::gcm::io::FencedChannel;
use crate::gcm::volume::Gcm;

const REFRESH_EVERY: Duration = Duration::from_secs(1);

/// Goes on until the volume has halted or is gone.
pub fn watch_header(volume: &Arc<Gcm>, reactor: &Reactor) {
    let stop = volume.faults.halting();
    let period = if volume.read_only { REFRESH_EVERY } else { ANSWER_EVERY };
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
        let disk = disk.get_or_insert_with(|| volume.device.clone().channel(&reactor)).clone();
        // I/O makes its own check where it must have an answer.
        let _ = match volume.read_only {
            true => volume.refresh_header(&*disk).await,
            false => FencedChannel { volume, disk, reactor: reactor.clone() }.check_header().await.map(drop),
        };
    }
}
