//! Holds back commands whose volume is on its way. Runs on their queues' reactor.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use forebay_nvme::Status;
use forebay_queue::Command;
use forebay_reactor::Instant;

use crate::queues::Queues;
use crate::{End, command, recovery};

/// For how long commands wait for a volume that is opening, or for any that is offline after a resumption.
// limit: parking.patience
const PATIENCE: Duration = Duration::from_secs(60);
const LOOK_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) struct Parking {
    resumed: Option<Instant>,
    /// By NSID: each command with the index of its queue.
    parked: RefCell<BTreeMap<u32, Vec<(usize, Command)>>>,
    has_task: Cell<bool>,
}

impl Parking {
    pub fn new(resumed: Option<Instant>) -> Self {
        Self { resumed, parked: RefCell::default(), has_task: Cell::new(false) }
    }
}

fn is_expected(queues: &Queues, nsid: u32) -> bool {
    queues.parking.resumed.is_some_and(|resumed| queues.reactor.now() - resumed < PATIENCE)
        || queues.tenant.is_opening(nsid, PATIENCE)
}

/// Keeps a command whose volume is not ready, if that is expected. Says whether it has.
#[cold]
pub(crate) fn park(queues: &Rc<Queues>, queue: usize, command: &Command) -> bool {
    let nsid = command.nsid.get();
    if !is_expected(queues, nsid) {
        return false;
    }
    queues.parking.parked.borrow_mut().entry(nsid).or_default().push((queue, *command));
    if !queues.parking.has_task.replace(true) {
        let theirs = queues.clone();
        queues.reactor.spawn(async move {
            if let Err(end) = await_volumes(&theirs).await {
                theirs.end(end);
            }
            theirs.parking.has_task.set(false);
        });
    }
    true
}

/// Starts parked commands as their volumes come online, and the rest once the time is up.
async fn await_volumes(queues: &Rc<Queues>) -> Result<(), End> {
    let parked = &queues.parking.parked;
    while !queues.has_ended() && !parked.borrow().is_empty() {
        queues.reactor.sleep(LOOK_INTERVAL).await;
        let nsids: Vec<_> = parked.borrow().keys().copied().collect();
        for nsid in nsids {
            if is_expected(queues, nsid) && queues.namespace(nsid).err() == Some(Status::NAMESPACE_NOT_READY)
            {
                // Like throttling, this wait is the service's choice, and has an end.
                queues.queues.iter().for_each(|queue| queue.note_progress());
                continue;
            }
            recovery::check_not_given_up(queues).await?;
            let commands = parked.borrow_mut().remove(&nsid).unwrap_or_default();
            command::start_in_turns(queues, commands).await;
        }
    }
    Ok(())
}
