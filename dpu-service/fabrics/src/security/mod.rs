//! What protects a connection: its secrets, the keys of TLS, and DH-HMAC-CHAP. Nothing here does I/O.

#![forbid(unsafe_code)]

pub(crate) mod chap;
mod dh;
mod hash;
pub(crate) mod psk;
mod secret;

use std::sync::Arc;

pub use secret::{ChapSecret, SecretError, TlsKey};

/// What one host and one subsystem share.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Credentials {
    pub tls: Option<Arc<TlsKey>>,
    /// With which the host proves itself.
    pub host: Option<Arc<ChapSecret>>,
    /// With which the controller does.
    pub controller: Option<Arc<ChapSecret>>,
}

/// The NQNs of a connection's two ends.
#[derive(Clone, Copy)]
pub(crate) struct Parties<'a> {
    pub host: &'a str,
    pub subsystem: &'a str,
}

/// Bytes that are zeroed when they are dropped. They never grow, which would leave a copy behind.
type Bytes = zeroize::Zeroizing<Vec<u8>>;

/// A secret that is kept, rather than used in passing.
type Kept = forebay_locked::LockedBytes<64>;

fn random(len: usize) -> Bytes {
    let mut bytes = Bytes::new(vec![0; len]);
    aws_lc_rs::rand::fill(&mut bytes).expect("the system has a random number generator");
    bytes
}

/// Takes the same time wherever the two differ.
fn are_equal(ours: &[u8], theirs: &[u8]) -> bool {
    aws_lc_rs::constant_time::verify_slices_are_equal(ours, theirs).is_ok()
}
