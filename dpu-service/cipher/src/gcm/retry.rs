//! Bounded retries of errors that may not recur. Any reactor may use them.

use forebay_block::{Channel, IoBuf, IoError};

/// A target reports any failed read of its own disk as a media error, also one that will not recur.
const MEDIA_ATTEMPTS: usize = 8;

/// Runs `operation` until it ends otherwise than with the `transient` error, at most `attempts` times.
pub async fn retry<T>(
    transient: IoError,
    attempts: usize,
    mut operation: impl AsyncFnMut() -> Result<T, IoError>,
) -> Result<T, IoError> {
    for _ in 1..attempts {
        match operation().await {
            Err(error) if error == transient => {}
            result => return result,
        }
    }
    operation().await
}

/// Comes before whatever gives stored slots up for lost, so that only a lasting media error does that.
pub async fn retry_media_error<T>(read: impl AsyncFnMut() -> Result<T, IoError>) -> Result<T, IoError> {
    retry(IoError::Corrupt, MEDIA_ATTEMPTS, read).await
}

/// Reads metadata into a new buffer. It gives `None` after a lasting media error.
pub async fn read_if_readable(
    disk: &dyn Channel,
    offset: u64,
    len_bytes: usize,
) -> Result<Option<IoBuf>, IoError> {
    let mut bytes = IoBuf::new(len_bytes);
    match retry_media_error(async || disk.read(offset, &mut bytes).await).await {
        Err(IoError::Corrupt) => Ok(None),
        result => result.map(|()| Some(bytes)),
    }
}
