//! A tenant's budget between reactors and the control plane.

use std::num::NonZeroU64;
use std::time::Duration;

use forebay_reactor::Instant;

use crate::check::{holds_and_needs, race};
pub use backlog::Backlog;
use budget::{Budget, Lease};
pub use limits::{Cost, Direction};
pub use terms::Limits;

service_file!(backlog);
service_file!(budget);
service_file!(limits);
service_file!(meter);
service_file!(share);
service_file!(terms);

const READ: Cost = Cost::Transfer { direction: Direction::Read, len_bytes: 4096 };
const NOW: Instant = Instant::from_nanos(3600 * 1_000_000_000);

fn one_a_second() -> Limits {
    Limits { iops: NonZeroU64::new(1), ..Limits::default() }
}

/// One reactor's lane, with a command in its line.
#[derive(Default)]
struct Lane(std::cell::RefCell<(Lease, Option<budget::Charge>)>);

impl Lane {
    fn charge(&self, budget: &Budget) {
        let (lease, charge) = &mut *self.0.borrow_mut();
        *charge = Some(budget.charge(lease, READ, || NOW));
    }

    /// When the command starts, after a gate has looked for new limits.
    fn start(&self, budget: &Budget) -> Instant {
        let (lease, Some(charge)) = &mut *self.0.borrow_mut() else { unreachable!() };
        if charge.generation != budget.generation() {
            *charge = budget.revise(lease, READ, *charge, NOW);
        }
        charge.start()
    }
}

#[test]
fn no_command_slips_past_a_limit_that_is_set_while_it_is_charged() {
    holds_and_needs(&["budget.rs"; 3], || {
        let (budget, lanes) = race(
            <(Budget, [Lane; 2])>::default(),
            [
                |(budget, _)| budget.set_limits(one_a_second()),
                |(budget, lanes)| lanes[0].charge(budget),
                |(budget, lanes)| lanes[1].charge(budget),
            ],
        );
        let mut starts = lanes.map(|lane| lane.start(&budget));
        starts.sort();
        assert!(starts[0] > NOW && starts[1] - starts[0] >= Duration::from_secs(1));
    });
}

#[test]
fn each_waiting_command_of_a_host_counts_towards_the_time_that_they_take() {
    // The budget adds through a function pointer, which hides its own line.
    holds_and_needs(&["atomic.rs"], || {
        let cost = Cost::Transfer { direction: Direction::Read, len_bytes: 4 };
        let wait = |(budget, cost): &(Budget, Cost)| std::mem::forget(budget.host_waits(*cost));
        let limits = Limits { bandwidth: NonZeroU64::new(1), ..Limits::default() };
        let (budget, _) = race((Budget::new(limits), cost), [wait, wait]);
        // Two take 10 s at four fifths of the rate.
        let is_overdue = |secs| budget.is_overdue(Duration::from_secs(secs), NOW);
        assert!(!is_overdue(9) && is_overdue(10));
    });
}
