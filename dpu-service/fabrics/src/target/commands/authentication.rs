//! Authentication Send and Receive, which carry DH-HMAC-CHAP. Runs on the queue's reactor.

use std::time::Duration;

use forebay_nvme::fabrics::FabricsKind;
use forebay_nvme::tcp::ADMIN_IN_CAPSULE_BYTES;
use forebay_nvme::{Status, auth};
use futures_util::future::OptionFuture;
use tokio::sync::Mutex;

use super::{INVALID_FIELD, OUT_OF_SEQUENCE};
use crate::security::chap::End;
use crate::security::chap::controller::{Proof, Refusal, Verifier};
use crate::security::{Credentials, Parties};
use crate::target::queue::{Membership, Queue, Reply, Request, TRANSACTION_TIMEOUT};
use crate::target::state::sizing;
use crate::transport::Exchange;

/// How long a host has to prove a new secret. It cannot learn of the change from us, and Linux gives its
/// device up for good if it is made to reconnect with the old one.
const ROTATION_GRACE: Duration = Duration::from_secs(30);

fn credentials(Membership { controller, subsystem, .. }: &Membership) -> Credentials {
    let host = subsystem.as_ref().and_then(|subsystem| subsystem.host(&controller.host_nqn));
    host.and_then(|host| host.credentials.clone()).unwrap_or_default()
}

/// Gives a host whose secret has changed its time to prove the new one.
pub(crate) fn review(queue: &Queue) {
    let Some(member) = queue.member.get() else { return };
    let auth = &queue.auth;
    let current = credentials(member).host;
    let is_stale = auth.is_done() && current.is_some() && *auth.proved.borrow() != current;
    auth.grace_ends.update(|ends| is_stale.then(|| ends.unwrap_or(queue.reactor.now() + ROTATION_GRACE)));
}

pub(super) async fn execute<E: Exchange>(request: &mut Request<E>, queue: &Queue, member: &Membership) {
    // A host waits for each of these commands before it sends the next.
    let Ok(mut verifier) = queue.auth.verifier.try_lock() else {
        return request.finish(Err(OUT_OF_SEQUENCE)).await;
    };
    let len = auth::len_bytes(&request.command).map(|len| len as usize);
    let outcome = match len.filter(|len| (1..=ADMIN_IN_CAPSULE_BYTES).contains(len)) {
        None => Err(INVALID_FIELD),
        Some(len) if request.command.fabrics_kind() == Some(FabricsKind::AUTHENTICATION_SEND) => {
            take_message(request, queue, member, &mut verifier, len).await
        }
        Some(len) => request.expect_data(len).and_then(|()| match verifier.outgoing.take() {
            Some(message) if message.len() <= len => Ok(Reply::data(&message, len)),
            Some(_) => Err(INVALID_FIELD),
            None => Err(OUT_OF_SEQUENCE),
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
    member @ Membership { controller, subsystem, qid, .. }: &Membership,
    verifier: &mut Verifier,
    len: usize,
) -> Result<Reply, Status> {
    let auth = &queue.auth;
    let message = request.receive_parameters(len).await?;
    let parties = Parties { host: &controller.host_nqn, subsystem: controller.subsystem_nqn() };
    let end = End { reactor: &queue.reactor, parties, credentials: &credentials(member) };
    let is_known = queue.tls.get().is_some() || auth.proved.borrow().is_some();
    let turn =
        subsystem.as_ref().map(|it| if is_known { &it.known_hosts_turn } else { &it.unknown_hosts_turn });
    let taking = async {
        let _turn = OptionFuture::from(turn.map(Mutex::lock)).await;
        Ok(verifier.take(end, &message).await)
    };
    match request.handle.interruptible(false, taking).await? {
        Ok(None) => {}
        Ok(Some(Proof { secret, description })) => {
            auth.is_pending.set(false);
            auth.proved.replace(Some(secret));
            auth.transaction_ends.set(None);
            queue.connection.identify();
            review(queue);
            if *qid == 0 {
                let registry = queue.shared.registry.lock();
                let is_first = controller.is_unproved();
                *controller.dhchap.lock() = description;
                if is_first && let Some(subsystem) = subsystem {
                    sizing::make_room(&registry, subsystem, controller);
                }
            }
        }
        Err(Refusal::Ours(why)) => queue.warn(&format_args!("DH-HMAC-CHAP failed: {}", why.text())),
        Err(Refusal::Theirs(why)) => {
            verifier.outgoing = None;
            queue.warn(&format_args!("the host refused our DH-HMAC-CHAP: {}", why.text()));
        }
    }
    if !verifier.is_idle() {
        auth.transaction_ends.update(|ends| ends.or(Some(queue.reactor.now() + TRANSACTION_TIMEOUT)));
    }
    // A host starts to send Keep Alive only once it is through. This also has the deadlines looked at.
    queue.heard_from_host();
    Ok(Reply::default())
}
