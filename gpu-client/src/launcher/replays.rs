//! The latch of launches that graphs have captured. Any thread may use it.
//!
//! Nothing tells on which stream a graph is replayed, so a replay counts as being on all of them: any failed
//! launch stops it, and its failure stops every launch. Graphs hold the latch's address, so it is reset in place.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use forebay_kernels::moves::INTERRUPTED;

use super::scratch::Scratch;
use crate::engine::Engine;

/// The offsets of the words: a replay has failed; another launch has; nobody is left to report a failure.
const LATCH: usize = 0;
const ALARM: usize = 8;
const ORPHANED: usize = 16;

pub(super) struct Replays {
    words: Scratch,
    is_interrupted: AtomicBool,
    /// Each captured launch holds a clone.
    pub captures: Arc<()>,
}

impl Replays {
    pub fn new(words: Scratch) -> Self {
        Self { words, is_interrupted: false.into(), captures: Arc::default() }
    }

    pub fn latch(&self) -> u64 {
        self.words.address + LATCH as u64
    }

    pub fn alarm(&self) -> u64 {
        self.words.address + ALARM as u64
    }

    pub fn orphaned(&self) -> u64 {
        self.words.address + ORPHANED as u64
    }

    pub fn can_run(&self) -> bool {
        Arc::strong_count(&self.captures) > 1
    }

    pub fn interrupt(&self) {
        if self.can_run() {
            self.is_interrupted.store(true, Ordering::Relaxed);
            self.words.store(LATCH, INTERRUPTED);
        }
    }

    pub fn is_interrupted(&self) -> bool {
        self.is_interrupted.load(Ordering::Relaxed)
    }

    /// For when a failure is reported. The replays that were started before must first have found it tripped.
    pub fn reset(&self, engine: &dyn Engine) {
        if self.can_run() {
            engine.quiesce();
        }
        self.is_interrupted.store(false, Ordering::Relaxed);
        self.words.store(LATCH, 0);
        self.words.store(ALARM, 0);
    }

    /// From now on a replay that fails raises a device-side assertion.
    pub fn orphan(&self) {
        self.words.store(ORPHANED, 1);
    }
}
