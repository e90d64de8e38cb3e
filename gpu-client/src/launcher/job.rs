//! One launch, from its start until no kernel can touch its memory any more.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use forebay_kernels::moves::{BAD_INDEX, Part};
use forebay_nvme::Status;

use super::pages::Page;
use super::{Shared, Stream};
use crate::Error;
use crate::engine::Mark;

/// A page starts with the word for a failure and one of the kernels' own, and has a list's parts from here on.
pub(super) const PARTS: usize = 32;

pub(super) struct Launch {
    pub volume: String,
    pub stream: Stream,
    pub page: Page,
    pub table_rows: u64,
    /// How many parts each extent has, if their sums are wanted.
    pub counts: Vec<u32>,
    /// CPU lanes need none.
    pub mark: Option<Box<dyn Mark>>,
    /// Whether a [`Job`] will report the failure.
    pub watched: AtomicBool,
    pub _keep: Box<dyn Send + Sync>,
    pub shared: Arc<Shared>,
}

impl Launch {
    pub fn is_graph(&self) -> bool {
        self.mark.as_ref().is_some_and(|mark| mark.is_graph())
    }

    /// After a fault of the GPU, nothing runs any more.
    pub fn is_past(&self) -> bool {
        self.mark.as_ref().is_none_or(|mark| mark.is_past().unwrap_or(true))
    }

    fn failure(&self) -> &AtomicU64 {
        // SAFETY: the page is aligned and ours, and kernels only load and store the whole word.
        unsafe { AtomicU64::from_ptr(self.page.at(0)) }
    }

    pub fn has_failed(&self) -> bool {
        self.failure().load(Ordering::Relaxed) != 0
    }

    /// Reports a kernel's failure once.
    pub fn take_failure(&self) -> Result<(), Error> {
        let volume = || self.volume.clone();
        let unfinished = |cause| Error::Unfinished { volume: volume(), cause: Box::new(cause) };
        match self.failure().swap(0, Ordering::Relaxed) {
            0 => self.mark.as_ref().map_or(Ok(()), |mark| mark.is_past().map(drop).map_err(unfinished)),
            word if word as u16 == BAD_INDEX => {
                Err(Error::BadIndex { volume: volume(), position: word >> 16, rows: self.table_rows })
            }
            word => {
                self.shared.client.check().map_err(unfinished)?;
                Err(Error::Io { volume: volume(), status: Status(word as u16) })
            }
        }
    }
}

/// Polls until `done`, unless `keep_waiting`, which is asked every 50 ms, says no first.
pub(super) fn wait_until(mut done: impl FnMut() -> bool, mut keep_waiting: impl FnMut() -> bool) -> bool {
    let (began, mut asked) = (Instant::now(), Instant::now());
    while !done() {
        match began.elapsed() {
            waited if waited < Duration::from_millis(5) => std::thread::yield_now(),
            waited => std::thread::sleep((waited / 100).min(Duration::from_millis(1))),
        }
        if asked.elapsed() > Duration::from_millis(50) {
            if !keep_waiting() {
                return false;
            }
            asked = Instant::now();
        }
    }
    true
}

/// A launch to ask about. Once it is dropped, [`super::Launcher::check`] reports a failure that it has not.
pub struct Job(pub(super) Arc<Launch>);

impl Job {
    /// A job that was captured in a graph is never done.
    pub fn is_done(&self) -> bool {
        !self.0.is_graph() && self.0.is_past()
    }

    /// Waits until it is done, and says so, unless `keep_waiting` says no first.
    pub fn wait(&self, keep_waiting: impl FnMut() -> bool) -> bool {
        !self.0.is_graph() && wait_until(|| self.is_done(), keep_waiting)
    }

    /// Waits, reports a failure once, and gives the checksums if they were asked for.
    pub fn result(&self) -> Result<Vec<u64>, Error> {
        if !self.wait(|| true) {
            return Err(Error::InvalidArgument(
                "a job that was captured in a graph cannot be waited for".into(),
            ));
        }
        self.0.take_failure()?;
        let count = self.0.counts.iter().map(|count| *count as usize).sum();
        // SAFETY: the page holds these parts, and the kernel has finished with them.
        let mut parts = unsafe { std::slice::from_raw_parts(self.0.page.at::<Part>(PARTS), count) }.iter();
        let sum = |count: &u32| {
            parts.by_ref().take(*count as usize).fold(0u64, |sum, part| sum.wrapping_add(part.sum))
        };
        Ok(self.0.counts.iter().map(sum).collect())
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.0.watched.store(false, Ordering::Relaxed);
    }
}
