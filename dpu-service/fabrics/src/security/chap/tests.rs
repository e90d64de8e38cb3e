//! The two ends against each other, with a hand on the messages between them.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use forebay_reactor::{Reactor, Simulation};
use tokio::sync::Mutex;

use super::End;
use super::controller::Verifier;
use super::host::{ChapError, Messages, authenticate};
use crate::security::secret::tests::{BODY_32, BODY_48};
use crate::security::{ChapSecret, Credentials, Parties};

const PARTIES: Parties = Parties { host: "nqn.host", subsystem: "nqn.subsystem" };
/// Where Negotiate has the number of hashes, that of groups, the first hash and the first group.
const OFFER: [usize; 4] = [10, 11, 12, 42];

type Edit = Box<dyn Fn(usize, &mut Vec<u8>)>;

struct Wire {
    reactor: Reactor,
    credentials: Credentials,
    verifier: Mutex<Verifier>,
    /// Gets each message, and how many came before it.
    edit: Edit,
    count: Cell<usize>,
    proved: RefCell<Option<String>>,
}

impl Wire {
    fn pass(&self, mut message: Vec<u8>) -> Vec<u8> {
        (self.edit)(self.count.replace(self.count.get() + 1), &mut message);
        message
    }
}

impl Messages for Wire {
    async fn send(&self, message: &[u8]) -> Result<(), ChapError> {
        let mut verifier = self.verifier.lock().await;
        let message = self.pass(message.into());
        let end = End { reactor: &self.reactor, parties: PARTIES, credentials: &self.credentials };
        if let Ok(Some(proof)) = verifier.take(end, &message).await {
            self.proved.replace(Some(proof.description));
        }
        Ok(())
    }

    async fn receive(&self) -> Result<Vec<u8>, ChapError> {
        Ok(self.pass(self.verifier.lock().await.outgoing.take().ok_or(ChapError::Closed)?))
    }
}

/// The hash that transforms each secret; the first is the host's.
fn credentials(host: u8, controller: Option<u8>) -> Credentials {
    let secret =
        |hash, body| Arc::new(ChapSecret::parse(format!("DHHC-1:0{hash}:{body}:").as_bytes()).unwrap());
    Credentials {
        tls: None,
        host: Some(secret(host, BODY_32)),
        controller: controller.map(|it| secret(it, BODY_48)),
    }
}

/// What the host and the controller each conclude.
fn run(
    host: Credentials,
    controller: Credentials,
    edit: Edit,
) -> (Result<String, ChapError>, Option<String>) {
    let simulation = Simulation::new(0);
    let reactor = simulation.add_service(1).remove(0);
    let (verifier, count, proved) = Default::default();
    let wire = Wire { reactor: reactor.clone(), credentials: controller, verifier, edit, count, proved };
    simulation.block_on(&reactor, async move {
        let end = End { reactor: &wire.reactor, parties: PARTIES, credentials: &host };
        (authenticate(end, &wire).await, wire.proved.take())
    })
}

/// Leaves one hash and one group in the host's offer, and then does `edit`.
fn offering(hash: u8, group: u8, edit: impl Fn(usize, &mut Vec<u8>) + 'static) -> Edit {
    Box::new(move |index, message| {
        if index == 0 {
            OFFER.into_iter().zip([1, 1, hash, group]).for_each(|(at, value)| message[at] = value);
        }
        edit(index, message);
    })
}

#[test]
fn every_hash_and_group_serves_in_both_directions() {
    let groups = ["no DH group", "ffdhe2048", "ffdhe3072", "ffdhe4096", "ffdhe6144", "ffdhe8192"];
    for (hash, name) in (1..).zip(["SHA-256", "SHA-384", "SHA-512"]) {
        for (group, group_name) in (0..).zip(groups) {
            let both = credentials(group % 4, Some(hash));
            let expected = format!("{name}, {group_name}, mutual");
            let (result, proved) = run(both.clone(), both, offering(hash, group, |_, _| {}));
            assert_eq!([result.unwrap(), proved.unwrap()], [expected.as_str(); 2]);
        }
    }
}

#[test]
fn a_wrong_or_missing_secret_at_either_end_proves_nothing() {
    for (host, controller, words) in [
        (credentials(0, None), credentials(1, None), "target refused DH-HMAC-CHAP: a secret is wrong"),
        (credentials(1, Some(1)), credentials(1, None), "target refused DH-HMAC-CHAP: a secret is wrong"),
        (credentials(1, Some(1)), credentials(1, Some(2)), "target failed to prove"),
        (credentials(1, None), Credentials::default(), "no protocol is common"),
    ] {
        let (result, proved) = run(host, controller, Box::new(|_, _| {}));
        assert!(
            result.as_ref().is_err_and(|cause| cause.to_string().contains(words)) && proved.is_none(),
            "{result:?}"
        );
    }
    for (hash, group, words) in [(9, 1, "no hash is common"), (1, 9, "no DH group is common")] {
        let (result, _) = run(credentials(1, None), credentials(1, None), offering(hash, group, |_, _| {}));
        assert!(result.unwrap_err().to_string().contains(words));
    }
}

#[test]
fn a_message_that_is_cut_short_or_changed_fails_the_transaction() {
    let both = credentials(1, Some(1));
    // Each message's length, and where its challenges and responses start.
    for (index, (len, first_value)) in [(72, 72), (48, 16), (80, 16), (48, 16)].into_iter().enumerate() {
        for at in 0..len {
            for cuts in [true, false].into_iter().filter(|cuts| *cuts || at >= first_value) {
                let edit = move |seen, message: &mut Vec<u8>| match (seen == index, cuts) {
                    (true, true) => message.truncate(at),
                    (true, false) => message[at] ^= 1,
                    (false, _) => {}
                };
                let outcome = run(both.clone(), both.clone(), offering(1, 0, edit));
                assert!(matches!(outcome, (Err(_), None)), "message {index}, byte {at}: {outcome:?}");
            }
        }
    }
}
