//! Checks the tags of one stretch of a GCM volume that is online. The client calls again for the next.

use forebay_cipher::{CipherError, Scrubbed};
use forebay_control::v1::{ByteRange, ScrubRequest, ScrubResponse};
use forebay_volume::Background;
use tokio::sync::oneshot;

use super::task::{Maintenance, Task};
use crate::access::Caller;
use crate::error::Error;

impl Maintenance {
    pub async fn scrub(&self, caller: &Caller, request: ScrubRequest) -> Result<ScrubResponse, Error> {
        let task = Task { caller, action: "scrub", name: &request.volume };
        let result = self.scrub_step(task, request.position).await;
        // A step changes something only if it repairs a copy.
        if !result.as_ref().is_ok_and(|reply| reply.mended_copies == 0) {
            self.log(task, &result);
        }
        result
    }

    async fn scrub_step(&self, task: Task<'_>, position: u64) -> Result<ScrubResponse, Error> {
        let lock = self.lock(task).await?;
        let gcm = task.gcm(&self.volumes.live.snapshot())?;
        let volume = self.volumes.live.snapshot().volumes[task.name].volume.clone();
        let size_bytes = gcm.info().size_bytes;
        let mut found = Scrubbed { position, ..Scrubbed::default() };
        let (is_held, held) = oneshot::channel();
        let step = |reactor| async move {
            let background = Background::new(&reactor, &volume);
            let Some(hold) = background.hold() else { return Ok(None) };
            let _ = is_held.send(());
            let admit = async |len_bytes| hold.chunk(len_bytes).await;
            gcm.scrub_step(&reactor, &mut found, admit).await?;
            drop((hold, gcm));
            background.pay(found.checked_bytes).await;
            Ok::<_, CipherError>(Some(found))
        };
        // The step waits for the pool, which must not hold up an apply.
        let (found, ()) = tokio::join!(self.volumes.backends.reactors.run(step), async move {
            let _ = held.await;
            drop(lock);
        });
        let found = found.map_err(|error| task.refuse(error))?;
        let Scrubbed { position, checked_bytes, damaged_blocks, damaged, mended_copies } =
            found.ok_or_else(|| task.refuse("it has gone offline"))?;
        let range =
            |it: std::ops::Range<u64>| ByteRange { offset_bytes: it.start, length_bytes: it.end - it.start };
        let damaged = damaged.into_iter().map(range).collect();
        Ok(ScrubResponse { position, size_bytes, checked_bytes, damaged_blocks, damaged, mended_copies })
    }
}
