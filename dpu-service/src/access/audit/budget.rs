//! How many entries each caller may cause, so that a flood costs only its own. No I/O.

use std::collections::HashMap;

use crate::access::Caller;

/// How many of the entries that anybody can cause are written for a [`BudgetKey`] at once, and then each second.
// limit: audit.burst
pub(super) const BURST: u32 = 1000;
// limit: audit.rate
const RATE: u32 = 10;
// limit: audit.callers
const MAX_BUDGETS: usize = 1024;

/// Whose budget an entry counts against.
#[derive(PartialEq, Eq, Hash)]
enum BudgetKey {
    User(u32),
    /// All on one tenant's socket.
    Tenant(String),
    /// A certificate's first.
    Name(Option<String>),
    /// All that have proved nothing, since addresses are easy to come by.
    Unauthenticated,
    /// All beyond [`MAX_BUDGETS`].
    Rest,
}

/// A token bucket for each key, kept as what it has spent of [`BURST`].
#[derive(Default)]
pub(super) struct Budgets(HashMap<BudgetKey, u32>);

impl Budgets {
    pub fn spend(&mut self, caller: &Caller) -> bool {
        let key = match caller {
            Caller::User { uid, .. } => BudgetKey::User(*uid),
            Caller::Tenant { socket, .. } => BudgetKey::Tenant(socket.tenant.clone()),
            Caller::Certificate(holder) => BudgetKey::Name(holder.names.first().cloned()),
            Caller::Unknown(_) => BudgetKey::Unauthenticated,
        };
        let has_room = self.0.len() < MAX_BUDGETS || self.0.contains_key(&key);
        let spent = self.0.entry(if has_room { key } else { BudgetKey::Rest }).or_default();
        let is_allowed = *spent < BURST;
        *spent += u32::from(is_allowed);
        is_allowed
    }

    /// Call it once a second.
    pub fn refill(&mut self) {
        self.0.retain(|_, spent| {
            *spent = spent.saturating_sub(RATE);
            *spent > 0
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn callers_beyond_the_most_share_one_budget() {
        let mut budgets = Budgets::default();
        (0..2 * MAX_BUDGETS as u32).for_each(|uid| _ = budgets.spend(&Caller::User { uid, pid: None }));
        assert_eq!(budgets.0.len(), MAX_BUDGETS + 1);
    }
}
