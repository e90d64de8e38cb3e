//! Turns block operations into commands, and sends each again, on the best path, until it has an
//! outcome. Runs on the channel's reactor.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use forebay_block::{Channel, Exclusion, IoBuf, IoError, IoOp};
use forebay_nvme::nvm::{Blocks, DatasetManagement, DatasetRange};
use forebay_nvme::{Command, Opcode, Status};
use forebay_reactor::{Instant, Op, Reactor};
use forebay_volume::Cache;
use forebay_volume::Tally;
use futures_util::future::{join, join_all};
use zerocopy::IntoBytes;

use super::association::Association;
use super::claim::RegistrationError;
use super::device::Remote;
use super::lanes::{Lane, Lanes};

/// How often a command that fails with a retryable status is sent again.
const RETRIES: u32 = 5;
const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// How long other paths are preferred to one that gave a path error.
const SHUN: Duration = Duration::from_millis(200);
/// The size of the writes that stand in for Write Zeroes where a controller lacks it.
const ZEROS_BYTES: u64 = 128 << 10;

/// What a command does to the namespace.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Effect {
    None,
    Cached,
    Durable,
}

enum Failure {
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

/// The failures of one operation so far.
#[derive(Default)]
struct Retries {
    count: u32,
    since: Option<Instant>,
    may_have_stored: bool,
}

pub(super) struct RemoteChannel {
    remote: Arc<Remote>,
    lanes: Rc<Lanes>,
    block_shift: u32,
}

impl RemoteChannel {
    pub fn new(remote: Arc<Remote>, lanes: Rc<Lanes>) -> Self {
        Self { block_shift: remote.core.geometry().block_size.ilog2(), remote, lanes }
    }

    /// A lane for an operation that started at `lapses`. A write from before a lapse goes back to its
    /// caller, since another writer may have had the namespace in between.
    async fn lane_since(&self, lapses: u64, effect: Effect) -> Result<Rc<Lane>, IoError> {
        let writes = effect != Effect::None;
        let may_write = |lane: &Lane| self.lanes.lapses.get() == lapses && !self.lanes.owes_renewal(lane);
        match self.lanes.pick(writes) {
            Some(lane) if !writes || may_write(&lane) => Ok(lane),
            _ if writes => Op::new(self.wait_to_write(lapses)).await,
            _ => Op::new(self.lanes.wait_for_lane(false)).await,
        }
    }

    async fn wait_to_write(&self, lapses: u64) -> Result<Rc<Lane>, IoError> {
        let mut retries = Retries::default();
        loop {
            let lane = self.lanes.wait_for_lane(true).await?;
            if self.lanes.lapses.get() != lapses {
                return Err(IoError::LostWrites);
            } else if !self.lanes.owes_renewal(&lane) {
                return Ok(lane);
            }
            match self.lanes.renew(&lane, true).await {
                Err(RegistrationError::Unreachable(_)) => {
                    self.before_retry(self.shun(&lane), &mut retries).await?
                }
                outcome => outcome?,
            }
        }
    }

    fn shun(&self, lane: &Lane) -> Failure {
        lane.shunned_until.set(Some(self.lanes.reactor.now() + SHUN));
        lane.association.in_doubt.notify_one();
        Failure::Path
    }

    /// Sends a command once.
    async fn attempt(
        &self,
        lane: &Lane,
        command: Command,
        buf: &mut IoBuf,
        effect: Effect,
    ) -> Result<(), Failure> {
        let (association, core) = (&lane.association, &self.remote.core);
        let in_flight = InFlight::enter(lane);
        let result = lane.queue.submit(command, buf).await;
        drop(in_flight);
        if !result.as_ref().is_ok_and(|completion| completion.status().is_success()) {
            lane.tally.errors.add(1);
        }
        let status = match result {
            // As after the loss of a controller, the writes may well be there.
            Ok(completion) if association.reports_loss(&command, &completion) => return Err(Failure::Path),
            Ok(completion) => completion.status(),
            Err(lost) => {
                if lost.was_sent && effect != Effect::None {
                    association.note_lost_write(&core.holds);
                }
                association.end(core, &lane.queue.closed().await);
                return Err(if lost.was_sent { Failure::Path } else { Failure::Unsent });
            }
        };
        if status.is_success() {
            return (effect != Effect::Cached || association.note_write()).then_some(()).ok_or(Failure::Path);
        }
        Err(if is_path_fault(status) { self.shun(lane) } else { Failure::Status(status) })
    }

