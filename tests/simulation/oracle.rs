//! Judges each command of the honest tenants: its status, its data and its cost.

use std::sync::Arc;

use forebay_block::Device;
use forebay_doubles::disk::Disk;
use forebay_doubles::model::Model;
use forebay_nvme::Status;
use forebay_qos::Rates;
use forebay_reactor::Instant;

use crate::plan::{BackEnd, Cipher, HONEST, Plan, TenantPlan, VolumePlan, ms};
use crate::quota::Quota;
use crate::request::{Kind, LONGEST_BLOCKS, Outcome, Request};
use crate::stamps::{self, BLOCK, BLOCK_CELLS, CELL};
use crate::storage::Storage;
use crate::trace::Trace;

/// What a fault may turn a command's status into.
pub const FAULT_STATUSES: [Status; 6] = [
    Status::WRITE_FAULT,
    Status::UNRECOVERED_READ_ERROR,
    Status::CAPACITY_EXCEEDED,
    Status::INTERNAL_PATH_ERROR,
    Status::NAMESPACE_NOT_READY,
    Status::ANA_INACCESSIBLE,
];
/// A flush that ends so has not been told of a loss, which a later one must still report.
const UNTOLD_STATUSES: [Status; 5] = [
    Status::INTERNAL_PATH_ERROR,
    Status::NAMESPACE_NOT_READY,
    Status::ANA_INACCESSIBLE,
    Status::INVALID_NAMESPACE,
    Status::NAMESPACE_WRITE_PROTECTED,
];
/// A tenant's lines: for reads and writes, of rings and hosts, on two reactors.
const LINES: u64 = 8;

/// The two writers of each volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writer {
    Rings,
    Host,
}

/// One writer's flushes of one volume.
#[derive(Default)]
struct Flushes {
    started: u64,
    open: u64,
}

/// What is known of one volume.
pub struct Account {
    pub model: Model,
    /// The size that clients know it to have.
    pub blocks: u64,
    /// Whether a fault has struck, since the last calm, that its commands may fail of.
    pub is_troubled: bool,
    /// How often a reader's right to it has changed.
    pub grants: u64,
    plan: VolumePlan,
    /// The local disk under a volume that cannot write again what that loses, and its losses so far.
    volatile: Option<(Arc<Disk>, u64)>,
    /// The disk under a volume that cannot read a torn block, and the offset of its first block.
    tearable: Option<(Arc<Disk>, u64)>,
    /// Whether a fault has ever struck that may cost it writes. A crash of the service alone is none.
    may_have_lost: bool,
    flushes: [Flushes; 2],
    last_version: u32,
}

/// A command in flight.
pub struct Ticket {
    tenant: usize,
    writer: Writer,
    pub request: Request,
    submitted: Instant,
    start: u64,
    write: Option<usize>,
    /// The account's count at the start.
    grants: u64,
    /// Its number among its writer's flushes, if it began when no other was open.
    lone_flush: Option<u64>,
}

pub struct Oracle {
    pub accounts: Vec<Account>,
    /// For operations and for bytes.
    limits: [[Quota; 2]; HONEST],
    capacity: Quota,
}

impl Account {
    pub fn has_torn(&self, block: u64) -> bool {
        self.tearable.as_ref().is_some_and(|(disk, start)| disk.has_torn(start + block * BLOCK))
    }

    /// Whether the command has to read a block that was torn while a client wrote all of it.
    fn meets_torn_block(&self, Ticket { request, start, .. }: &Ticket) -> bool {
        let is_met = |block| {
            let cells = block * BLOCK_CELLS..(block + 1) * BLOCK_CELLS;
            let is_read = match request.kind {
                Kind::Read => true,
                Kind::Write { .. } => cells.start < request.cells.start || cells.end > request.cells.end,
                _ => false,
            };
            is_read && self.has_torn(block) && self.model.may_be_torn(cells, *start, true)
        };
        (request.lba()..).take(request.blocks() as usize).any(is_met)
    }

    fn notice_losses(&mut self) {
        if let Some((disk, known)) = &mut self.volatile
            && std::mem::replace(known, disk.loss_count()) != *known
        {
            self.model.doubt();
        }
    }

    /// GCM writes again what its back end loses. The others must at least report it.
    pub fn note_remote_power_cut(&mut self) {
        if self.plan.back_end == BackEnd::Remote && self.plan.cipher != Cipher::Gcm {
            self.model.doubt();
        }
    }

    /// What GCM had kept to write again is gone too.
    pub fn note_crash(&mut self) {
        self.is_troubled = true;
        // Nothing is known of the node's cache while a path is down.
        self.may_have_lost |= self.plan.back_end == BackEnd::Remote;
        if self.may_have_lost {
            self.model.doubt();
        }
    }

    /// A host is told again through each new controller, in case it has not heard.
    fn may_fail_flush(&self, writer: Writer) -> bool {
        self.may_have_lost && (self.is_troubled || writer == Writer::Host)
    }

