//! The tasks on a GCM volume that take many calls. Each tells `on_progress` the bytes done, and the bytes in all.

use std::time::{Duration, Instant};

use forebay_cipher::Scrubbed;
use forebay_control::v1::{ScrubRequest, ScrubResponse};

use crate::control::Control;
use crate::error::{Error, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long a volume that is not healthy may make no progress before the wait is given up.
const STALL_TIME: Duration = Duration::from_secs(30);

/// Verifies every stored block, at `rate` bytes a second. The service keeps nothing between steps, so the scrub
/// ends with its caller.
pub fn scrub(
    control: &Control,
    volume: &str,
    rate: u64,
    on_progress: impl Fn(u64, u64),
) -> Result<ScrubResponse> {
    control.call(async |client| {
        let mut total = ScrubResponse::default();
        loop {
            let started = Instant::now();
            let request = ScrubRequest { volume: volume.into(), position: total.position };
            let step = client.scrub(request).await?.into_inner();
            total.position = step.position;
            total.size_bytes = step.size_bytes;
            total.checked_bytes += step.checked_bytes;
            total.damaged_blocks += step.damaged_blocks;
            total.mended_copies += step.mended_copies;
            total.damaged.extend(step.damaged);
            total.damaged.truncate(Scrubbed::MAX_RANGES);
            if total.position >= total.size_bytes {
                return Ok(total.into());
            }
            on_progress(total.position, total.size_bytes);
            let step_time = Duration::from_secs_f64(step.checked_bytes as f64 / rate as f64);
            tokio::time::sleep_until((started + step_time).into()).await;
        }
    })
}

/// Waits until a rotation has re-encrypted the volume. The service does that work whether or not anyone waits.
pub fn wait_for_reencryption(control: &Control, name: &str, on_progress: impl Fn(u64, u64)) -> Result<()> {
    let mut last_bytes = 0;
    let mut last_advance = Instant::now();
    loop {
        let volume = control.volume(name)?;
        match volume.reencrypted_bytes {
            None if volume.state == "online" => return Ok(()),
            Some(done_bytes) if done_bytes != last_bytes => {
                on_progress(done_bytes, volume.size_bytes);
                last_bytes = done_bytes;
                last_advance = Instant::now();
            }
            _ => {}
        }
        if volume.health != "healthy" && last_advance.elapsed() > STALL_TIME {
            return Err(Error::Stalled { volume: volume.name, health: volume.health, reason: volume.reason });
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}
