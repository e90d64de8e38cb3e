//! Looks at the reservation report from time to time, on the reactor where the device first registered.
//!
//! It notices a registration that a target has lost, shows a challenger that we live, and ends
//! read-modify-write for a newcomer.

use std::rc::Rc;
use std::time::Duration;

use forebay_nvme::writer::Activity;

use super::keeper::RegistrationKeeper;
use crate::initiator::life::Life;
use crate::initiator::multipath::{IoQueue, IoQueues};
use crate::initiator::registration::{RegistrationError, Writer};

/// The pause while a newcomer would have to wait for a read-modify-write.
const RMW_PAUSE: Duration = Duration::from_millis(250);

/// Runs for as long as the device is open.
pub(crate) async fn run(queues: Rc<IoQueues>) {
    let keeper = RegistrationKeeper::of(&queues).expect("the device has registered");
    let registration = keeper.registration;
    let mut life = queues.device.life.subscribe();
    let rounds = async {
        let mut is_rmw = false;
        loop {
            let rmw_started = registration.rmw_started.notified();
            if is_rmw
                || registration.rmw_gate.is_in_use()
                || queues.reactor.timeout(queues.device.options.keep_alive, rmw_started).await.is_ok()
            {
                queues.reactor.sleep(RMW_PAUSE).await;
            }
            is_rmw = false;
            for queue in queues.reserving_queues().await {
                // After a failure, the next round or the next write looks again.
                is_rmw |= inspect(&keeper, &queue).await.unwrap_or(false);
            }
        }
    };
    tokio::select! {
        biased;
        _ = life.wait_for(|life| *life != Life::Open) => {}
        _ = rounds => {}
    }
}

/// Says whether our key is still `ReadModifyWrite`.
async fn inspect(keeper: &RegistrationKeeper<'_>, queue: &IoQueue) -> Result<bool, RegistrationError> {
    let RegistrationKeeper { queues, registration } = *keeper;
    let Some(ours) = registration.writer() else { return Ok(false) };
    let registrar = keeper.registrar(queue);
    let report = registrar.report().await?;
    let Some(own) = report.own.filter(|key| key.activity().may_write()) else {
        return keeper.recover(queue, false).await.map(|()| false);
    };
    let is_challenger = |other: &Writer| ours.has_service_of(*other) && !other.key.activity().may_write();
    for challenger in report.overlapping(ours).filter(is_challenger) {
        registrar.preempt(own, challenger.key.into_bits()).await?;
    }
    if own.activity() != Activity::ReadModifyWrite {
        return Ok(false);
    }
    let _turn = registration.turn.lock().await;
    registration.rmw_gate.close_if_idle();
    if report.overlapping(ours).any(|newcomer| newcomer.key.activity().may_write()) {
        registration.rmw_gate.close();
    }
    if registration.rmw_gate.is_in_use() || !queues.device.barrier.is_clear() {
        return Ok(true);
    }
    registrar.change_key(Some(own), Some(own.with_activity(Activity::Writing))).await.map(|()| false)
}
