//! A tenant's quota between reactors and the control plane.

use std::cell::RefCell;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use forebay_qos::Limits;
use forebay_reactor::Instant;

use crate::check::{holds_and_needs, race};
use crate::cost::{Cost, Direction};
use crate::limits::host_timeout::guard::TimeoutGuard;
use crate::limits::quota::{Charge, Quota, TokenCache};

const READ: Cost = Cost::Transfer(Direction::Read, 4096);
const NOW: Instant = Instant::from_nanos(3600 * 1_000_000_000);

/// One queue of a reactor's rate limiter, with a command in it.
#[derive(Default)]
struct Queue(RefCell<(TokenCache, Option<Charge>)>);

impl Queue {
    fn charge(&self, quota: &Quota) {
        let (cache, charge) = &mut *self.0.borrow_mut();
        *charge = Some(quota.charge(cache, READ.tokens(), NOW));
    }

    /// When the command starts, after the limiter has looked for new limits.
    fn start(&self, quota: &Quota) -> Instant {
        let (cache, Some(charge)) = &mut *self.0.borrow_mut() else { unreachable!() };
        if charge.generation != quota.generation() {
            *charge = quota.revise(cache, READ, *charge, NOW);
        }
        charge.start()
    }
}

#[test]
fn no_command_slips_past_a_limit_that_is_set_while_it_is_charged() {
    holds_and_needs(&["limits/quota.rs"; 3], || {
        let (quota, queues) = race(
            <(Quota, [Queue; 2])>::default(),
            [
                |(quota, _)| quota.set_limits(Limits { iops: NonZeroU64::new(1), ..Limits::default() }),
                |(quota, queues)| queues[0].charge(quota),
                |(quota, queues)| queues[1].charge(quota),
            ],
        );
        let mut starts = queues.map(|queue| queue.start(&quota));
        starts.sort();
        assert!(starts[0] > NOW && starts[1] - starts[0] >= Duration::from_secs(1));
    });
}

#[test]
fn each_waiting_command_of_a_host_counts_towards_the_time_that_they_take() {
    holds_and_needs(&["guard.rs"], || {
        let quota = Arc::<Quota>::default();
        quota.set_limits(Limits { bandwidth: NonZeroU64::new(1), ..Limits::default() });
        let wait =
            |guard: &TimeoutGuard| std::mem::forget(guard.count_waiting(Cost::Transfer(Direction::Read, 4)));
        let guard = race(TimeoutGuard::new(quota), [wait, wait]);
        // Two take 10 s at four fifths of the rate.
        let expedites = |secs| guard.expedites(Duration::from_secs(secs), NOW);
        assert!(!expedites(9) && expedites(10));
    });
}
