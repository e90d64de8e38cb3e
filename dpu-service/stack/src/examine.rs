//! Finds out what a slice of a back end holds. Nothing here writes.

use std::sync::Arc;

use forebay_block::{Device, IoBuf};
use forebay_cipher::{CipherError, Contents, Gcm, GcmInfo, GcmOptions, OpenAs, Xts};
use forebay_reactor::Reactor;

use crate::Encryption;

/// With which LUKS1 and LUKS2 both start.
const LUKS_MAGIC: &[u8] = b"LUKS\xba\xbe";
const GCM_MAGIC: &[u8] = b"forebay-gcm";
/// Where a GCM volume has the two copies of its header.
const GCM_HEADERS: [u64; 2] = [0, 1 << 20];

/// A header that says how the bytes behind it are encrypted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Signature {
    Gcm(GcmInfo),
    Luks,
}

/// Fails unless the slice would open so. Gives its header if it has one.
pub async fn examine(
    reactor: &Reactor,
    slice: Arc<dyn Device>,
    encryption: &Encryption,
) -> Result<Option<GcmInfo>, CipherError> {
    match encryption {
        Encryption::None => Ok(None),
        Encryption::Xts { key, sector_size } => Xts::new(slice, key, *sector_size).map(|_| None),
        Encryption::Gcm { key, .. } => {
            let options = GcmOptions { cache_bytes: 4096, ..GcmOptions::new(OpenAs::Reader) };
            let volume = Gcm::open(reactor, slice, key, &options).await?;
            let header = volume.info().clone();
            // A reader has nothing to lose.
            let _ = volume.close(reactor).await;
            Ok(Some(header))
        }
    }
}

/// Looks for a header at the start of `device`, without a key.
pub async fn find_signature(
    reactor: &Reactor,
    device: Arc<dyn Device>,
) -> Result<Option<Signature>, CipherError> {
    let geometry = device.geometry();
    let channel = device.clone().channel(reactor);
    let mut block = IoBuf::new(geometry.block_size as usize);
    for offset in GCM_HEADERS.into_iter().filter(|offset| *offset < geometry.size_bytes) {
        channel.read(offset, &mut block).await?;
        if offset == 0 && block.starts_with(LUKS_MAGIC) {
            return Ok(Some(Signature::Luks));
        }
        if block.starts_with(GCM_MAGIC)
            && let Contents::Gcm(header) = Gcm::inspect(reactor, &device).await?
        {
            return Ok(Some(Signature::Gcm(header)));
        }
    }
    Ok(None)
}
