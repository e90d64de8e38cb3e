//! Running programs, and waiting for what they do.

use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

/// Only a test that fails waits this long.
const PATIENCE: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(20);

/// `FOREBAY_BIN` names a `forebay` program to test in place of the one that Cargo built beside the test's own.
pub fn binary() -> PathBuf {
    match std::env::var_os("FOREBAY_BIN") {
        Some(path) => std::path::absolute(path).unwrap(),
        None => std::env::current_exe().unwrap().parent().unwrap().with_file_name("forebay"),
    }
}

/// Polls until `probe` gives something.
#[track_caller]
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let mut waited = Duration::ZERO;
    loop {
        let started = Instant::now();
        if let Some(found) = probe() {
            return found;
        }
        assert!(waited < PATIENCE, "gave up waiting until {what}");
        // Time in which the machine stands still, as in a pause that overruns, gives nobody a chance.
        waited += started.elapsed().min(PATIENCE / 12) + PAUSE;
        std::thread::sleep(PAUSE);
    }
}

/// What a command did.
#[derive(Debug)]
pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self { status: output.status, stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }

    /// Asserts success, and gives the standard output.
    #[track_caller]
    pub fn ok(self) -> String {
        assert!(self.status.success(), "{self:?}");
        self.stdout
    }

    /// Asserts an orderly failure whose message holds all of `words`.
    #[track_caller]
    pub fn refused(self, words: &[&str]) {
        assert!(matches!(self.status.code(), Some(1 | 2)), "{self:?}");
        assert!(words.iter().all(|word| self.stderr.contains(word)), "{words:?} are not all in {self:?}");
    }
}
