//! How a failed launch stops the ones behind it, without the host. Any thread may use it.
//!
//! The launches of a stream share an error latch: a word that their kernels read before each round, and that the one
//! which fails trips. Once the failure has been reported, new launches get a new latch.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};

use forebay_kernels::moves::INTERRUPTED;
use parking_lot::Mutex;

use super::scratch::{Scratch, ScratchPool};
use crate::{Error, Stream};

thread_local! {
    static ALIVE: Arc<()> = Arc::new(());
}

/// Launches that run one after the other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Sequence {
    /// The legacy stream is none, whichever of its handles names it.
    stream: Option<usize>,
    thread: Option<ThreadId>,
}

impl Sequence {
    /// CPU lanes run each thread's launches apart, as CUDA does for `CU_STREAM_PER_THREAD`.
    pub fn of(stream: Stream, is_gpu: bool) -> Self {
        const PER_THREAD: usize = 2;
        let is_private = !is_gpu || stream.0 == PER_THREAD;
        Self {
            stream: (!stream.is_legacy()).then_some(stream.0),
            thread: is_private.then(|| thread::current().id()),
        }
    }
}

pub(super) struct Latch {
    pub sequence: Sequence,
    /// Zero until it trips, and in the pool.
    pub word: Scratch,
    is_reported: AtomicBool,
    is_interrupted: AtomicBool,
    /// The threads that know that their launches behind the failure have not run.
    told: Mutex<Vec<ThreadId>>,
}

impl Latch {
    pub fn interrupt(&self) {
        self.is_interrupted.store(true, Ordering::Relaxed);
        self.word.store(0, INTERRUPTED);
    }

    pub fn is_interrupted(&self) -> bool {
        self.is_interrupted.load(Ordering::Relaxed)
    }

    pub fn tell(&self, thread: ThreadId) {
        self.is_reported.store(true, Ordering::Relaxed);
        self.told.lock().push(thread);
    }

    pub fn has_told(&self, thread: ThreadId) -> bool {
        self.told.lock().contains(&thread)
    }

    pub fn has_told_any(&self) -> bool {
        !self.told.lock().is_empty()
    }
}

impl Drop for Latch {
    fn drop(&mut self) {
        // No launch that found it tripped goes unreported.
        if *self.is_reported.get_mut() || *self.is_interrupted.get_mut() {
            self.word.store(0, 0);
        }
    }
}

/// One thread's use of a latch. The thread keeps to that latch until it has learned of the failure itself.
pub(super) struct Caller {
    pub latch: Arc<Latch>,
    pub thread: ThreadId,
    alive: Weak<()>,
    has_result: AtomicBool,
    /// Its launches never overlap, so one table serves all its scatters.
    table: Mutex<Option<Arc<Scratch>>>,
}

impl Caller {
    pub fn has_ended(&self) -> bool {
        self.alive.strong_count() == 0
    }

    /// One of its launches has reported a failure.
    pub fn note_result(&self) {
        self.has_result.store(true, Ordering::Relaxed);
        self.latch.is_reported.store(true, Ordering::Relaxed);
    }

    pub fn table(&self, pool: &Arc<ScratchPool>, len_bytes: usize) -> Result<Arc<Scratch>, Error> {
        let mut table = self.table.lock();
        match &*table {
            Some(scratch) if scratch.len_bytes() >= len_bytes => Ok(scratch.clone()),
            _ => Ok(table.insert(Arc::new(pool.take(len_bytes)?)).clone()),
        }
    }
}

/// The latches that launches hold.
pub(super) struct Latches {
    words: Arc<ScratchPool>,
    callers: Mutex<Vec<Weak<Caller>>>,
}

impl Latches {
    pub fn new(words: Arc<ScratchPool>) -> Self {
        Self { words, callers: Mutex::default() }
    }

    /// This thread's place for its next launch.
    pub fn enter(&self, sequence: Sequence) -> Result<Arc<Caller>, Error> {
        let thread = thread::current().id();
        let mut callers = self.callers.lock();
        callers.retain(|caller| caller.strong_count() > 0);
        let mut unreported = None;
        for caller in callers.iter().filter_map(Weak::upgrade).filter(|it| it.latch.sequence == sequence) {
            let knows = caller.has_result.load(Ordering::Relaxed) || caller.latch.has_told(thread);
            if caller.thread == thread && !knows {
                return Ok(caller);
            }
            if !caller.latch.is_reported.load(Ordering::Relaxed) {
                unreported = Some(caller.latch.clone());
            }
        }
        let latch = match unreported {
            Some(latch) => latch,
            None => Arc::new(Latch {
                sequence,
                word: self.words.take(8)?,
                is_reported: false.into(),
                is_interrupted: false.into(),
                told: Mutex::default(),
            }),
        };
        let alive = ALIVE.try_with(Arc::downgrade).unwrap_or_default();
        let caller =
            Arc::new(Caller { latch, thread, alive, has_result: false.into(), table: Mutex::default() });
        callers.push(Arc::downgrade(&caller));
        Ok(caller)
    }

    pub fn callers(&self) -> Vec<Arc<Caller>> {
        self.callers.lock().iter().filter_map(Weak::upgrade).collect()
    }
}
