//! Sends calls to a store, and cuts lists into what one call holds.

use std::io;

use forebay_calls::{Call, MIN_REPLY_BYTES, Reply, Usage};

use crate::{Disk, Error};

/// At most what a call takes beside its list.
const HEAD_BYTES: usize = 64;
/// At most what a key takes, and a number.
pub(crate) const KEY_BYTES: usize = 17;
pub(crate) const NUMBER_BYTES: usize = 10;

/// Leaves room for so many bytes of the reply's list, as far as there is any.
pub(crate) fn call(disk: &dyn Disk, call: &Call, list_bytes: usize) -> Result<Reply, Error> {
    let mut payload = call.encode();
    let call_bytes = payload.len();
    payload.resize((call_bytes + MIN_REPLY_BYTES).saturating_add(list_bytes).min(disk.max_call_bytes()), 0);
    disk.call(&mut payload, call_bytes)?;
    Reply::decode(&payload[call_bytes..])
        .ok_or_else(unexpected)?
        .map_err(|refusal| Error::of(disk.name(), refusal))
}

pub(crate) fn unexpected() -> Error {
    io::Error::other("the service's reply makes no sense to this client; upgrade the client").into()
}

/// Cuts `items` into the lists of several calls. `len_bytes` is at most what one takes in the call and in its reply.
pub(crate) fn batches<'a, T>(
    disk: &dyn Disk,
    mut items: &'a [T],
    len_bytes: impl Fn(&T) -> usize,
) -> Vec<&'a [T]> {
    let mut batches = Vec::new();
    while !items.is_empty() {
        let mut room = disk.max_call_bytes() - HEAD_BYTES - MIN_REPLY_BYTES;
        let fitting =
            items.iter().map_while(|item| room.checked_sub(len_bytes(item)).map(|left| room = left));
        let count = fitting.count().max(1);
        batches.extend(items.split_off(..count));
    }
    batches
}

/// Refuses objects that not even an empty store would hold, so that nothing is erased for them.
pub(crate) fn check_fit(disk: &dyn Disk, sizes: &[u64]) -> Result<(), Error> {
    const LEAST_INDEX_BYTES: u64 = 10 * 4096;
    let wanted_bytes =
        sizes.iter().fold(0u64, |sum, size| sum.saturating_add(size.div_ceil(4096).saturating_mul(4096)));
    let free_bytes = disk.size_bytes().saturating_sub(LEAST_INDEX_BYTES);
    if wanted_bytes > free_bytes {
        return Err(Error::of(disk.name(), forebay_calls::Error::Full { wanted_bytes, free_bytes }));
    }
    Ok(())
}

/// A blank volume has none.
pub fn usage(disk: &dyn Disk) -> Result<Option<Usage>, Error> {
    match call(disk, &Call::Usage, 0)? {
        Reply::Usage(usage) => Ok(Some(usage)),
        _ => Ok(None),
    }
}

/// Makes the volume blank, whatever it holds, so that it can take raw blocks or either kind of store.
pub fn erase(disk: &dyn Disk) -> Result<(), Error> {
    call(disk, &Call::Erase { for_blocks: false }, 0).map(drop)
}

/// The same before raw writes. It erases nothing if the volume's `kind` would refuse those.
pub fn erase_for_blocks(disk: &dyn Disk) -> Result<(), Error> {
    call(disk, &Call::Erase { for_blocks: true }, 0).map(drop)
}
