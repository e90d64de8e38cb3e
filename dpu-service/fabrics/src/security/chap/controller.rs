//! The controller's end of the transactions on one queue.

use std::sync::Arc;

use forebay_nvme::auth::{
    Challenge, Explanation, Failure, Head, MessageKind, Negotiate, Offer, Reply, Success,
};
use zerocopy::IntoBytes;

use super::{End, NO_GROUP, Nonce, Terms, ensure, take, take_bytes};
use crate::security::dh::{GROUPS, Private};
use crate::security::hash::Hash;
use crate::security::{ChapSecret, are_equal};

/// A transaction that has succeeded.
pub(crate) struct Proof {
    /// That of the host.
    pub secret: Arc<ChapSecret>,
    pub description: String,
}

/// Why a transaction has failed.
pub(crate) enum Refusal {
    /// The host has yet to fetch the message that says so.
    Ours(Explanation),
    Theirs(Explanation),
}

struct Challenged {
    terms: Terms,
    nonce: Nonce,
    private: Option<Private>,
    secret: Arc<ChapSecret>,
}

#[derive(Default)]
enum State {
    #[default]
    Idle,
    Challenged(Challenged),
    /// The host has proved itself, and has yet to say what it makes of our proof.
    Answered(Proof),
    /// For good: the connection is about to end.
    Failed,
}

#[derive(Default)]
pub(crate) struct Verifier {
    state: State,
    transaction: u16,
    /// Whether a transaction has succeeded.
    has_proved: bool,
    /// The message that the host fetches next.
    pub outgoing: Option<Vec<u8>>,
}

impl Verifier {
    pub fn has_failed(&self) -> bool {
        matches!(self.state, State::Failed)
    }

    /// Takes one of the host's messages. There is a proof once it has sent the last.
    pub async fn take(&mut self, end: End<'_>, message: &[u8]) -> Result<Option<Proof>, Refusal> {
        // Whatever does not set another state has failed.
        let state = std::mem::replace(&mut self.state, State::Failed);
        let Head { kind, transaction, .. } =
            take(&mut &*message).unwrap_or(Head::new(MessageKind::FAILURE1, 0));
        let result = match (state, kind) {
            (State::Failed, _) => Err(Explanation::INCORRECT_MESSAGE),
            (_, MessageKind::FAILURE2) => {
                return Err(Refusal::Theirs(take::<Failure>(&mut &*message).unwrap_or_default().explanation));
            }
            // Each Negotiate costs us an exponentiation, so a host that has proved nothing gets one for a
            // connection.
            (State::Challenged(_) | State::Answered(_), MessageKind::NEGOTIATE) if !self.has_proved => {
                Err(Explanation::INCORRECT_MESSAGE)
            }
            (_, MessageKind::NEGOTIATE) => {
                self.transaction = transaction.get();
                self.challenge(end, message).await.map(|()| None)
            }
            _ if transaction != self.transaction => Err(Explanation::INCORRECT_PAYLOAD),
            (State::Challenged(challenged), MessageKind::REPLY) => {
                self.verify(end, challenged, message).await
            }
            (State::Answered(proof), MessageKind::SUCCESS2) => {
                self.state = State::Idle;
                Ok(Some(proof))
            }
            // Some hosts send it although they have not asked for our proof.
            (State::Idle, MessageKind::SUCCESS2) => {
                self.state = State::Idle;
                Ok(None)
            }
            _ => Err(Explanation::INCORRECT_MESSAGE),
        };
        self.has_proved |= matches!(result, Ok(Some(_)));
        result.map_err(|explanation| {
            let head = Head::new(MessageKind::FAILURE1, self.transaction);
            self.outgoing = Some(Failure::new(head, explanation).as_bytes().into());
            Refusal::Ours(explanation)
        })
    }

    /// Whether no transaction is under way.
    pub fn is_idle(&self) -> bool {
        matches!(self.state, State::Idle)
    }

