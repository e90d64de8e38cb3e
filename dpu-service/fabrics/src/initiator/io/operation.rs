//! One block operation's way through failures: which queue it takes, and when it is sent again. Runs on the
//! caller's reactor.

use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use forebay_block::{IoBuf, IoError};
use forebay_nvme::{Command, Status};
use forebay_reactor::{Instant, Op};

use crate::initiator::fencing::RegistrationKeeper;
use crate::initiator::multipath::{IoQueue, IoQueues, is_path_fault};
use crate::initiator::registration::RegistrationError;
use crate::transport::{Lost, Response};

/// How often a command that fails with a retryable status is sent again.
const RETRIES: u32 = 5;
const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// How long other paths are preferred to one that gave a path error.
const AVOID_FOR: Duration = Duration::from_millis(200);

/// What a command does to the namespace.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effect {
    None,
    Cached,
    Durable,
}

pub(crate) enum Failure {
    /// The path is at fault, and another may do better.
    Path,
    /// The same, before the command was sent.
    Unsent,
    Status(Status),
}

impl Failure {
    /// Whether a change that failed so may have stored any of its data, or may yet.
    fn may_have_stored(&self) -> bool {
        match self {
            Self::Path => true,
            Self::Unsent => false,
            Self::Status(status) => {
                !matches!(status.kind(), Status::RESERVATION_CONFLICT | Status::NAMESPACE_WRITE_PROTECTED)
            }
        }
    }
}

pub(crate) struct Operation<'a> {
    queues: &'a IoQueues,
    effect: Effect,
    /// As of its start. A write from before a loss of our registration goes back to its caller, since another
    /// writer may have had the namespace in between.
    registration_losses: u64,
    /// Its failures so far, and when the first was.
    failures: u32,
    failing_since: Option<Instant>,
    may_have_stored: bool,
}

impl<'a> Operation<'a> {
    pub fn new(queues: &'a IoQueues, effect: Effect) -> Self {
        let registration_losses = queues.registration_losses.get();
        Self { queues, effect, registration_losses, failures: 0, failing_since: None, may_have_stored: false }
    }

    /// Forgets the failures so far, once the part that they concerned has succeeded.
    pub fn start_next_part(&mut self) {
        *self = Self { registration_losses: self.registration_losses, ..Self::new(self.queues, self.effect) };
    }

    /// The best queue, if that may carry it now.
    #[inline(always)]
    pub fn try_queue(&self) -> Option<Rc<IoQueue>> {
        let writes = self.effect != Effect::None;
        let may_write = |queue: &IoQueue| {
            self.queues.registration_losses.get() == self.registration_losses
                && !self.queues.owes_renewal(queue)
        };
        self.queues.pick(writes).filter(|queue| !writes || may_write(queue))
    }

    /// Waits for the best queue that may carry it.
    pub async fn queue(&self) -> Result<Rc<IoQueue>, IoError> {
        match self.try_queue() {
            Some(queue) => Ok(queue),
            None if self.effect == Effect::None => Op::new(self.queues.wait_for_queue(false)).await,
            None => Op::new(self.wait_to_write()).await,
        }
    }

    async fn wait_to_write(&self) -> Result<Rc<IoQueue>, IoError> {
        let mut renewal = Self::new(self.queues, Effect::None);
        loop {
            let queue = self.queues.wait_for_queue(true).await?;
            if self.queues.registration_losses.get() != self.registration_losses {
                return Err(IoError::LostWrites);
            }
            let keeper = match RegistrationKeeper::of(self.queues) {
                Some(keeper) if self.queues.owes_renewal(&queue) => keeper,
                _ => return Ok(queue),
            };
            match keeper.renew(&queue, true).await {
                Err(RegistrationError::Unreachable(_)) => renewal.before_retry(self.avoid(&queue)).await?,
                outcome => outcome?,
            }
        }
    }

    /// Makes a queue that gave a path error the last choice for a while.
    pub fn avoid(&self, queue: &IoQueue) -> Failure {
        queue.avoided_until.set(Some(self.queues.reactor.now() + AVOID_FOR));
        queue.association.refresh_wanted.notify_one();
        Failure::Path
    }

    /// Sends a command once, and gives its result.
    pub async fn attempt(&self, queue: &IoQueue, command: Command, buf: &mut IoBuf) -> Result<u64, Failure> {
        let result = queue.submit(&command, buf).await;
        self.judge(queue, &command, result)
    }

    /// The second half of [`Self::attempt`]: what the queue's answer means for the operation.
    #[inline(always)]
    pub fn judge(
        &self,
        queue: &IoQueue,
        command: &Command,
        result: Result<Response, Lost>,
    ) -> Result<u64, Failure> {
        let association = &queue.association;
        let is_no_error = |status: Status| status.is_success() || status.kind() == Status::KEY_DOES_NOT_EXIST;
        if !result.as_ref().is_ok_and(|completion| is_no_error(completion.status)) {
            queue.tally.errors.add(1);
        }
        let (status, result) = match result {
            // As after the loss of a controller, the writes may well be there.
            Ok(completion) if association.reports_loss(command, &completion) => return Err(Failure::Path),
            // The answer may be about another namespace.
            Ok(_) if association.is_detached() => return Err(Failure::Path),
            Ok(completion) => (completion.status, completion.result),
            Err(lost) => {
                self.queues.give_up(queue, &lost, self.effect != Effect::None);
                return Err(if lost.was_sent { Failure::Path } else { Failure::Unsent });
            }
        };
        if status.is_success() {
            let will_be_flushed = self.effect != Effect::Cached || association.note_write();
            return will_be_flushed.then_some(result).ok_or(Failure::Path);
        }
        Err(if is_path_fault(status) { self.avoid(queue) } else { Failure::Status(status) })
    }

    /// Waits until a command that failed may be sent again, or gives its error.
    pub async fn before_retry(&mut self, failure: Failure) -> Result<(), IoError> {
        let IoQueues { reactor, device, .. } = self.queues;
        self.failures += 1;
        self.may_have_stored |= failure.may_have_stored();
        let is_spent = self.failures > RETRIES;
        let failing_for = reactor.now() - *self.failing_since.get_or_insert_with(|| reactor.now());
        let pauses = match failure {
            Failure::Status(status) if is_spent || !status.is_retryable() => return Err(status.into()),
            Failure::Status(_) => true,
            _ if is_spent && failing_for >= device.options.path_timeout() => {
                return Err(IoError::Unreachable);
            }
            _ => self.queues.pick(false).is_some_and(|best| self.queues.is_avoided(&best)),
        };
        device.counters.retries.fetch_add(1, Ordering::Relaxed);
        if pauses {
            reactor.sleep(RETRY_PAUSE).await;
        }
        Ok(())
    }

    /// Records that it has failed for good. Unless it was never sent or was refused outright, a change may
    /// have stored any part of its data, and may yet until it is fenced.
    pub fn note_failure(&self) {
        if self.effect != Effect::None && self.may_have_stored {
            self.queues.device.unacknowledged_writes.add();
        }
    }
}