    /// Waits until a command that failed may be sent again, or gives its error.
    async fn before_retry(&self, failure: Failure, retries: &mut Retries) -> Result<(), IoError> {
        let (reactor, core) = (&self.lanes.reactor, &self.remote.core);
        retries.count += 1;
        retries.may_have_stored |= failure.may_have_stored();
        let failing_for = reactor.now() - *retries.since.get_or_insert_with(|| reactor.now());
        let pauses = match failure {
            Failure::Status(status) if !status.is_retryable() || retries.count > RETRIES => {
                return Err(status.into());
            }
            Failure::Path | Failure::Unsent
                if retries.count > RETRIES && failing_for >= core.options.patience() =>
            {
                return Err(IoError::Unreachable);
            }
            Failure::Status(_) => true,
            Failure::Path | Failure::Unsent => {
                self.lanes.pick(false).is_some_and(|best| self.lanes.is_shunned(&best))
            }
        };
        core.counters.retries.fetch_add(1, Ordering::Relaxed);
        if pauses {
            reactor.sleep(RETRY_PAUSE).await;
        }
        Ok(())
    }

    fn blocks(&self, offset: u64, len_bytes: u64) -> Blocks {
        Blocks {
            lba: offset >> self.block_shift,
            count: (len_bytes >> self.block_shift) as u32,
            fua: false,
            deallocate: false,
        }
    }

    /// Unless it was never sent or was refused outright, a change that fails may have stored any part of its
    /// data, and may yet until it is fenced.
    fn note_failure(&self, effect: Effect, retries: &Retries) {
        if effect != Effect::None && retries.may_have_stored {
            self.remote.core.strays.add();
        }
    }

    /// A read or a write.
    fn transfer<'a>(&'a self, offset: u64, buf: &'a mut IoBuf, effect: Effect) -> IoOp<'a> {
        Op::new(async move {
            let mut retries = Retries::default();
            let result = self.try_transfer(offset, buf, effect, &mut retries).await;
            result.inspect_err(|_| self.note_failure(effect, &retries))
        })
    }

    async fn try_transfer(
        &self,
        offset: u64,
        buf: &mut IoBuf,
        effect: Effect,
        retries: &mut Retries,
    ) -> Result<(), IoError> {
        let opcode = if effect == Effect::None { Opcode::READ } else { Opcode::WRITE };
        let blocks = Blocks { fua: effect == Effect::Durable, ..self.blocks(offset, buf.len() as u64) };
        let lapses = self.lanes.lapses.get();
        loop {
            let lane = self.lane_since(lapses, effect).await?;
            let facts = &lane.association.facts;
            if buf.len() > facts.limits.transfer_bytes {
                return self.in_two(offset, buf, facts.limits.transfer_bytes, effect).await;
            }
            match self.attempt(&lane, blocks.command(opcode, facts.nsid), buf, effect).await {
                Ok(()) => {
                    let Tally { read_bytes, written_bytes, .. } = &*lane.tally;
                    if effect == Effect::None { read_bytes } else { written_bytes }.add(buf.len() as u64);
                    return Ok(());
                }
                Err(failure) => Op::new(self.before_retry(failure, retries)).await?,
            }
        }
    }