    async fn challenge(&mut self, end: End<'_>, mut rest: &[u8]) -> Result<(), Explanation> {
        let negotiate: Negotiate = take(&mut rest)?;
        ensure(negotiate.sc_c == 0, Explanation::CONCATENATION_MISMATCH)?;
        let offers: Vec<Offer> = (0..negotiate.offers).map(|_| take(&mut rest)).collect::<Result<_, _>>()?;
        let offer = offers.iter().find(|offer| offer.protocol == Offer::DH_HMAC_CHAP);
        let (offer, secret) =
            offer.zip(end.credentials.host.clone()).ok_or(Explanation::PROTOCOL_UNUSABLE)?;
        let hashes = offer.hashes.get(..offer.hash_count.into()).ok_or(Explanation::INCORRECT_PAYLOAD)?;
        let groups = offer.groups.get(..offer.group_count.into()).ok_or(Explanation::INCORRECT_PAYLOAD)?;

        // The hash that matches the secret's length, and the cheapest group that is not none.
        let fits = |hash: &Hash| hash.len_bytes() == secret.0.bytes.len();
        let hash = Hash::ALL.into_iter().filter(|hash| hashes.contains(&(*hash as u8))).max_by_key(fits);
        let hash = hash.ok_or(Explanation::HASH_UNUSABLE)?;
        let group = GROUPS.iter().find(|group| groups.contains(&group.id));
        ensure(group.is_some() || groups.contains(&NO_GROUP), Explanation::GROUP_UNUSABLE)?;

        let private = group.map(Private::new);
        let nonce = Nonce::new(hash);
        let value = match &private {
            Some(private) => private.public(end.reactor).await,
            None => Default::default(),
        };
        let terms = Terms { transaction: self.transaction, hash, group, shared: None };
        let fixed = Challenge {
            head: terms.head(MessageKind::CHALLENGE),
            hash_len: hash.len_bytes() as u8,
            hash: hash as u8,
            group: group.map_or(NO_GROUP, |group| group.id),
            value_len: (value.len() as u16).into(),
            sequence: nonce.sequence.into(),
            reserved: 0,
        };
        self.outgoing = Some([fixed.as_bytes(), &nonce.challenge, &value].concat());
        self.state = State::Challenged(Challenged { terms, nonce, private, secret });
        Ok(())
    }

    async fn verify(
        &mut self,
        end: End<'_>,
        Challenged { mut terms, nonce, private, secret }: Challenged,
        mut rest: &[u8],
    ) -> Result<Option<Proof>, Explanation> {
        let reply = take::<Reply>(&mut rest)?;
        let len = terms.hash.len_bytes();
        let value_len = terms.group.map_or(0, |group| group.len_bytes());
        let lengths = (reply.hash_len.into(), reply.value_len.get().into());
        ensure(lengths == (len, value_len), Explanation::INCORRECT_PAYLOAD)?;
        let response = take_bytes(&mut rest, len)?;
        let challenge = take_bytes(&mut rest, len)?;
        if let Some(private) = private {
            let shared = private.agree(end.reactor, take_bytes(&mut rest, value_len)?).await;
            terms.shared = Some(shared.ok_or(Explanation::INCORRECT_PAYLOAD)?);
        }
        ensure(are_equal(&terms.host_response(&secret, &nonce, end.parties), response), Explanation::FAILED)?;

        let is_mutual = reply.has_challenge != 0 && reply.sequence != 0;
        let mut answer = Default::default();
        if is_mutual {
            ensure(challenge != &nonce.challenge[..], Explanation::INCORRECT_PAYLOAD)?;
            let theirs = Nonce { challenge: challenge.to_vec().into(), sequence: reply.sequence.get() };
            let own = end.credentials.controller.as_ref().ok_or(Explanation::FAILED)?;
            answer = terms.controller_response(own, &theirs, end.parties);
        }
        let head = terms.head(MessageKind::SUCCESS1);
        let fixed =
            Success { head, hash_len: len as u8, has_response: is_mutual.into(), ..Default::default() };
        self.outgoing = Some([fixed.as_bytes(), &answer].concat());
        let proof = Proof { secret, description: terms.describe(is_mutual) };
        if is_mutual {
            self.state = State::Answered(proof);
            return Ok(None);
        }
        self.state = State::Idle;
        Ok(Some(proof))
    }
}
