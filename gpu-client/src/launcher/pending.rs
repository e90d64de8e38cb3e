//! The launches that a launcher holds: waiting for them, interrupting them, and who hears of their failures.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::{self, ThreadId};

use parking_lot::Mutex;

use super::Launcher;
use super::job::{Launch, wait_until};
use crate::Error;

/// Launches in graphs that have outlived their launcher.
static ORPHANS: Mutex<Vec<Arc<Launch>>> = Mutex::new(Vec::new());

impl Launcher {
    /// Reports, once, the earliest failure among this thread's launches that have run. Those of replays, and of
    /// threads that have ended, go to whoever asks first. It waits only if it has a failure to report while a
    /// graph holds a launch, and then for the whole GPU.
    pub fn check(&self) -> Result<(), Error> {
        let failed = self.retire();
        if failed.is_empty() {
            return Ok(());
        }
        let thread = thread::current().id();
        let is_ours =
            |launch: &&Arc<Launch>| launch.caller().is_none_or(|it| it.thread == thread || it.has_ended());
        // A cause comes before what it has stopped, and in a graph it need not be the earlier launch.
        let Some(launch) = failed.iter().filter(is_ours).min_by_key(|launch| !launch.has_own_failure())
        else {
            return Ok(());
        };
        let result = launch.report();
        match launch.caller() {
            Some(caller) => caller.latch.tell(thread),
            None => self.excuse_stops(thread),
        }
        self.retire();
        result
    }

    /// A replay's failure explains why other replays, and this thread's launches, have not run.
    fn excuse_stops(&self, thread: ThreadId) {
        for launch in self.pending.lock().iter().filter(|launch| launch.was_stopped()) {
            match launch.caller() {
                Some(caller) if caller.thread == thread => caller.latch.tell(thread),
                Some(_) => {}
                None => launch.forget_stop(),
            }
        }
    }

    /// Lets go of the launches that have run, and gives those that must first be reported.
    fn retire(&self) -> Vec<Arc<Launch>> {
        let mut busy = Vec::new();
        let mut failed = Vec::new();
        let is_over = |launch: &mut Arc<Launch>| {
            let sequence = launch.caller().map(|caller| caller.latch.sequence);
            // On a stream, what follows a running kernel has not run.
            if launch.watched.load(Ordering::Relaxed) || sequence.is_some_and(|it| busy.contains(&it)) {
                return false;
            }
            let is_finished = launch.is_finished();
            if (is_finished || launch.is_graph()) && launch.needs_report() {
                failed.push(launch.clone());
                return false;
            }
            if !is_finished {
                busy.extend(sequence);
            }
            is_finished
        };
        let retired: Vec<_> = self.pending.lock().extract_if(.., is_over).collect();
        // What they keep may take its time to go, so that happens outside the lock.
        drop(retired);
        failed
    }

    /// Waits for the launches so far, and says so, unless `keep_waiting` says no first. While a graph holds one,
    /// it waits for the whole GPU, since only that covers the replays.
    pub fn wait(&self, keep_waiting: impl FnMut() -> bool) -> bool {
        self.wait_for(|_| true, keep_waiting)
    }

    /// As [`Self::wait`], but not for the last commands of launches that were interrupted.
    pub fn wait_unless_interrupted(&self, keep_waiting: impl FnMut() -> bool) -> bool {
        self.wait_for(|launch| !launch.is_interrupted(), keep_waiting)
    }

    fn wait_for(&self, wanted: impl Fn(&Launch) -> bool, mut keep_waiting: impl FnMut() -> bool) -> bool {
        let (graphs, mut running): (Vec<_>, Vec<_>) =
            self.pending.lock().iter().filter(|it| wanted(it)).cloned().partition(|launch| launch.is_graph());
        let all_finished = || {
            while running.pop_if(|launch| launch.is_finished()).is_some() {}
            running.is_empty()
        };
        if !wait_until(all_finished, &mut keep_waiting) {
            return false;
        }
        if graphs.iter().all(|launch| launch.is_finished()) {
            return true;
        }
        // The driver's wait for a whole GPU cannot be left, so another thread makes it.
        let engine = self.client().engine().clone();
        match thread::Builder::new().name("forebay-wait".into()).spawn(move || engine.quiesce()) {
            Ok(waiter) => wait_until(|| waiter.is_finished(), keep_waiting),
            Err(_) => {
                self.client().engine().quiesce();
                true
            }
        }
    }

    /// [`Self::wait`], and then [`Self::check`]. Since it has waited for other threads' launches too, it gives
    /// [`Error::OtherThread`], once, for one that has failed. That thread still gets the failure itself.
    pub fn synchronize(&self, keep_waiting: impl FnMut() -> bool) -> Result<bool, Error> {
        if !self.wait(keep_waiting) {
            return Ok(false);
        }
        self.check_all().map(|()| true)
    }

    /// The reports of [`Self::synchronize`], without its wait.
    pub fn check_all(&self) -> Result<(), Error> {
        self.check()?;
        let thread = thread::current().id();
        for launch in self.retire() {
            match launch.caller() {
                Some(caller) if caller.thread != thread && !caller.latch.has_told(thread) => {
                    caller.latch.tell(thread);
                    self.shared.reset_replays();
                    launch.outcome().map_err(|cause| Error::OtherThread(Box::new(cause)))?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Keeps replays, and the launches on the streams of `thread` or else of all, from starting further commands.
    /// It does not wait. Each that had not finished fails with [`Error::Interrupted`].
    /// Says whether it has found any launch of theirs.
    pub fn interrupt(&self, thread: Option<ThreadId>) -> bool {
        let mut callers = self.latches.callers();
        callers.retain(|caller| thread.is_none_or(|thread| thread == caller.thread));
        callers.iter().for_each(|caller| caller.latch.interrupt());
        self.shared.replays.interrupt();
        !callers.is_empty()
    }

    pub(super) fn keep_orphans(&self, more: Vec<Arc<Launch>>) {
        // A forked child has no GPU, and must leave its parent's attachments alone.
        if self.client().gpu().is_some() {
            let mut orphans = ORPHANS.lock();
            orphans.extend(more);
            let gone: Vec<_> = orphans.extract_if(.., |launch| launch.is_finished()).collect();
            drop(orphans);
            drop(gone);
        }
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        self.wait(|| true);
        while let Err(error) = self.check_all() {
            error.print();
        }
        if self.shared.replays.can_run() {
            self.shared.replays.orphan();
        }
        let pending = std::mem::take(self.pending.get_mut());
        self.keep_orphans(pending);
    }
}
