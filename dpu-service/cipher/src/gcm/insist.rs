//! When a media error is believed. Any reactor may use it.

use forebay_block::IoError;

/// A target reports any failed read of its own disk as a media error, also one that will not recur.
const READS: usize = 8;

/// Runs `read` until it ends otherwise than by a media error, or that has stood the test. It comes before
/// whatever gives up stored slots for lost.
pub async fn insist<T>(mut read: impl AsyncFnMut() -> Result<T, IoError>) -> Result<T, IoError> {
    for _ in 1..READS {
        match read().await {
            Err(IoError::Corrupt) => {}
            result => return result,
        }
    }
    read().await
}
