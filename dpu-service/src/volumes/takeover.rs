//! Keeps a GCM volume's last writer out, by a reservation on its remote back end.

use forebay_stack::Writers;
use uuid::Uuid;

use super::{Checked, Problem, Store};
use crate::Service;

/// What may be done about a volume that another service holds for writing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Takeover {
    Refused,
    /// Only where a reservation fences that service.
    Fenced,
    /// Also elsewhere: the operator says that it is powered off.
    Forced,
}

impl Takeover {
    pub fn new(take_over: bool, force: bool) -> Self {
        match (take_over, force) {
            (false, _) => Self::Refused,
            (true, false) => Self::Fenced,
            (true, true) => Self::Forced,
        }
    }

    /// For a GCM volume that we are to write, and that `held_by` may hold. Says whether to preempt.
    pub(super) async fn plan(
        self,
        service: &Service,
        store: &Store,
        held_by: Option<&str>,
    ) -> Result<bool, Problem> {
        match (self, held_by) {
            (Self::Refused, Some(writer)) => return Err(Problem::held_by(writer)),
            (Self::Refused | Self::Fenced, None) => return Ok(false),
            _ => {}
        }
        let (obstacle, is_reserved) = match store.namespace().cloned() {
            Some(namespace) => {
                let old = held_by.and_then(service_id);
                let found = service
                    .on_reactor(move |reactor| async move { namespace.prospect(&reactor, old).await })
                    .await;
                (found.obstacle, found.is_reserved)
            }
            None => (Some("its back end has no reservations".into()), false),
        };
        match (obstacle, held_by) {
            (None, Some(_)) => Ok(true),
            (Some(obstacle), Some(writer)) if self == Self::Fenced => Err(Problem::mistake(
                "backend",
                format!(
                    "its writer {writer:?} cannot be fenced, since {obstacle}; make sure that it is powered off, and \
                     then pass --force"
                ),
            )),
            // A reservation that a service has left behind would keep us out.
            _ => Ok(is_reserved),
        }
    }
}

/// A writer's name ends in its service's ID, which is also its host identifier.
fn service_id(writer: &str) -> Option<Uuid> {
    writer.trim_end_matches(')').rsplit([':', '(']).next()?.parse().ok()
}

/// Comes before a volume's first write. A writer of a slice registers whatever its cipher, so that a
/// takeover of another slice sees whom a reservation would stop.
pub(super) async fn take_place(service: &Service, checked: &Checked) -> Result<(), Problem> {
    let store = &checked.placement.store;
    let Some(namespace) = store.namespace().cloned() else { return Ok(()) };
    let is_slice = checked.placement.extent != (0..store.size_bytes());
    let has_one_writer = checked.identity.format.writers() == Writers::One;
    let registers = !checked.read_only && (has_one_writer || is_slice);
    namespace.set_sole_writer(registers && has_one_writer);
    let preempts = checked.preempts;
    let taking = move |reactor| async move {
        namespace.set_registered(&reactor, registers).await;
        let Some(takeover) = preempts else { return Ok(()) };
        let name = namespace.identifier();
        match namespace.preempt(&reactor).await {
            Ok(()) => tracing::info!(namespace = ?name, "preempted its last writer"),
            Err(cause) if takeover == Takeover::Forced => {
                tracing::warn!(namespace = ?name, "not reserved: {cause}")
            }
            Err(cause) => {
                return Err(Problem::unreachable(format!("its last writer could not be fenced: {cause}")));
            }
        }
        Ok(())
    };
    service.on_reactor(taking).await
}