    /// A flush whose answer is lost excuses nothing.
    fn end_flush(&mut self, ticket: &Ticket, status: Option<Status>, trace: &Trace) {
        let writer = ticket.writer as usize;
        let flushes = &mut self.flushes[writer];
        flushes.open -= 1;
        // Of two flushes at once, either may be the one that reports a loss.
        let is_alone = ticket.lone_flush == Some(flushes.started);
        match status {
            Some(Status::SUCCESS) => self.model.flushed_by(is_alone.then_some(writer), ticket.start),
            Some(status) if !UNTOLD_STATUSES.contains(&status) => self.model.excuse(writer),
            _ => {}
        }
        if status == Some(Status::WRITE_FAULT) {
            trace.saw(&format!("a flush that reported a fault to {:?}", ticket.writer));
        }
    }

    fn check_data(&self, Ticket { request, start, .. }: &Ticket, data: &[u8], trace: &Trace) {
        assert_eq!(data.len(), request.len_bytes(), "{request:?} gave data of the wrong length");
        for (cell, bytes) in request.cells.clone().zip(data.chunks(CELL as usize)) {
            let Some(version) = stamps::version_of(request.volume, cell, bytes) else {
                let foreign = stamps::foreign_volume(bytes, Some(request.volume));
                panic!("{request:?} gave garbage in cell {cell}; bytes of another volume: {foreign:?}");
            };
            assert!(
                self.model.permits(cell, version, *start, true),
                "{request:?}, begun at {start}, gave version {version} of cell {cell}, which has had:\n{}",
                self.model.describe(cell)
            );
            trace.saw_if(!self.model.is_current(cell, version, *start), "an unflushed write that was lost");
        }
        trace.saw(&format!("a read of {:?} on {:?}", self.plan.cipher, self.plan.back_end));
    }
}

impl Oracle {
    pub fn new(plan: &Plan, storage: &Storage) -> Self {
        let account = |(index, plan): (usize, &VolumePlan)| Account {
            model: Model::default(),
            blocks: plan.blocks,
            is_troubled: false,
            grants: 0,
            plan: *plan,
            volatile: (plan.back_end == BackEnd::Disk && plan.cipher != Cipher::Gcm)
                .then(|| (storage.local.clone(), 0)),
            tearable: match plan.cipher {
                Cipher::Gcm => storage.data_of_gcm(index, plan.back_end),
                _ => None,
            },
            may_have_lost: false,
            flushes: Default::default(),
            last_version: 0,
        };
        let (limits, capacity) = Default::default();
        Self { accounts: plan.volumes.iter().enumerate().map(account).collect(), limits, capacity }
    }

    /// Lets the commands of the volumes that are `struck` fail until the next calm.
    pub fn trouble(&mut self, struck: impl Fn(&VolumePlan) -> bool) {
        for account in self.accounts.iter_mut().filter(|account| struck(&account.plan)) {
            account.is_troubled = true;
            account.may_have_lost = true;
        }
    }

    fn set_limits(&mut self, tenant: usize, TenantPlan { limits, terms, .. }: TenantPlan, now: Instant) {
        self.limits[tenant] = [
            Quota::new(limits.iops, terms.burst, 1, now),
            Quota::new(limits.bandwidth, terms.burst, LINES * LONGEST_BLOCKS * BLOCK, now),
        ];
    }

    /// A new process starts with full bursts, and an apply may let hosts' waiting commands pass on debt.
    pub fn restart_quotas(&mut self, plan: &Plan, now: Instant) {
        (0..HONEST).for_each(|tenant| self.set_limits(tenant, plan.tenants[tenant], now));
        self.set_capacity(plan.capacity, now);
    }

    /// A pool saves up 4 ms, and lets the latency class draw 2 ms and two commands ahead.
    fn set_capacity(&mut self, capacity: Rates, now: Instant) {
        self.capacity = Quota::new(capacity.iops, ms(6), LINES, now);
    }

    pub fn begin(&mut self, tenant: usize, writer: Writer, mut request: Request, now: Instant) -> Ticket {
        let account = &mut self.accounts[request.volume];
        account.notice_losses();
        if matches!(request.kind, Kind::Write { .. }) {
            account.last_version += 1;
            request.version = account.last_version;
        }
        let changes = account.plan.owner == tenant && !matches!(request.kind, Kind::Read | Kind::Flush);
        let is_undefined = request.kind == Kind::Trim && account.plan.cipher == Cipher::None;
        let version = if is_undefined { Model::ANY } else { request.version };
        let write =
            changes.then(|| account.model.start_write_by(writer as usize, request.cells.clone(), version));
        let mut lone_flush = None;
        if request.kind == Kind::Flush {
            let flushes = &mut account.flushes[writer as usize];
            flushes.started += 1;
            flushes.open += 1;
            lone_flush = (flushes.open == 1).then_some(flushes.started);
        }
        let start = account.model.tick();
        Ticket { tenant, writer, request, submitted: now, start, write, grants: account.grants, lone_flush }
    }

