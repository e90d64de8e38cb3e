//! The part of a change that holds the turn: it is admitted, saved and published.

use forebay_control::v1::{self, ApplyResponse};
use forebay_document::{Document, Fault};
use serde_json::json;

use super::plan::Plan;
use super::transition::{Steps, Transition};
use super::{Checks, Order, describe, warning};
use crate::connections::tenant_sockets;
use crate::live::snapshot::Live;
use crate::secrets::hosts::Fetched;
use crate::service::Turn;
use crate::state::saved::State;
use crate::volumes::{Continuity, Problem};
use crate::{Error, Service};

pub(super) struct Committed {
    pub reply: ApplyResponse,
    pub document: Document,
    /// A dry run has none.
    pub transition: Option<Transition>,
}

/// Everything that can refuse the document, and then its saving and publishing. It takes the checks that it admits.
pub(super) async fn commit(
    service: &Service,
    turn: Turn<'_>,
    order: Order<'_>,
    mut plan: Plan,
    fetched: Fetched,
    checks: &mut Checks,
) -> Result<Committed, Error> {
    let live = plan.live.clone();
    let reserving = service.listeners.reserve(&live.state, &mut plan.next).await;
    let reserved = reserving.map_err(|fault| plan.refuse(fault))?;
    let checking = tenant_sockets::check_new(service, &live.state.document, &plan.next.document).await;
    checking.map_err(|fault| plan.refuse(fault))?;
    let mut steps = admit_all(service, &mut plan, order, checks).map_err(|fault| plan.refuse(fault))?;
    plan.check_stakes(order.confirm).map_err(|fault| plan.refuse(fault))?;
    let changes = live.state.document.changes_to(&plan.next.document);
    let mut warnings = std::mem::take(&mut plan.warnings);
    warnings.extend(fetched.warnings());
    for (name, admitted) in steps.iter_mut().filter_map(|(name, step)| Some((name, step.as_mut().ok()?))) {
        warnings.extend(admitted.checked.notes.drain(..).map(|note| format!("volume {name:?}: {note}")));
    }
    let touched = plan.touched();
    for (name, slot) in live.volumes.iter().filter(|(name, _)| !touched.contains(*name)) {
        warnings.extend(slot.problem().filter(|it| !it.is_opening()).map(|problem| warning(name, &problem)));
    }
    let held = steps
        .iter()
        .filter_map(|(name, step)| Some((name.clone(), step.as_ref().ok()?.checked.held_by.clone()?)));
    let mut reply = ApplyResponse {
        changes: changes.iter().map(describe).collect(),
        warnings,
        generation: plan.next.generation,
        taken_from: held.collect(),
    };
    if order.dry_run {
        drop(turn);
        for (name, step) in steps {
            match step {
                Ok(admitted) => admitted.checked.discard(service).await,
                Err(problem) => reply.warnings.push(warning(&name, &problem)),
            }
        }
        return Ok(Committed { reply, document: plan.next.document, transition: None });
    }

    // Last of all that can refuse, since a file is not made shorter again.
    prepare_storage(service, &steps).await.map_err(|fault| plan.refuse(fault))?;
    save(service, &turn, order, &live.state, &mut plan.next, &changes).await?;
    reply.generation = plan.next.generation;
    if !changes.is_empty() {
        service.arrivals.note_commit(order.arrival);
    }

    let secrets = fetched.into_secrets(&live, &plan.next.document);
    let revoking = service.listeners.revoke(&live, &plan.next, &secrets);
    let mut after = Live { state: plan.next, secrets, ..Live::clone(&live) };
    let mut transition = Transition::begin(&mut after, steps);
    let updating = service.listeners.update(&after, reserved).await;
    transition.settling = vec![revoking, updating];
    let document = after.state.document.clone();
    turn.publish(after);
    Ok(Committed { reply, document, transition: Some(transition) })
}

fn admit_all(
    service: &Service,
    plan: &mut Plan,
    order: Order<'_>,
    checks: &mut Checks,
) -> Result<Steps, Fault> {
    let live = plan.live.clone();
    let before = &live.state.document;
    for (name, checked) in checks.iter() {
        let is_replaced = match checked {
            Ok(checked) => checked.continuity == Continuity::Replaced,
            // Whatever turns up there is welcome.
            Err(problem) => {
                !problem.refuses
                    && order.confirm.contains(name)
                    && (plan.is_moved(name) || problem.is_unformatted())
            }
        };
        if is_replaced {
            plan.next.give_up_data(name, &before.volumes[name]);
        }
    }

    // Saved volumes claim their places first, so that a newcomer gets the blame for an overlap.
    let mut names: Vec<_> = checks.keys().cloned().collect();
    names.sort_by_key(|name| {
        (plan.changed.contains(name), checks[name].as_ref().ok().map(|it| it.continuity))
    });
    let mut admission = service.volumes.claims.admission(before, &plan.touched());
    let mut steps = Steps::new();
    for name in names {
        let decided =
            checks[&name].as_ref().map_err(Problem::clone).and_then(|it| admission.decide(&plan.next, it));
        let step = match decided {
            Ok(uuid) => {
                let checked = checks.remove(&name).and_then(Result::ok).expect("it has just passed");
                Ok(admission.record(&mut plan.next, checked, uuid))
            }
            Err(problem) if plan.is_refused_for(&name, &problem) => {
                let mut refusal = fault(&name, problem);
                refusal.message.extend(plan.stake_in(&name).map(|(_, stake)| format!("; also: {stake}")));
                return Err(refusal);
            }
            Err(problem) => Err(problem),
        };
        steps.insert(name, step);
    }
    Ok(steps)
}

async fn prepare_storage(service: &Service, steps: &Steps) -> Result<(), Fault> {
    for (name, step) in steps {
        if let Ok(admitted) = step {
            let prepared = admitted.checked.prepare_storage(service, admitted.uuid).await;
            prepared.map_err(|problem| fault(name, problem))?;
        }
    }
    Ok(())
}

async fn save(
    service: &Service,
    turn: &Turn<'_>,
    order: Order<'_>,
    saved: &State,
    next: &mut State,
    changes: &[forebay_document::Change],
) -> Result<(), Error> {
    if changes.is_empty() {
        return if next == saved { Ok(()) } else { service.state_dir.save(next).await };
    }
    next.generation += 1;
    let in_full = |it: &forebay_document::Change| v1::Change {
        details: [&*it.details, &*it.fields].concat(),
        ..describe(it)
    };
    let mut details = json!({ "changes": changes.iter().map(in_full).collect::<Vec<_>>() });
    if !order.confirm.is_empty() {
        details["confirmed"] = json!(order.confirm);
    }
    turn.save_change(next, order.caller, order.action, details).await?;
    tracing::info!(generation = next.generation, changes = changes.len(), "applied a document");
    Ok(())
}

fn fault(name: &str, problem: Problem) -> Fault {
    Fault::in_volume(name, problem.field, problem.reason)
}
