//! Base, "DH-HMAC-CHAP Protocol": what its two ends share.

pub(crate) mod controller;
pub(crate) mod host;
#[cfg(test)]
mod tests;

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use forebay_nvme::auth::{Explanation, Head, MessageKind};
use forebay_reactor::Reactor;
use zerocopy::FromBytes;

use super::dh::Group;
use super::hash::Hash;
use super::{Bytes, ChapSecret, Credentials, Parties, random};

/// Room for the longest message, in the largest group.
pub(crate) const MAX_MESSAGE_BYTES: usize = 4096;
const NO_GROUP: u8 = 0;

/// What either end brings to a transaction.
#[derive(Clone, Copy)]
pub(crate) struct End<'a> {
    pub reactor: &'a Reactor,
    pub parties: Parties<'a>,
    pub credentials: &'a Credentials,
}

/// What the ends of one transaction have agreed on.
struct Terms {
    transaction: u16,
    hash: Hash,
    group: Option<&'static Group>,
    /// The value that their Diffie-Hellman exchange gave.
    shared: Option<Bytes>,
}

/// What one end asks the other to answer with its secret.
struct Nonce {
    challenge: Bytes,
    sequence: u32,
}

impl Nonce {
    fn new(hash: Hash) -> Self {
        static SEQUENCE: LazyLock<AtomicU32> =
            LazyLock::new(|| u32::read_from_bytes(&random(4)).expect("four bytes").into());
        // Zero would say that no answer is wanted. Relaxed: the numbers only have to differ.
        let sequence = SEQUENCE.fetch_add(1, Ordering::Relaxed).max(1);
        Self { challenge: random(hash.len_bytes()), sequence }
    }
}

impl Terms {
    fn head(&self, kind: MessageKind) -> Head {
        Head::new(kind, self.transaction)
    }

    fn host_response(&self, secret: &ChapSecret, nonce: &Nonce, parties: Parties<'_>) -> Bytes {
        self.response(secret, nonce, ["HostHost", parties.host, parties.subsystem])
    }

    fn controller_response(&self, secret: &ChapSecret, nonce: &Nonce, parties: Parties<'_>) -> Bytes {
        self.response(secret, nonce, ["Controller", parties.subsystem, parties.host])
    }

    fn response(&self, ChapSecret(secret): &ChapSecret, nonce: &Nonce, names: [&str; 3]) -> Bytes {
        let [role, own_nqn, other_nqn] = names.map(str::as_bytes);
        let key = match secret.transform {
            Some(hash) => hash.hmac(&secret.bytes, &[own_nqn, b"NVMe-over-Fabrics"]),
            None => secret.bytes.to_vec().into(),
        };
        let challenge = match &self.shared {
            Some(shared) => self.hash.hmac(&self.hash.digest(shared), &[&nonce.challenge]),
            None => nonce.challenge.clone(),
        };
        let sequence = nonce.sequence.to_le_bytes();
        let transaction = self.transaction.to_le_bytes();
        // The first zero is SC_C.
        self.hash.hmac(&key, &[&challenge, &sequence, &transaction, &[0], role, own_nqn, &[0], other_nqn])
    }

    /// As `status` shows it.
    fn describe(&self, is_mutual: bool) -> String {
        let group = self.group.map_or("no DH group".into(), |group| format!("ffdhe{}", group.bits));
        let direction = if is_mutual { "mutual" } else { "host only" };
        format!("SHA-{}, {group}, {direction}", self.hash.len_bytes() * 8)
    }
}

/// Takes a message's fixed part, or a field of it, off the front of `rest`.
fn take<T: FromBytes>(rest: &mut &[u8]) -> Result<T, Explanation> {
    Ok(T::read_from_bytes(take_bytes(rest, size_of::<T>())?).expect("its own size"))
}

fn take_bytes<'a>(rest: &mut &'a [u8], len: usize) -> Result<&'a [u8], Explanation> {
    rest.split_off(..len).ok_or(Explanation::INCORRECT_PAYLOAD)
}

fn ensure(condition: bool, otherwise: Explanation) -> Result<(), Explanation> {
    condition.then_some(()).ok_or(otherwise)
}