    /// Splits a transfer near its middle, at a multiple of `limit`, and runs both parts at once.
    async fn in_two(
        &self,
        offset: u64,
        buf: &mut IoBuf,
        limit: usize,
        effect: Effect,
    ) -> Result<(), IoError> {
        let mut tail = std::mem::take(buf);
        let mut head = tail.split_to(tail.len().div_ceil(limit) / 2 * limit);
        let middle = offset + head.len() as u64;
        let (first, second) =
            join(self.transfer(offset, &mut head, effect), self.transfer(middle, &mut tail, effect)).await;
        head.unsplit(tail);
        *buf = head;
        first.and(second)
    }

    /// Clears a range piece by piece. `piece` makes the command for as much of the blocks that remain as
    /// a controller takes at once, and says how many those are.
    async fn clear(
        &self,
        offset: u64,
        len_bytes: u64,
        piece: impl Fn(&Association, u64, u64) -> Option<(Command, IoBuf, u32)>,
    ) -> Result<(), IoError> {
        let (mut lba, end) = (offset >> self.block_shift, (offset + len_bytes) >> self.block_shift);
        let (mut retries, lapses) = (Retries::default(), self.lanes.lapses.get());
        let clearing = async {
            while lba < end {
                let lane = self.lane_since(lapses, Effect::Cached).await?;
                let Some((command, mut buf, count)) = piece(&lane.association, lba, end - lba) else { break };
                match self.attempt(&lane, command, &mut buf, Effect::Cached).await {
                    Ok(()) => (lba, retries) = (lba + u64::from(count), Retries::default()),
                    Err(failure) => self.before_retry(failure, &mut retries).await?,
                }
            }
            Ok(())
        };
        clearing.await.inspect_err(|_| self.note_failure(Effect::Cached, &retries))
    }

    /// Flushes every controller that may have writes in its cache.
    pub async fn flush_device(remote: &Arc<Remote>, reactor: &Reactor) -> Result<(), IoError> {
        let core = &remote.core;
        let flush = |association: Arc<Association>| async move {
            let reactors = &association.facts.reactors;
            if reactors.contains(&reactor.index()) {
                return remote.clone().channel_on(reactor).flush_controller(&association).await;
            }
            let (owner, remote) = (&core.host.reactors[reactors.start], remote.clone());
            let there = owner
                .call(|there| async move { remote.channel_on(&there).flush_controller(&association).await });
            there.await.unwrap_or(Err(IoError::Unreachable))
        };
        core.reporting_losses(async {
            let mut dirty = core.associations();
            // The caller may have written through another service, as a host with two paths does.
            let is_shared = core.may_have_other_writers();
            dirty.retain(|association| association.is_dirty() || (is_shared && association.is_usable()));
            join_all(dirty.into_iter().map(flush)).await.into_iter().collect()
        })
        .await
    }

    /// Gives an error if the controller refuses. If its path fails, that shows only as a loss.
    async fn flush_controller(&self, association: &Arc<Association>) -> Result<(), IoError> {
        if let Some(lane) = self.lanes.lane_to(association).await {
            let (epoch, command) =
                (association.start_flush(), Command::new(Opcode::FLUSH, association.facts.nsid));
            let result = self.attempt(&lane, command, &mut IoBuf::default(), Effect::None).await;
            if result.is_ok() || !association.has_ended() {
                if result.is_err() {
                    *association.cache.lock() = Cache::Unknown;
                    association.in_doubt.notify_one();
                    self.remote.core.note_loss();
                }
                association.finish_flush(epoch);
                return if let Err(Failure::Status(status)) = result { Err(status.into()) } else { Ok(()) };
            }
        }
        // Whoever ended it has counted the loss once this returns.
        association.ended().await;
        Ok(())
    }

