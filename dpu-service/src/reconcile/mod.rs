//! Makes the service match a document, wholly or not at all. Runs on Tokio.
//!
//! A change is planned, and the volumes that it touches are locked and checked. Only then does it take the
//! turn, in which it is saved and published. Its volumes are closed and opened after the turn. So a change
//! that waits for a key or a target holds up no change of other things.

mod commit;
mod plan;
mod successor;
mod transition;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use forebay_control::v1::{self, ApplyRequest, ApplyResponse};
use forebay_document::{Action, Document, Lines};
use futures_util::future::join_all;
use serde_json::json;
use tokio::time::Instant;

use self::commit::{Committed, commit};
use self::plan::Plan;
use self::transition::Transition;
use crate::access::caller::{Caller, Role};
use crate::access::policy::{self as guard, Need};
use crate::connections::tenant_sockets;
use crate::error::clip;
use crate::secrets::cache::Keys;
use crate::secrets::hosts::{self as secrets, Fetched};
use crate::volumes::{self, Checked, Problem, Request, Supplies, Takeover};
use crate::{Error, Service};

/// Who asks for a change, and on what terms.
#[derive(Clone, Copy)]
pub(crate) struct Order<'a> {
    pub caller: &'a Caller,
    /// Its name in the audit log.
    pub action: &'a str,
    pub dry_run: bool,
    pub if_generation: Option<u64>,
    pub takeover: Takeover,
    /// The volumes whose data it may destroy, replace or hand over.
    pub confirm: &'a [String],
    /// At a start: when it stops waiting for keys, targets and openings, which then go on by themselves.
    pub deadline: Option<Instant>,
    /// Whether it brings a whole document, which would undo any change that has overtaken it.
    pub is_whole: bool,
    /// Its place among the changes, which [`change`] gives it.
    pub arrival: u64,
}

impl<'a> Order<'a> {
    pub fn new(caller: &'a Caller, action: &'a str) -> Self {
        let takeover = Takeover::Refused;
        Self {
            caller,
            action,
            dry_run: false,
            if_generation: None,
            takeover,
            confirm: &[],
            deadline: None,
            is_whole: false,
            arrival: 0,
        }
    }
}

/// Numbers the changes as they arrive. Relaxed: only Tokio's thread looks.
#[derive(Default)]
pub(crate) struct Arrivals {
    count: AtomicU64,
    latest_committed: AtomicU64,
}

impl Arrivals {
    fn next(&self) -> u64 {
        self.count.fetch_add(1, Ordering::Relaxed) + 1
    }

    fn note_commit(&self, arrival: u64) {
        self.latest_committed.fetch_max(arrival, Ordering::Relaxed);
    }

    fn is_overtaken(&self, arrival: u64) -> bool {
        self.latest_committed.load(Ordering::Relaxed) > arrival
    }
}

/// Makes a new document of the current one. It runs again whenever another change has come in between.
pub(crate) trait Edit: Fn(&Document) -> Result<(Document, Lines), Error> {}

impl<F: Fn(&Document) -> Result<(Document, Lines), Error>> Edit for F {}

/// The volumes that a change opens, and how far each has come.
type Checks = BTreeMap<String, Result<Checked, Problem>>;

pub(crate) async fn apply(
    service: &Arc<Service>,
    caller: &Caller,
    request: ApplyRequest,
    deadline: Option<Instant>,
) -> Result<ApplyResponse, Error> {
    let ApplyRequest { document, folder, dry_run, if_generation, take_over, force, confirm } = request;
    let takeover = match (take_over, force) {
        (false, _) => Takeover::Refused,
        (true, false) => Takeover::Fenced,
        (true, true) => Takeover::Forced,
    };
    let read = |_: &Document| {
        if !folder.is_empty() && Path::new(&folder).is_relative() {
            return Err(Error::RelativeFolder(clip(&folder)));
        }
        Ok(forebay_document::parse(&document, Path::new(&folder))?)
    };
    let order = Order {
        caller,
        action: "apply",
        dry_run,
        if_generation,
        takeover,
        confirm: &confirm,
        deadline,
        is_whole: true,
        arrival: 0,
    };
    Ok(change(service, order, read).await?.0)
}

/// Serves what the saved state describes.
pub(crate) async fn resume(service: &Arc<Service>, deadline: Instant) -> Result<(), Error> {
    let caller = Caller::own();
    let order = Order { deadline: Some(deadline), ..Order::new(&caller, "start") };
    change(service, order, |saved: &Document| Ok((saved.clone(), Lines::default()))).await.map(drop)
}

/// Applies the document that `edit` makes of the current one, and gives it with its identifiers.
///
/// Do not drop this future early: it would stop between steps that belong together.
pub(crate) async fn change(
    service: &Arc<Service>,
    order: Order<'_>,
    edit: impl Edit,
) -> Result<(ApplyResponse, Document), Error> {
    let Order { caller, action, dry_run, .. } = order;
    let order = Order { arrival: service.arrivals.next(), ..order };
    let result = reconcile(service, order, edit).await;
    let (mut reply, document) = result.inspect_err(|error| service.audit.refused(caller, action, error))?;
    if dry_run {
        // It has run the document's commands.
        service.audit.dry_run(caller, json!({ "of": action, "changes": reply.changes.len() }));
    } else if !reply.taken_from.is_empty() {
        let force = order.takeover == Takeover::Forced;
        service.audit.done(caller, "takeover", json!({ "taken_from": reply.taken_from, "force": force }));
    }
    if caller.role(&document).ok() != Some(Role::Admin) {
        reply
            .warnings
            .push(format!("with this [access], {caller} is no admin; the Unix socket still has one"));
    }
    Ok((reply, document))
}