    pub fn end(&mut self, ticket: &Ticket, outcome: &Outcome, plan: &Plan, now: Instant, trace: &Trace) {
        let request = &ticket.request;
        let status = outcome.as_ref().map(|(status, _)| status.kind());
        let account = &mut self.accounts[request.volume];
        account.notice_losses();
        if request.kind == Kind::Flush {
            account.end_flush(ticket, status, trace);
        }
        let Some((status, (_, data))) = status.zip(outcome.as_ref()) else { return };
        check_status(account, ticket, status, plan.volumes[request.volume].is_shared, trace);
        trace.saw_if(status.is_success() && now - ticket.submitted > ms(100), "a command that was delayed");
        if let Some(write) = ticket.write {
            account.model.end_write(write, status.is_success(), request.kind == Kind::Write { fua: true });
        }
        if !status.is_success() {
            // A read may have delivered its data before its tenant lost the volume, and be refused when it is resumed.
            let had_right = account.plan.owner == ticket.tenant || account.grants != ticket.grants;
            let own = (had_right || status != Status::INVALID_NAMESPACE).then_some(request.volume);
            assert_eq!(stamps::foreign_volume(data, own), None, "{request:?} failed, and left others' bytes");
        } else if matches!(request.kind, Kind::Read | Kind::Write { .. }) {
            if request.kind == Kind::Read {
                account.check_data(ticket, data, trace);
            }
            let [operations, bytes] = &mut self.limits[ticket.tenant];
            for (quota, name, cost) in [
                (operations, "a limit on operations", 1),
                (bytes, "a limit on bytes", u64::from(request.blocks()) * BLOCK),
                (&mut self.capacity, "a pool's capacity", 1),
            ] {
                trace.saw_if(quota.count(name, ticket.submitted, now, cost), name);
            }
        }
    }
}

fn check_status(account: &Account, ticket: &Ticket, status: Status, is_shared: bool, trace: &Trace) {
    let is_owner = account.plan.owner == ticket.tenant;
    let has_changed = account.grants != ticket.grants;
    let may_see = is_owner || is_shared || has_changed;
    let is_read = ticket.request.kind == Kind::Read;
    let is_permitted = match status {
        Status::SUCCESS => is_owner || (may_see && is_read),
        Status::INVALID_NAMESPACE => !is_owner && (!is_shared || has_changed),
        Status::NAMESPACE_WRITE_PROTECTED => !is_owner && may_see && !is_read,
        Status::UNRECOVERED_READ_ERROR if may_see && account.meets_torn_block(ticket) => {
            trace.saw("a block that was torn while a client replaced it");
            true
        }
        Status::WRITE_FAULT if ticket.request.kind == Kind::Flush => account.may_fail_flush(ticket.writer),
        _ => may_see && account.is_troubled && FAULT_STATUSES.contains(&status),
    };
    assert!(is_permitted, "tenant {}'s {:?} ended with {status}", ticket.tenant, ticket.request);
    trace.saw(&status.to_string());
    trace.saw_if(status.is_success() && !is_owner, "a read of another tenant's shared volume");
}

#[test]
fn only_a_failure_that_the_writer_has_heard_excuses_its_lost_write() {
    let simulation = forebay_reactor::Simulation::new(0);
    let reactor = simulation.add_service(1).remove(0);
    let is_excused = |flusher, status| {
        let mut plan = Plan::new(0);
        plan.volumes[0] = VolumePlan { cipher: Cipher::None, back_end: BackEnd::Remote, ..plan.volumes[0] };
        let mut oracle = Oracle::new(&plan, &Storage::new(&crate::random::Random::new(0)));
        let flush = Request { volume: 0, kind: Kind::Flush, cells: 0..0, version: 0 };
        let account = &mut oracle.accounts[0];
        let write = account.model.start_write_by(Writer::Host as usize, 0..1, 1);
        account.model.end_write(write, true, false);
        account.note_remote_power_cut();
        account.note_crash();
        for (writer, status) in [(flusher, status), (Writer::Host, Some(Status::SUCCESS))] {
            let ticket = oracle.begin(0, writer, flush.clone(), reactor.now());
            oracle.accounts[0].end_flush(&ticket, status, &Trace::new(&reactor));
        }
        let model = &mut oracle.accounts[0].model;
        let start = model.tick();
        model.permits(0, 0, start, true)
    };
    assert!(is_excused(Writer::Host, Some(Status::WRITE_FAULT)));
    assert!(!is_excused(Writer::Rings, Some(Status::WRITE_FAULT)));
    assert!(!is_excused(Writer::Host, None) && !is_excused(Writer::Host, Some(Status::INTERNAL_PATH_ERROR)));
}
