//! The audit log: a line of JSON for each change and each refusal, in the state folder.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use serde_json::{Value, json};

/// At this size the log becomes `audit.log.1`, in place of the one before.
const ROTATE_BYTES: u64 = 16 << 20;
/// Anybody can cause denials, and must not be able to flush changes out of the log with them.
const DENIAL_SPACING: Duration = Duration::from_secs(1);

/// Who made a call.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub(crate) struct Caller {
    pub uid: u32,
    pub pid: Option<i32>,
}

pub(crate) struct Audit {
    path: PathBuf,
    /// When the last denial was written, and how many have been left out since.
    denials: Mutex<(Option<Instant>, u64)>,
}

impl Audit {
    pub fn new(state_dir: &Path) -> Self {
        Self { path: state_dir.join("audit.log"), denials: Mutex::default() }
    }

    pub fn done(&self, caller: Caller, action: &str, details: Value) {
        self.record(caller, action, "done", details);
    }

    pub fn refused(&self, caller: Caller, action: &str, error: &crate::Error) {
        self.record(caller, action, "refused", json!({ "reason": error.to_string() }));
    }

    pub fn denied(&self, caller: Caller, action: &str, error: &crate::Error) {
        let mut denials = self.denials.lock().expect("nothing panics here");
        if denials.0.is_some_and(|last| last.elapsed() < DENIAL_SPACING) {
            denials.1 += 1;
            return;
        }
        let (_, left_out) = std::mem::replace(&mut *denials, (Some(Instant::now()), 0));
        self.record(caller, action, "denied", json!({ "reason": error.to_string(), "left_out": left_out }));
    }

    fn record(&self, caller: Caller, action: &str, outcome: &str, details: Value) {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let entry = json!({ "time": time, "caller": caller, "action": action, "outcome": outcome, "details": details });
        if let Err(error) = self.append(&format!("{entry}\n")) {
            tracing::error!("cannot write to {:?} ({error}): {entry}", self.path);
        }
    }

    fn append(&self, line: &str) -> io::Result<()> {
        if self.path.metadata().is_ok_and(|found| found.len() >= ROTATE_BYTES) {
            fs::rename(&self.path, self.path.with_extension("log.1"))?;
        }
        crate::state::private().append(true).open(&self.path)?.write_all(line.as_bytes())
    }
}
