//! Judges each command of the honest tenants: its status, its data and its cost.

use std::sync::Arc;

use forebay_block::Device;
use forebay_doubles::disk::Disk;
use forebay_doubles::model::Model;
use forebay_nvme::Status;
use forebay_qos::{Limits, Rates};
use forebay_reactor::Instant;

use crate::diary::Diary;
use crate::plan::{BackEnd, Cipher, HONEST, Plan, VolumePlan, ms};
use crate::quota::Quota;
use crate::request::{Kind, LONGEST_BLOCKS, Outcome, Request};
use crate::stamps::{self, BLOCK, BLOCK_CELLS, CELL};
use crate::storage::Storage;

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
    /// Flushes that the service may have. A loss is reported to one flush only.
    open_flushes: u64,
    /// Rises whenever the report of a loss may have gone elsewhere.
    diversions: u64,
    last_version: u32,
}

/// A command in flight.
pub struct Ticket {
    tenant: usize,
    pub request: Request,
    submitted: Instant,
    start: u64,
    write: Option<usize>,
    /// The account's counts at the start.
    grants: u64,
    diversions: u64,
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
            self.model.forfeit();
        }
    }

    /// GCM writes again what its back end loses. The others must at least report it.
    pub fn note_remote_power_cut(&mut self) {
        if self.plan.back_end == BackEnd::Remote && self.plan.cipher != Cipher::Gcm {
            self.model.doubt();
        }
    }

    /// The service may have reported a loss that no client has heard of.
    fn divert(&mut self) {
        self.diversions += 1;
        self.model.forfeit_doubted();
    }

    /// A flush that failed while its rings were severed has posted nothing, and runs again.
    pub fn note_severed(&mut self, tenant: usize) {
        if self.plan.owner == tenant && self.open_flushes > 0 {
            self.divert();
        }
    }

    /// The service has no command left.
    pub fn note_drained(&mut self) {
        self.model.end_all();
        if std::mem::take(&mut self.open_flushes) > 0 {
            self.divert();
        }
    }

    fn end_flush(&mut self, ticket: &Ticket, status: Option<Status>, diary: &Diary) {
        self.open_flushes -= u64::from(status.is_some());
        let is_alone = self.open_flushes == 0 && self.diversions == ticket.diversions;
        match status {
            Some(Status::SUCCESS) if is_alone => {}
            Some(status) if UNTOLD_STATUSES.contains(&status) => {}
            _ => self.divert(),
        }
        match status {
            Some(Status::SUCCESS) => self.model.flushed(ticket.start),
            Some(Status::WRITE_FAULT) => diary.saw("a flush that reported a fault"),
            _ => {}
        }
    }

    fn check_data(&self, Ticket { request, start, .. }: &Ticket, data: &[u8], diary: &Diary) {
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
            diary.saw_if(!self.model.is_current(cell, version, *start), "an unflushed write that was lost");
        }
        diary.saw(&format!("a read of {:?} on {:?}", self.plan.cipher, self.plan.back_end));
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
            tearable: storage.data_of_gcm(index, plan.back_end).filter(|_| plan.cipher == Cipher::Gcm),
            open_flushes: 0,
            diversions: 0,
            last_version: 0,
        };
        let (limits, capacity) = Default::default();
        Self { accounts: plan.volumes.iter().enumerate().map(account).collect(), limits, capacity }
    }

    /// Lets the commands of the volumes that are `struck` fail until the next calm.
    pub fn trouble(&mut self, struck: impl Fn(&VolumePlan) -> bool) {
        self.accounts.iter_mut().for_each(|account| account.is_troubled |= struck(&account.plan));
    }

    fn set_limits(&mut self, tenant: usize, limits: Limits, now: Instant) {
        self.limits[tenant] = [
            Quota::new(limits.iops, limits.burst, 1, now),
            Quota::new(limits.bandwidth, limits.burst, LINES * LONGEST_BLOCKS * BLOCK, now),
        ];
    }

    /// A new process starts with full bursts, and an apply may let hosts' waiting commands pass on debt.
    pub fn restart_quotas(&mut self, plan: &Plan, now: Instant) {
        (0..HONEST).for_each(|tenant| self.set_limits(tenant, plan.tenants[tenant].limits, now));
        self.set_capacity(plan.capacity, now);
    }

    /// A pool saves up 4 ms, and lets the latency class draw 2 ms and two commands ahead.
    fn set_capacity(&mut self, capacity: Rates, now: Instant) {
        self.capacity = Quota::new(capacity.iops, ms(6), LINES, now);
    }

    pub fn begin(&mut self, tenant: usize, mut request: Request, now: Instant) -> Ticket {
        let account = &mut self.accounts[request.volume];
        account.notice_losses();
        if matches!(request.kind, Kind::Write { .. }) {
            account.last_version += 1;
            request.version = account.last_version;
        }
        let changes = account.plan.owner == tenant && !matches!(request.kind, Kind::Read | Kind::Flush);
        let is_undefined = request.kind == Kind::Trim && account.plan.cipher == Cipher::None;
        let version = if is_undefined { Model::ANY } else { request.version };
        let write = changes.then(|| account.model.start_write(request.cells.clone(), version));
        account.open_flushes += u64::from(request.kind == Kind::Flush);
        let (start, grants, diversions) = (account.model.tick(), account.grants, account.diversions);
        Ticket { tenant, request, submitted: now, start, write, grants, diversions }
    }

    pub fn end(&mut self, ticket: &Ticket, outcome: &Outcome, plan: &Plan, now: Instant, diary: &Diary) {
        let (request, status) = (&ticket.request, outcome.as_ref().map(|(status, _)| status.kind()));
        let account = &mut self.accounts[request.volume];
        account.notice_losses();
        if request.kind == Kind::Flush {
            account.end_flush(ticket, status, diary);
        }
        let Some((status, (_, data))) = status.zip(outcome.as_ref()) else { return };
        check_status(account, ticket, status, plan.volumes[request.volume].is_shared, diary);
        diary.saw_if(status.is_success() && now - ticket.submitted > ms(100), "a command that was delayed");
        if let Some(write) = ticket.write {
            account.model.end_write(write, status.is_success(), request.kind == Kind::Write { fua: true });
        }
        if !status.is_success() {
            let own = (account.plan.owner == ticket.tenant || status != Status::INVALID_NAMESPACE)
                .then_some(request.volume);
            assert_eq!(stamps::foreign_volume(data, own), None, "{request:?} failed, and left others' bytes");
        } else if matches!(request.kind, Kind::Read | Kind::Write { .. }) {
            if request.kind == Kind::Read {
                account.check_data(ticket, data, diary);
            }
            let [operations, bytes] = &mut self.limits[ticket.tenant];
            for (quota, name, cost) in [
                (operations, "a limit on operations", 1),
                (bytes, "a limit on bytes", u64::from(request.blocks()) * BLOCK),
                (&mut self.capacity, "a pool's capacity", 1),
            ] {
                diary.saw_if(quota.count(name, ticket.submitted, now, cost), name);
            }
        }
    }
}

