//! Limits, on the virtual clock.

use std::cell::Cell;
use std::num::NonZeroU64;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_qos::{Cost, Direction, Limits, Quota, RateLimiter, Throttled};
use forebay_reactor::{Reactor, Simulation};

fn quota(limits: Limits) -> Arc<Quota> {
    let quota = Arc::<Quota>::default();
    quota.set_limits(limits);
    quota
}

fn limiter(reactor: &Reactor, quota: &Arc<Quota>) -> Rc<RateLimiter> {
    Rc::new(RateLimiter::new(reactor, quota, None, &Throttled::default()))
}

/// Keeps `depth` commands waiting at a limiter, and counts those that pass.
fn backlog(reactor: &Reactor, limiter: &Rc<RateLimiter>, cost: Cost, depth: usize) -> Rc<Cell<u64>> {
    let passed = Rc::new(Cell::new(0));
    for _ in 0..depth {
        let limiter = limiter.clone();
        let passed = passed.clone();
        reactor.spawn(async move {
            loop {
                limiter.admit(cost).await;
                passed.set(passed.get() + 1);
            }
        });
    }
    passed
}

#[track_caller]
fn assert_near(found: u64, expected: u64) {
    assert!(found.abs_diff(expected) <= 1 + expected / 200, "{found} is not {expected}");
}

#[test]
fn a_tenant_gets_its_limit_at_any_size_depth_and_number_of_reactors() {
    for (iops, bandwidth, len_bytes, expected) in [
        (100, 0, 4096, 100),
        (50_000, 0, 4096, 50_000),
        (0, 100 << 20, 1 << 20, 100),
        (5000, 4_096_000, 4096, 1000),
        (300, 1 << 30, 65536, 300),
    ] {
        for (reactors, depth) in [(1, 1), (1, 128), (4, 8)] {
            let simulation = Simulation::new(1);
            let limits = Limits {
                iops: NonZeroU64::new(iops),
                bandwidth: NonZeroU64::new(bandwidth),
                ..Limits::default()
            };
            let quota = quota(limits);
            let start = |reactor: &Reactor| {
                let direction = [Direction::Read, Direction::Write][reactor.index() % 2];
                backlog(reactor, &limiter(reactor, &quota), Cost::Transfer(direction, len_bytes), depth)
            };
            let counts: Vec<_> = simulation.add_service(reactors).iter().map(start).collect();
            simulation.run_for(Duration::from_secs(1));
            assert_near(counts.iter().map(|count| count.get()).sum(), expected);
            assert!(counts.iter().all(|count| count.get() > expected / 8));
        }
    }
}

#[test]
fn reads_writes_and_metadata_wait_apart_and_follow_new_limits() {
    let simulation = Simulation::new(1);
    let reactor = &simulation.add_service(1)[0];
    let limits = |write_bandwidth| Limits {
        read_iops: NonZeroU64::new(1000),
        write_bandwidth: NonZeroU64::new(write_bandwidth),
        metadata_ops: NonZeroU64::new(50),
        ..Limits::default()
    };
    let quota = quota(limits(1));
    let limiter = limiter(reactor, &quota);
    let costs =
        [Cost::Transfer(Direction::Read, 4096), Cost::Transfer(Direction::Write, 4096), Cost::Metadata(1)];
    let [reads, writes, others] = costs.map(|cost| backlog(reactor, &limiter, cost, 4));
    simulation.run_for(Duration::from_secs(1));
    assert_near(reads.get(), 1000);
    assert_near(others.get(), 50);
    assert_eq!(writes.get(), 0);

    quota.set_limits(limits(4096 * 100));
    simulation.run_for(Duration::from_secs(10));
    assert_near(writes.get(), 1000);
}

#[test]
fn idle_time_saves_up_no_more_than_the_burst() {
    let simulation = Simulation::new(1);
    let reactor = &simulation.add_service(1)[0];
    let quota = quota(Limits { iops: NonZeroU64::new(1000), ..Limits::default() });
    quota.set_burst(Duration::from_millis(100));
    simulation.run_for(Duration::from_secs(3600));
    let passed = backlog(reactor, &limiter(reactor, &quota), Cost::Transfer(Direction::Read, 4096), 1);
    simulation.run_for(Duration::from_micros(1));
    assert_eq!(passed.get(), 100);
}
