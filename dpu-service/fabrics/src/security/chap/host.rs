//! The host's end of one transaction.

use forebay_nvme::Status;
use forebay_nvme::auth::{
    Challenge, Explanation, Failure, Head, MessageKind, Negotiate, Offer, Reply, Success,
};
use zerocopy::{FromBytes, IntoBytes};

use super::{End, NO_GROUP, Nonce, Terms, ensure, take, take_bytes};
use crate::security::dh::{GROUPS, Group, Private};
use crate::security::hash::Hash;
use crate::security::{are_equal, random};

/// The way to the controller.
pub(crate) trait Messages {
    async fn send(&self, message: &[u8]) -> Result<(), ChapError>;

    /// Zeros may follow the message.
    async fn receive(&self) -> Result<Vec<u8>, ChapError>;
}

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum ChapError {
    #[error("the target requires DH-HMAC-CHAP; give `fabric` a `dhchap_key`")]
    NoSecret,
    #[error("the target refused DH-HMAC-CHAP: {0}")]
    Status(Status),
    #[error("the target refused DH-HMAC-CHAP: {}", .0.text())]
    Refused(Explanation),
    #[error("the target failed to prove that it has the `dhchap_ctrl_key`")]
    Unproved,
    /// We found the fault, and the controller is owed a message that says so.
    #[error("DH-HMAC-CHAP failed: {}", .0.text())]
    Found(Explanation),
    #[error("the queue closed during DH-HMAC-CHAP")]
    Closed,
}

impl From<Explanation> for ChapError {
    fn from(explanation: Explanation) -> Self {
        Self::Found(explanation)
    }
}

/// Proves the host and, if there is a secret for that, checks the controller. Gives the terms in words.
pub(crate) async fn authenticate(end: End<'_>, messages: &impl Messages) -> Result<String, ChapError> {
    let transaction = u16::read_from_bytes(&random(2)).expect("two bytes");
    let result = transact(end, messages, transaction).await;
    let Err(ChapError::Found(explanation)) = result else { return result };
    // The connection closes next, whether or not this arrives.
    let failure = Failure::new(Head::new(MessageKind::FAILURE2, transaction), explanation);
    let _ = messages.send(failure.as_bytes()).await;
    Err(if explanation == Explanation::FAILED { ChapError::Unproved } else { explanation.into() })
}

async fn transact(end: End<'_>, messages: &impl Messages, transaction: u16) -> Result<String, ChapError> {
    let End { reactor, parties, credentials } = end;
    let secret = credentials.host.as_ref().ok_or(ChapError::NoSecret)?;
    let negotiate = Negotiate { head: Head::new(MessageKind::NEGOTIATE, transaction), sc_c: 0, offers: 1 };
    messages.send(&[negotiate.as_bytes(), offer().as_bytes()].concat()).await?;

    let message = receive(messages, Head::new(MessageKind::CHALLENGE, transaction)).await?;
    let mut rest = &message[..];
    let fixed: Challenge = take(&mut rest)?;
    let hash = Hash::from_id(fixed.hash).filter(|hash| hash.len_bytes() == usize::from(fixed.hash_len));
    let hash = hash.ok_or(Explanation::HASH_UNUSABLE)?;
    let group = Group::from_id(fixed.group);
    ensure(group.is_some() || fixed.group == NO_GROUP, Explanation::GROUP_UNUSABLE)?;
    let len = hash.len_bytes();
    let value_len = group.map_or(0, Group::len_bytes);
    ensure(value_len == usize::from(fixed.value_len.get()), Explanation::INCORRECT_PAYLOAD)?;
    let theirs =
        Nonce { challenge: take_bytes(&mut rest, len)?.to_vec().into(), sequence: fixed.sequence.get() };
    let mut terms = Terms { transaction, hash, group, shared: None };
    let mut value = Default::default();
    if let Some(private) = group.map(Private::new) {
        let shared = private.agree(reactor, take_bytes(&mut rest, value_len)?).await;
        terms.shared = Some(shared.ok_or(Explanation::INCORRECT_PAYLOAD)?);
        value = private.public(reactor).await;
    }

    let is_mutual = credentials.controller.is_some();
    let ours =
        if is_mutual { Nonce::new(hash) } else { Nonce { challenge: vec![0; len].into(), sequence: 0 } };
    let reply = Reply {
        head: terms.head(MessageKind::REPLY),
        hash_len: len as u8,
        has_challenge: is_mutual.into(),
        value_len: (value_len as u16).into(),
        sequence: ours.sequence.into(),
        ..Default::default()
    };
    let response = terms.host_response(secret, &theirs, parties);
    messages.send(&[reply.as_bytes(), &response, &ours.challenge, &value].concat()).await?;

    let message = receive(messages, terms.head(MessageKind::SUCCESS1)).await?;
    if let Some(secret) = &credentials.controller {
        let mut rest = &message[..];
        ensure(take::<Success>(&mut rest)?.has_response != 0, Explanation::FAILED)?;
        let expected = terms.controller_response(secret, &ours, parties);
        ensure(are_equal(&expected, take_bytes(&mut rest, len)?), Explanation::FAILED)?;
        let success = Success { head: terms.head(MessageKind::SUCCESS2), ..Default::default() };
        messages.send(success.as_bytes()).await?;
    }
    Ok(terms.describe(is_mutual))
}

/// Every hash and every group: the controller chooses.
fn offer() -> Offer {
    let hash_count = Hash::ALL.len() as u8;
    let group_count = 1 + GROUPS.len() as u8;
    let mut offer = Offer { protocol: Offer::DH_HMAC_CHAP, hash_count, group_count, ..Default::default() };
    offer.hashes.iter_mut().zip(Hash::ALL).for_each(|(id, hash)| *id = hash as u8);
    offer.groups[1..].iter_mut().zip(&GROUPS).for_each(|(id, group)| *id = group.id);
    offer
}

async fn receive(messages: &impl Messages, expected: Head) -> Result<Vec<u8>, ChapError> {
    let message = messages.receive().await?;
    let Failure { head, explanation, .. } = take(&mut &message[..])?;
    if head.kind == MessageKind::FAILURE1 {
        return Err(ChapError::Refused(explanation));
    }
    let is_expected = head.kind == expected.kind && head.transaction == expected.transaction;
    ensure(is_expected, Explanation::INCORRECT_MESSAGE)?;
    Ok(message)
}
