//! Ciphers, which this version refuses.

use std::sync::Arc;

use forebay_block::Device;
use forebay_cipher::Key;
use forebay_document::{Cipher, Volume};
use uuid::Uuid;

use super::{Prepared, Problem};
use crate::Service;

type Slice = Arc<dyn Device>;

pub(super) struct Header {
    pub uuid: Uuid,
    pub size_bytes: u64,
}

fn unsupported() -> Problem {
    Problem::mistake("key", "encryption is not supported by this version")
}

pub(crate) fn stored_bytes(_: &Cipher, size_bytes: u64) -> u64 {
    size_bytes
}

pub(super) fn end_of(spec: &Volume) -> Option<u64> {
    Some(spec.offset_bytes + spec.size_bytes?)
}

pub(super) fn check_size(spec: &Volume) -> Result<(), Problem> {
    spec.cipher.key().map_or(Ok(()), |_| Err(unsupported()))
}

pub(super) fn usable_bytes(_: &Cipher, stored_bytes: u64) -> Result<u64, Problem> {
    Ok(stored_bytes)
}

pub(super) async fn check(
    _: &Service,
    name: &str,
    _: &Volume,
    _: Slice,
    key: Option<&Arc<Key>>,
) -> Result<Option<Header>, Problem> {
    key.map_or(Ok(None), |_| Err(Problem::unformatted(name)))
}

pub(crate) async fn check_replaceable(_: &Service, _: Slice, _: &Arc<Key>) -> Result<(), Problem> {
    Err(unsupported())
}

pub(crate) async fn inspect(_: &Service, _: Slice) -> Result<(String, bool), Problem> {
    Err(unsupported())
}

pub(crate) async fn format(_: &Service, _: Slice, _: &Arc<Key>, _: Uuid) -> Result<(), Problem> {
    Err(unsupported())
}

pub(super) async fn open(_: &Service, prepared: &Prepared) -> Result<Slice, Problem> {
    match (&prepared.cipher, &prepared.key) {
        (Cipher::None, None) => prepared.placement.slice(),
        _ => Err(unsupported()),
    }
}
