//! What happened in one history: a log for a failure's report, and the effects that show which faults struck.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use forebay_reactor::Reactor;

/// How many of the last lines a failure prints.
const SHOWN: usize = 2000;

pub struct Summary {
    pub effects: BTreeSet<String>,
    /// Of the whole log, with its times.
    pub digest: u64,
}

pub struct Trace {
    clock: Reactor,
    lines: RefCell<Vec<(u64, String)>>,
    effects: RefCell<BTreeSet<String>>,
}

impl Trace {
    pub fn new(clock: &Reactor) -> Self {
        Self { clock: clock.clone(), lines: RefCell::default(), effects: RefCell::default() }
    }

    pub fn log(&self, line: String) {
        self.lines.borrow_mut().push((self.clock.now().as_nanos(), line));
    }

    pub fn saw(&self, effect: &str) {
        self.saw_if(true, effect);
    }

    pub fn saw_if(&self, happened: bool, effect: &str) {
        if happened {
            self.effects.borrow_mut().insert(effect.into());
        }
    }

    pub fn summary(&self) -> Summary {
        let mut hasher = DefaultHasher::new();
        self.lines.borrow().hash(&mut hasher);
        Summary { effects: self.effects.take(), digest: hasher.finish() }
    }

    pub fn print(&self) {
        let lines = self.lines.borrow();
        for (nanos, line) in &lines[lines.len().saturating_sub(SHOWN)..] {
            println!("{:>10.6} {line}", Duration::from_nanos(*nanos).as_secs_f64());
        }
    }
}
