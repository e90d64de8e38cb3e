//! Reactors on pinned threads and the real clock.

use std::io;
use std::num::NonZeroU64;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::time::RealClock;
use crate::{Clock, Handle, Instant, Reactor};

/// How long a reactor keeps turning after its last work. Waking from sleep costs about as much.
const SPIN: Duration = Duration::from_micros(60);
/// Work earns it as much more spinning, up to this. A GPU cannot wake it, and pauses between the launches of one job.
const MOST_EARNED_SPIN: Duration = Duration::from_micros(500);
/// A reactor that is never idle reads the clock for its busy time only once in so many turns.
const TIMED_TURNS: u32 = 256;

/// The cores that this thread may run on.
pub fn allowed_cores() -> io::Result<Vec<usize>> {
    let set = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|core| set.is_set(*core)).collect())
}

/// Confines the calling thread, and those it starts later, to `cores`.
pub fn pin_to(cores: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    cores.iter().filter(|core| **core < CpuSet::MAX_CPU).for_each(|core| set.set(*core));
    sched_setaffinity(None, &set)
        .map_err(|error| io::Error::new(error.kind(), format!("cannot run on cores {cores:?}: {error}")))
}

/// Running reactors. Dropping this stops them, and drops their tasks where they stand.
pub struct Threads {
    handles: Arc<[Handle]>,
    clock: Arc<dyn Clock>,
    threads: Vec<JoinHandle<()>>,
}

impl Threads {
    /// Starts a reactor on each of `cores`. An idle one with rings to watch looks at them every
    /// `idle_poll`; zero spins.
    pub fn start(cores: &[usize], idle_poll: Duration) -> io::Result<Self> {
        let clock: Arc<dyn Clock> = Arc::new(RealClock::start());
        let mut this =
            Self { handles: Handle::group(cores.len())?, clock: clock.clone(), threads: Vec::new() };
        for (index, &core) in cores.iter().enumerate() {
            let peers = this.handles.clone();
            let clock = clock.clone();
            let (report, started) = mpsc::channel();
            let body =
                move || match pin_to(&[core]).and_then(|()| Reactor::new(index, peers, clock, idle_poll)) {
                    Ok(reactor) => {
                        let _ = report.send(Ok(()));
                        run(&reactor);
                    }
                    Err(error) => drop(report.send(Err(error))),
                };
            this.threads.push(std::thread::Builder::new().name(format!("reactor-{core}")).spawn(body)?);
            started.recv().map_err(io::Error::other)??;
        }
        Ok(this)
    }

    /// What [`Reactor::now`] reads.
    pub fn clock(&self) -> &Arc<dyn Clock> {
        &self.clock
    }

    pub fn handles(&self) -> &Arc<[Handle]> {
        &self.handles
    }

    /// Runs a task on the first reactor and blocks the calling thread, which is no reactor, for it.
    pub fn block_on<F>(&self, start: impl FnOnce(Reactor) -> F + Send + 'static) -> F::Output
    where
        F: Future<Output: Send> + 'static,
    {
        let (reply, result) = mpsc::channel();
        self.handles[0].send(move |reactor| {
            let future = start(reactor.clone());
            reactor.spawn(async move { drop(reply.send(future.await)) });
        });
        result.recv().expect("the reactor panicked")
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.handles.iter().for_each(|handle| handle.inbox.stop());
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

fn run(reactor: &Reactor) {
    // Also on a panic, so that those who wait for this reactor hear of it.
    let _tear_down = scopeguard::guard(reactor, Reactor::tear_down);
    // The default slack of 50 µs would show in every throttled command's latency.
    let _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(1000));
    let inbox = &reactor.handle().inbox;
    let mut idle_since: Option<Instant> = None;
    let mut idle_turns = 0u32;
    let mut earned_spin = Duration::ZERO;
    let mut busy_since = reactor.now();
    let mut busy_turns = 0;
    while !inbox.is_stopped() {
        let worked = reactor.turn();
        if worked {
            if let Some(since) = idle_since.take() {
                earned_spin = earned_spin.saturating_sub((busy_since - since).saturating_sub(SPIN));
            }
            idle_turns = 0;
            busy_turns += 1;
            if busy_turns < TIMED_TURNS {
                continue;
            }
        }
        let now = reactor.now();
        if std::mem::take(&mut busy_turns) > 0 {
            let busy_time = reactor.handle().busy_time() + (now - busy_since);
            inbox.busy_nanos.store(busy_time.as_nanos() as u64, Ordering::Relaxed);
            earned_spin = MOST_EARNED_SPIN.min(earned_spin + (now - busy_since));
        }
        busy_since = now;
        if worked {
            continue;
        }
        idle_turns = idle_turns.wrapping_add(1);
        let has_spun = now - *idle_since.get_or_insert(now) >= SPIN + earned_spin;
        if (has_spun || reactor.skips_spin()) && !reactor.stays_awake() {
            reactor.park(reactor.wake_time().map(|at| at - reactor.now()));
            busy_since = reactor.now();
        } else if idle_turns.is_multiple_of(8) {
            // The peer that we wait for may need this very core.
            std::thread::yield_now();
            busy_since = reactor.now();
        }
    }
}