async fn reconcile(
    service: &Arc<Service>,
    order: Order<'_>,
    edit: impl Edit,
) -> Result<(ApplyResponse, Document), Error> {
    loop {
        let wanted = Plan::new(service.live(), order, &edit)?;
        let locks = service.volumes.locks.lock_all(&wanted.touched()).await;
        let mut plan = wanted.revised(service.live(), order, &edit)?.unwrap_or(wanted);
        plan.retried.retain(|name| locks.contains_key(name));
        if !plan.touched().iter().all(|name| locks.contains_key(name)) {
            continue;
        }

        guard::judge(service, order.caller, Need::Admin)?;
        let fetching = Fetched::new(&plan.live, &plan.next.document, order.deadline);
        let (fetched, mut checks) = tokio::join!(fetching, check_all(service, &plan, order));
        let committing = async {
            let turn = service.turn_for(order.caller).await?;
            if order.is_whole && service.arrivals.is_overtaken(order.arrival) {
                return Err(Error::Overtaken);
            }
            let plan = match plan.revised(service.live(), order, &edit)? {
                Some(latest) if !latest.has_the_checks_of(&plan) => return Ok(None),
                Some(latest) => Plan { retried: plan.retried, ..latest },
                None => plan,
            };
            let fetched = fetched.map_err(|fault| plan.refuse(fault))?;
            commit(service, turn, order, plan, fetched, &mut checks).await.map(Some)
        };
        let committed = committing.await;
        join_all(checks.into_values().flatten().map(|checked| checked.discard(service))).await;
        if let Some(Committed { mut reply, document, transition }) = committed? {
            if let Some(transition) = transition {
                complete(service, order, transition.with_locks(locks), &mut reply).await;
            }
            return Ok((reply, document));
        }
    }
}

async fn check_all(service: &Service, plan: &Plan, order: Order<'_>) -> Checks {
    let keys = Keys::default();
    let names: Vec<String> = plan.changed.union(&plan.retried).cloned().collect();
    let mut gathering = Vec::new();
    for name in &names {
        gathering.push(gather(service, plan, &keys, name, order.deadline));
    }
    let gathered = names.iter().zip(join_all(gathering).await);

    // Writers go before readers, who may need a file that they create.
    let (readers, writers): (Vec<_>, Vec<_>) =
        gathered.partition(|(name, _)| plan.next.document.volumes[*name].read_only);
    let mut checks = Checks::new();
    for group in [writers, readers] {
        let mut checking = Vec::new();
        for (name, supplies) in group {
            let Order { confirm, dry_run, takeover, .. } = order;
            let request =
                Request { name, live: &plan.live, next: &plan.next, confirmed: confirm, dry_run, takeover };
            checking.push(async move {
                let checked = async { volumes::check(service, request, supplies?).await };
                (name.clone(), checked.await)
            });
        }
        checks.extend(join_all(checking).await);
    }
    checks
}

async fn gather(
    service: &Service,
    plan: &Plan,
    keys: &Keys,
    name: &str,
    deadline: Option<Instant>,
) -> Result<Supplies, Problem> {
    let gathering = Supplies::gather(service, &plan.live, keys, name, &plan.next.document.volumes[name]);
    match deadline {
        Some(deadline) => {
            tokio::time::timeout_at(deadline, gathering).await.unwrap_or(Err(Problem::opening()))
        }
        None => gathering.await,
    }
}

/// What follows the turn. Nothing here can refuse the document, so what fails comes back as a warning.
async fn complete(
    service: &Arc<Service>,
    order: Order<'_>,
    transition: Transition,
    reply: &mut ApplyResponse,
) {
    let patience = match order.deadline {
        Some(deadline) => secrets::Patience::Until(deadline),
        None if reply.changes.is_empty() => secrets::Patience::All,
        None => secrets::Patience::Files,
    };
    let transiting = tokio::spawn(transition.run(service.clone()));
    service.volumes.opener.hurry();
    reply.warnings.extend(tenant_sockets::update(service).await);
    reply.warnings.extend(secrets::refresh(service, patience).await);
    let warnings = match order.deadline {
        Some(deadline) => tokio::time::timeout_at(deadline, transiting).await.ok(),
        None => Some(transiting.await),
    };
    reply.warnings.extend(warnings.and_then(Result::ok).unwrap_or_default());
    let live = service.live();
    reply.taken_from.retain(|name, _| live.volumes.get(name).is_some_and(|slot| slot.is_online()));
}

fn warning(name: &str, problem: &Problem) -> String {
    format!("volume {name:?} is {}: {}", problem.state, problem.reason)
}

pub(crate) fn describe(change: &forebay_document::Change) -> v1::Change {
    let action = match change.action {
        Action::Add => "add",
        Action::Update => "update",
        Action::Remove => "remove",
    };
    v1::Change {
        action: action.into(),
        kind: change.kind.into(),
        name: change.name.clone(),
        details: change.details.clone(),
    }
}
