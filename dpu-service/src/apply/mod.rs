//! Makes the service match a document, wholly or not at all.

mod steps;

use std::path::Path;

use forebay_block::Health;
use forebay_control::v1::{self, ApplyRequest, ApplyResponse};
use forebay_document::{Action, Document, Lines, MAX_DOCUMENT_BYTES};
use serde_json::json;

use self::steps::{commit, fault, prepare, taken_from, warning};
use crate::caller::{Caller, Role};
use crate::error::clip;
use crate::live::Live;
use crate::secrets::Fetched;
use crate::volumes::{Batch, Prepared, Takeover, cipher};
use crate::{Error, Service, identity};

/// Room for the UUID that a volume gets when it first opens.
const UUID_LINE_BYTES: usize = 48;

/// Who asks for a change, and on what terms.
#[derive(Clone, Copy)]
pub(crate) struct Order<'a> {
    pub caller: &'a Caller,
    /// Its name in the audit log.
    pub action: &'a str,
    pub dry_run: bool,
    pub if_generation: Option<u64>,
    pub takeover: Takeover,
}

pub(crate) async fn apply(
    service: &Service,
    caller: &Caller,
    request: ApplyRequest,
) -> Result<ApplyResponse, Error> {
    let ApplyRequest { document, folder, dry_run, if_generation, take_over, force } = request;
    let takeover = Takeover::new(take_over, force);
    let read = |_: &Document| {
        if !folder.is_empty() && Path::new(&folder).is_relative() {
            return Err(Error::RelativeFolder(clip(&folder)));
        }
        Ok(forebay_document::parse(&document, Path::new(&folder))?)
    };
    let order = Order { caller, action: "apply", dry_run, if_generation, takeover };
    Ok(change(service, order, read).await?.0)
}

/// Opens what the saved state describes. Whatever fails waits, and is tried again.
pub(crate) async fn resume(service: &Service) -> Result<(), Error> {
    let caller = &Caller::own();
    let order =
        Order { caller, action: "start", dry_run: false, if_generation: None, takeover: Takeover::Refused };
    change(service, order, |saved| Ok((saved.clone(), Lines::default()))).await.map(drop)
}

/// Applies the document that `edit` makes of the current one, and gives it with its identifiers.
///
/// Do not drop this future early: it would stop between steps that belong together.
pub(crate) async fn change(
    service: &Service,
    order: Order<'_>,
    edit: impl FnOnce(&Document) -> Result<(Document, Lines), Error>,
) -> Result<(ApplyResponse, Document), Error> {
    let Order { caller, action, dry_run, .. } = order;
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
    service: &Service,
    Order { caller, action, dry_run, if_generation, takeover }: Order<'_>,
    edit: impl FnOnce(&Document) -> Result<(Document, Lines), Error>,
) -> Result<(ApplyResponse, Document), Error> {
    let turn = service.turn_for(caller).await?;
    let live = service.live();
    live.state.check_generation(if_generation)?;
    let (document, lines) = edit(&live.state.document)?;
    let refuse = |fault| Error::Document(lines.locate(fault));
    let mut next = identity::successor(&live.state, document, &lines).map_err(refuse)?;
    next.document.check_slices(cipher::stored_bytes).map_err(refuse)?;
    check_export_size(&next.document)?;
    let moved = identity::moves(&live.state.document, &next.document);

    let fetched = Fetched::new(&live, &next.document).await.map_err(refuse)?;
    let mut batch = Batch::new(service, &live, dry_run);
    batch.takeover = takeover;
    let preparing = async {
        let reserved = service.listeners.reserve(&live.state, &mut next).await.map_err(refuse)?;
        let steps = prepare(service, &live, &mut next, &mut batch).await.map_err(refuse)?;
        let changes = live.state.document.changes_to(&next.document);
        if !dry_run {
            // Last of all that can refuse, since a file is not made shorter again.
            for (name, Prepared { placement, .. }) in
                steps.iter().filter_map(|(name, step)| Some((name, step.as_ref().ok()?)))
            {
                placement
                    .store
                    .grow(placement.extent.end)
                    .await
                    .map_err(|problem| refuse(fault(name, problem)))?;
            }
            if !changes.is_empty() {
                next.generation += 1;
                let in_full = changes
                    .iter()
                    .map(|it| v1::Change { details: [&*it.details, &*it.fields].concat(), ..describe(it) });
                turn.save_change(&next, caller, action, json!({ "changes": in_full.collect::<Vec<_>>() }))
                    .await?;
                tracing::info!(generation = next.generation, changes = changes.len(), "applied a document");
            } else if next != live.state {
                service.state_dir.save(&next).await?;
            }
        }
        Ok((reserved, steps, changes.iter().map(describe).collect()))
    };
    let (reserved, steps, changes) = match preparing.await {
        Ok(prepared) if !dry_run => prepared,
        abandoned => {
            let _ = batch.finish(&live).await;
            return abandoned.map(|(_, steps, changes)| {
                let problems =
                    steps.iter().filter_map(|(name, step)| Some(warning(name, step.as_ref().err()?)));
                let (warnings, taken_from) =
                    (problems.chain(fetched.warnings).chain(moved).collect(), taken_from(&steps));
                (ApplyResponse { changes, warnings, generation: next.generation, taken_from }, next.document)
            });
        }
    };

    service.listeners.revoke(&live, &next, &fetched.secrets).await;
    let mut after = Live { state: next, secrets: fetched.secrets.clone(), ..Live::clone(&live) };
    let mut taken_from = taken_from(&steps);
    let mut warnings = commit(service, &mut after, steps).await;
    fetched.give_to_back_ends(&after);
    warnings.extend(fetched.warnings);
    taken_from.retain(|name, _| after.volumes[name].problem().is_none());
    warnings.extend(moved);
    if let Err(error) = batch.finish(&after).await {
        warnings.push(format!("a back end that is no longer used could not be flushed: {error}"));
    }
    service.listeners.update(&after, reserved).await;
    for (endpoint, _, health) in service.listeners.report(&after.state) {
        if let Health::Failed(reason) = health {
            warnings.push(format!("listener {endpoint} is down: {reason}"));
        }
    }
    let (generation, document) = (after.state.generation, after.state.document.clone());
    turn.publish(after);
    Ok((ApplyResponse { changes, warnings, generation, taken_from }, document))
}

/// The state holds the export, which absolute paths and identifiers make longer than the document.
fn check_export_size(document: &Document) -> Result<(), forebay_document::Error> {
    let unnamed = document.volumes.values().filter(|volume| volume.uuid.is_none()).count();
    if document.to_string().len() + unnamed * UUID_LINE_BYTES <= MAX_DOCUMENT_BYTES {
        return Ok(());
    }
    let message =
        format!("with its paths written out, the document exceeds {} MiB", MAX_DOCUMENT_BYTES >> 20);
    Err(forebay_document::Error { line: None, message })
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