    /// What a lost controller had cached may live on in the namespace. So once the loss has been
    /// reported, the next flush goes to every controller, whether or not that has been written through.
    /// So does the next after a change that failed, once that can no longer land.
    async fn flush_after_losses(&self) -> Result<(), IoError> {
        let core = &self.remote.core;
        let (losses, strays) = (core.reported_losses.owed(), core.strays.owed());
        if losses.is_some() || strays.is_some() {
            let lane = self.lanes.wait_for_lane(strays.is_some()).await?;
            let mut usable = core.associations();
            usable.retain(|association| association.is_usable());
            if !usable.iter().chain([&lane.association]).all(|association| association.note_write()) {
                core.note_loss();
            }
        }
        Self::flush_device(&self.remote, &self.lanes.reactor).await?;
        core.reported_losses.note_done(losses);
        core.strays.note_done(strays);
        Ok(())
    }
}

impl Channel for RemoteChannel {
    fn read<'a>(&'a self, offset: u64, buf: &'a mut IoBuf) -> IoOp<'a> {
        self.transfer(offset, buf, Effect::None)
    }

    fn write<'a>(&'a self, offset: u64, buf: &'a mut IoBuf, fua: bool) -> IoOp<'a> {
        self.transfer(offset, buf, if fua { Effect::Durable } else { Effect::Cached })
    }

    fn exclude_other_writers(&self, _: u64) -> Op<'_, Result<Exclusion, IoError>> {
        if let Some(exclusion) = self.lanes.enter_gate() {
            return Op::ready(Ok(exclusion));
        }
        Op::new(async move {
            let mut retries = Retries::default();
            loop {
                let lane = self.lane_since(self.lanes.lapses.get(), Effect::Cached).await?;
                match self.lanes.exclude_other_writers().await {
                    Err(RegistrationError::Unreachable(_)) => {
                        self.before_retry(self.shun(&lane), &mut retries).await?
                    }
                    outcome => return Ok(outcome?),
                }
            }
        })
    }

    fn flush(&self) -> IoOp<'_> {
        Op::new(self.flush_after_losses())
    }

    fn write_zeroes(&self, offset: u64, len_bytes: u64, deallocate: bool) -> IoOp<'_> {
        Op::new(self.clear(offset, len_bytes, move |association, lba, remaining| {
            let facts = &association.facts;
            let by_writing = ZEROS_BYTES.min(facts.limits.transfer_bytes as u64) >> self.block_shift;
            let has_command = facts.limits.zeroes_blocks > 0;
            let count =
                remaining.min(if has_command { facts.limits.zeroes_blocks.into() } else { by_writing })
                    as u32;
            let blocks = Blocks { lba, count, fua: false, deallocate: deallocate && has_command };
            Some(match has_command {
                true => (blocks.command(Opcode::WRITE_ZEROES, facts.nsid), IoBuf::default(), count),
                false => (
                    blocks.command(Opcode::WRITE, facts.nsid),
                    IoBuf::zeroed((count as usize) << self.block_shift),
                    count,
                ),
            })
        }))
    }

    fn discard(&self, offset: u64, len_bytes: u64) -> IoOp<'_> {
        Op::new(self.clear(offset, len_bytes, |association, lba, remaining| {
            let count = remaining.min(association.facts.limits.discard_blocks.into()) as u32;
            let range = DatasetRange { blocks: count.into(), lba: lba.into(), ..DatasetRange::default() };
            let command = DatasetManagement { ranges: 1, deallocate: true }.command(association.facts.nsid);
            (count > 0).then(|| (command, IoBuf::copy_of(range.as_bytes()), count))
        }))
    }
}

/// Whether another path, or this one later, may do better.
pub(super) fn is_path_fault(status: Status) -> bool {
    status.is_path_related()
        || matches!(status.kind(), Status::NAMESPACE_NOT_READY | Status::INVALID_NAMESPACE)
}

struct InFlight<'a>(&'a Lane);

impl<'a> InFlight<'a> {
    fn enter(lane: &'a Lane) -> Self {
        lane.in_flight.set(lane.in_flight.get() + 1);
        Self(lane)
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.in_flight.set(self.0.in_flight.get() - 1);
    }
}
