//! The end of an attachment: the flush of what it has written, on the thread that closes or drops it.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use forebay_queue::Mark;

use crate::client::Inner;
use crate::engine::Schedule;
use crate::{Client, Error};

/// The service clears a volume's marks shortly after it has completed the flush.
const MARK_DELAY: Duration = Duration::from_secs(1);

impl Client {
    /// Waits for the GPU's kernels, makes everything durable that any kernel has written through the attachment,
    /// and ends it for all clones. A second call does nothing.
    pub fn close(&self) -> Result<(), Error> {
        self.engine().quiesce();
        self.0.close()
    }

    /// [`Self::close`] without its wait: the calls of kernels that still run fail with `ABORTED`. Dropping the last
    /// clone does this, and prints a failure on standard error.
    pub fn close_now(&self) -> Result<(), Error> {
        self.0.close_now()
    }

    /// [`Self::close`] for the project's own code, which knows that the kernels that matter have finished. It is
    /// not a stable interface.
    #[doc(hidden)]
    pub fn close_idle(&self) -> Result<(), Error> {
        self.0.close()
    }
}

impl Inner {
    fn close(&self) -> Result<(), Error> {
        if self.is_closed.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        let flushed = self.flush_written();
        self.abort();
        flushed
    }

    fn close_now(&self) -> Result<(), Error> {
        if self.rings.engine.gpu().is_none() {
            return self.close();
        }
        if self.is_closed.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        let flushed = self.within_deadline(|| self.flush_written());
        self.poison.set();
        self.rings.engine.quiesce();
        let result = flushed.and_then(|()| self.confirm_flushed());
        self.abort();
        result
    }

    /// The service notes these in the rings, so a client that has nothing to flush needs no service to close.
    fn written(&self) -> Result<BTreeSet<u32>, Error> {
        let marks = self.rings.download(self.rings.attachment.layout.marks())?;
        Ok(Mark::places(&marks).flatten().map(|mark| mark.nsid.into()).collect())
    }

    /// Tries every volume, and gives the first failure.
    fn flush_written(&self) -> Result<(), Error> {
        let mut result = Ok(());
        for nsid in self.written()? {
            let flushed = self.flush(nsid, &self.volume_name(nsid), Schedule::Immediately);
            result = result.and(flushed.map_err(|cause| self.unflushed(nsid, cause)));
        }
        result
    }

    /// A kernel that was still running may have written after the flush.
    fn confirm_flushed(&self) -> Result<(), Error> {
        let began = Instant::now();
        while let Some(nsid) = self.written()?.first() {
            if began.elapsed() > MARK_DELAY {
                return Err(self.unflushed(*nsid, Error::Aborted));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    /// Kernels that fill the GPU and run until they fail would keep the flush's own from ever starting.
    fn within_deadline<T>(&self, call: impl FnOnce() -> T) -> T {
        let (running, finished) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            let watch = move || {
                if finished.recv_timeout(self.deadline) == Err(RecvTimeoutError::Timeout) {
                    self.poison.set();
                }
            };
            // Without the thread, the call is still worth making.
            let _ = std::thread::Builder::new().name("forebay-close".into()).spawn_scoped(scope, watch);
            let result = call();
            drop(running);
            result
        })
    }

    fn unflushed(&self, nsid: u32, cause: Error) -> Error {
        Error::Unflushed { volume: self.volume_name(nsid), cause: Box::new(cause) }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // A forked child shares the rings, but not the state of their slots.
        if self.process == std::process::id()
            && let Err(error) = self.close_now()
        {
            error.print();
        }
        // Kernels that the application launched itself must have stopped before their memory goes.
        self.poison.set();
        self.rings.engine.quiesce();
    }
}