fn check_status(account: &Account, ticket: &Ticket, status: Status, is_shared: bool, diary: &Diary) {
    let (is_owner, has_changed) = (account.plan.owner == ticket.tenant, account.grants != ticket.grants);
    let (may_see, is_read) = (is_owner || is_shared || has_changed, ticket.request.kind == Kind::Read);
    let is_permitted = match status {
        Status::SUCCESS => is_owner || (may_see && is_read),
        Status::INVALID_NAMESPACE => !is_owner && (!is_shared || has_changed),
        Status::NAMESPACE_WRITE_PROTECTED => !is_owner && may_see && !is_read,
        Status::UNRECOVERED_READ_ERROR if may_see && account.meets_torn_block(ticket) => {
            diary.saw("a block that was torn while a client replaced it");
            true
        }
        _ => may_see && account.is_troubled && FAULT_STATUSES.contains(&status),
    };
    assert!(is_permitted, "tenant {}'s {:?} ended with {status}", ticket.tenant, ticket.request);
    diary.saw(&status.to_string());
    diary.saw_if(status.is_success() && !is_owner, "a read of another tenant's shared volume");
}

#[test]
fn only_a_flush_that_may_have_been_told_of_a_loss_excuses_it_from_the_next() {
    let simulation = forebay_reactor::Simulation::new(0);
    let reactor = simulation.add_service(1).remove(0);
    let is_excused = |status, severed: Option<usize>| {
        let mut plan = Plan::new(0);
        plan.volumes[0] = VolumePlan { cipher: Cipher::None, back_end: BackEnd::Remote, ..plan.volumes[0] };
        let (mut oracle, diary) =
            (Oracle::new(&plan, &Storage::new(&crate::dice::Dice::new(0))), Diary::new(&reactor));
        let now = reactor.now();
        let flush = Request { volume: 0, kind: Kind::Flush, cells: 0..0, version: 0 };
        let account = &mut oracle.accounts[0];
        let write = account.model.start_write(0..1, 1);
        account.model.end_write(write, true, false);
        account.note_remote_power_cut();
        for status in [status, Status::SUCCESS] {
            let ticket = oracle.begin(0, flush.clone(), now);
            severed.into_iter().for_each(|tenant| oracle.accounts[0].note_severed(tenant));
            oracle.accounts[0].end_flush(&ticket, Some(status), &diary);
        }
        let model = &mut oracle.accounts[0].model;
        let start = model.tick();
        model.permits(0, 0, start, true)
    };
    assert!(is_excused(Status::WRITE_FAULT, None) && is_excused(Status::SUCCESS, Some(0)));
    assert!(!is_excused(Status::INTERNAL_PATH_ERROR, None) && !is_excused(Status::SUCCESS, Some(1)));
}
