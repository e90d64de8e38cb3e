//! Authentication Send and Receive, and the gate that keeps a queue shut until its host has proved
//! itself. Runs on the queue's reactor.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;

use forebay_nvme::fabrics::FabricsKind;
use forebay_nvme::tcp::ADMIN_IN_CAPSULE_BYTES;
use forebay_nvme::{Status, auth};
use forebay_reactor::Instant;
use futures_util::future::OptionFuture;
use tokio::sync::Mutex;

use super::admin::INVALID_FIELD;
use super::controller::Controller;
use super::queue::Binding;
use super::request::{Reply, Request};
use super::{Exchange, Queue, sizing};
use crate::security::Parties;
use crate::security::chap::controller::{Proof, Refusal, Verifier};
use crate::{ChapSecret, Credentials};

/// How long a host has for a transaction, and for its first one from Connect.
// limit: authentication.transaction-timeout
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(15);
/// How long it has to prove a new secret. It cannot learn of the change from us, and Linux gives its
/// device up for good if it is made to reconnect with the old one.
const ROTATION_GRACE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Gate {
    is_shut: Cell<bool>,
    verifier: Mutex<Verifier>,
    /// The secret that the host last proved.
    proved: RefCell<Option<Arc<ChapSecret>>>,
    transaction_ends: Cell<Option<Instant>>,
    grace_ends: Cell<Option<Instant>>,
}

impl Gate {
    pub fn is_open(&self) -> bool {
        !self.is_shut.get()
    }

    pub fn shut(&self, now: Instant) {
        self.is_shut.set(true);
        self.transaction_ends.set(Some(now + TRANSACTION_TIMEOUT));
    }

    /// When the connection ends, unless its host authenticates first.
    pub fn deadline(&self) -> Instant {
        [self.transaction_ends.get(), self.grace_ends.get()]
            .into_iter()
            .flatten()
            .min()
            .unwrap_or(Instant::NEVER)
    }
}

fn credentials(controller: &Controller) -> Credentials {
    let host = controller.subsystem().and_then(|subsystem| subsystem.host(&controller.host_nqn));
    host.and_then(|host| host.credentials.clone()).unwrap_or_default()
}

/// Gives a host whose secret has changed its time to prove the new one.
pub(super) fn review(queue: &Queue) {
    let (gate, Some(binding)) = (&queue.gate, queue.binding.get()) else { return };
    let current = credentials(&binding.controller).host;
    let is_stale = gate.is_open() && current.is_some() && *gate.proved.borrow() != current;
    gate.grace_ends.update(|ends| is_stale.then(|| ends.unwrap_or(queue.reactor.now() + ROTATION_GRACE)));
}

pub(super) async fn execute<E: Exchange>(request: &mut Request<E>, queue: &Queue, binding: &Binding) {
    // A host waits for each of these commands before it sends the next.
    let Ok(mut verifier) = queue.gate.verifier.try_lock() else {
        return request.finish(Err(Status::COMMAND_SEQUENCE_ERROR.do_not_retry())).await;
    };
    let len = auth::len_bytes(&request.command).map(|len| len as usize);
    let outcome = match len.filter(|len| (1..=ADMIN_IN_CAPSULE_BYTES).contains(len)) {
        None => Err(INVALID_FIELD),
        Some(len) if request.command.fabrics_kind() == Some(FabricsKind::AUTHENTICATION_SEND) => {
            take_message(request, queue, binding, &mut verifier, len).await
        }
        Some(len) => request.expect_data(len).and_then(|()| match verifier.outgoing.take() {
            Some(message) if message.len() <= len => Ok(Reply::data(&message, len)),
            Some(_) => Err(INVALID_FIELD),
            None => Err(Status::COMMAND_SEQUENCE_ERROR.do_not_retry()),
        }),
    };
    let is_over = verifier.has_failed() && verifier.outgoing.is_none();
    drop(verifier);
    request.finish(outcome).await;
    if is_over {
        queue.connection.handle.stop();
    }
}

async fn take_message<E: Exchange>(
    request: &mut Request<E>,
    queue: &Queue,
    Binding { controller, qid, .. }: &Binding,
    verifier: &mut Verifier,
    len: usize,
) -> Result<Reply, Status> {
    let (gate, message) = (&queue.gate, request.receive_parameters(len).await?);
    let parties = Parties { host: &controller.host_nqn, subsystem: controller.subsystem_nqn() };
    let credentials = credentials(controller);
    let is_known = queue.tls.get().is_some() || gate.proved.borrow().is_some();
    let turn =
        controller.subsystem().map(|it| if is_known { &it.known_hosts_turn } else { &it.strangers_turn });
    let taking = async {
        let _turn = OptionFuture::from(turn.map(Mutex::lock)).await;
        Ok(verifier.take(&queue.reactor, parties, &credentials, &message).await)
    };
    match request.ticket.interruptible(false, taking).await? {
        Ok(None) => {}
        Ok(Some(Proof { secret, description })) => {
            gate.is_shut.set(false);
            gate.proved.replace(Some(secret));
            gate.transaction_ends.set(None);
            queue.connection.recognise();
            review(queue);
            if *qid == 0 {
                let (registry, is_first) =
                    (queue.connection.shared.registry.lock(), controller.is_unproved());
                *controller.dhchap.lock() = description;
                if is_first {
                    sizing::make_room(&registry, controller);
                }
            }
        }
        Err(Refusal::Ours(why)) => queue.log_fault(&format_args!("DH-HMAC-CHAP failed: {}", why.text())),
        Err(Refusal::Theirs(why)) => {
            verifier.outgoing = None;
            queue.log_fault(&format_args!("the host refused our DH-HMAC-CHAP: {}", why.text()));
        }
    }
    if !verifier.is_idle() {
        gate.transaction_ends.update(|ends| ends.or(Some(queue.reactor.now() + TRANSACTION_TIMEOUT)));
    }
    // A host starts to send Keep Alive only once it is through. This also has the deadlines looked at.
    queue.heard_from_host();
    Ok(Reply::default())
}
