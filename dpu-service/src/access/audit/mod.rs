//! The audit log: a line of JSON for each change and each refusal, in the state folder.

mod budget;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde_json::{Value, json};

use self::budget::Budgets;
use super::Caller;
use crate::error::Error;
use crate::live::CommitGuard;
use crate::state::{State, private};

const LOG: &str = "audit.log";
/// Takes what anybody can cause once the log is half full, so that no flood pushes changes out.
const OVERFLOW: &str = "audit.overflow.log";
/// The entry of a change that is being saved.
const PENDING: &str = "audit.pending";
/// At this size a log gets `.1` added to its name, in place of the one before.
// limit: audit.rotate-bytes
const ROTATE_BYTES: u64 = 16 << 20;

pub(crate) struct Audit {
    folder: PathBuf,
    counts: Mutex<Counts>,
    budgets: Mutex<Budgets>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub refused: u64,
    pub denied: u64,
    pub unwritten: u64,
    left_out: u64,
}

fn entry(caller: &Caller, action: &str, outcome: &str, details: Value) -> String {
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let caller = caller.to_json();
    json!({ "time": time, "caller": caller, "action": action, "outcome": outcome, "details": details })
        .to_string()
        + "\n"
}

fn reason(error: &Error) -> Value {
    json!({ "reason": error.message() })
}

/// A kill may have cut an entry short.
fn end_last_line(log: &Path) -> io::Result<()> {
    let mut file = File::options().read(true).append(true).open(log)?;
    let mut last = [b'\n'];
    file.read_at(&mut last, file.metadata()?.len().saturating_sub(1))?;
    if last == *b"\n" { Ok(()) } else { file.write_all(b"\n") }
}

impl Audit {
    /// `generation` is that of the saved state.
    pub fn open(state_dir: &Path, generation: u64) -> Self {
        let audit = Self { folder: state_dir.into(), counts: Mutex::default(), budgets: Mutex::default() };
        for name in [LOG, OVERFLOW] {
            // Any fault but a missing log shows again with the next entry.
            let _ = end_last_line(&state_dir.join(name));
        }
        if let Ok(line) = fs::read_to_string(state_dir.join(PENDING)) {
            let saved =
                serde_json::from_str(&line).is_ok_and(|it: Value| it["details"]["generation"] == generation);
            if saved && !fs::read(state_dir.join(LOG)).is_ok_and(|log| log.ends_with(line.as_bytes())) {
                audit.write(LOG, &line);
            }
            let _ = fs::remove_file(state_dir.join(PENDING));
        }
        audit
    }

    pub fn counts(&self) -> Counts {
        *self.counts.lock()
    }

    /// Saves a state of a new generation together with its entry, so that a crash leaves both or neither.
    pub async fn save_change(
        &self,
        commit: &CommitGuard<'_>,
        state: &State,
        caller: &Caller,
        action: &str,
        details: Value,
    ) -> Result<(), Error> {
        let line = self.write_pending(caller, action, state.generation, details);
        let saved = commit.save(state).await.inspect(|()| self.write_durably(&line));
        let _ = fs::remove_file(self.folder.join(PENDING));
        saved
    }

    /// Gives the entry of a change. A start after a crash adds it to the log if the change was saved.
    fn write_pending(&self, caller: &Caller, action: &str, generation: u64, mut details: Value) -> String {
        details["generation"] = generation.into();
        let line = entry(caller, action, "done", details);
        // If this fails, so will the saving.
        let draft = private().truncate(true).open(self.folder.join(PENDING));
        let _ = draft.and_then(|mut file| file.write_all(line.as_bytes()));
        line
    }

    /// Logs what an admin did, if that raises no generation.
    pub fn done(&self, caller: &Caller, action: &str, details: Value) {
        self.write_durably(&entry(caller, action, "done", details));
    }

    /// It is never left out, since a dry run runs commands.
    pub fn dry_run(&self, caller: &Caller, details: Value) {
        self.write(LOG, &entry(caller, "dry run", "noted", details));
    }

    /// Logs a failed call of an admin.
    pub fn refused(&self, caller: &Caller, action: &str, error: &Error) {
        if error.is_denial() {
            return self.rejected(caller, action, error);
        }
        self.counts.lock().refused += 1;
        self.write(LOG, &entry(caller, action, "refused", reason(error)));
    }

    /// Logs what anybody may have done, within that caller's rate limit.
    pub fn noted(&self, caller: &Caller, action: &str, details: Value) {
        self.write_rate_limited(caller, || entry(caller, action, "noted", details));
    }

    /// Logs a failed call that anybody may have made, within that caller's rate limit.
    pub fn rejected(&self, caller: &Caller, action: &str, error: &Error) {
        let is_denial = error.is_denial();
        match is_denial {
            true => self.counts.lock().denied += 1,
            false => self.counts.lock().refused += 1,
        }
        let outcome = if is_denial { "denied" } else { "refused" };
        self.write_rate_limited(caller, || entry(caller, action, outcome, reason(error)));
    }

    /// Passes on the result of a call that is not only for admins, and logs it if it is an error.
    pub fn log_failure<T>(
        &self,
        caller: &Caller,
        action: &str,
        result: Result<T, Error>,
    ) -> Result<T, Error> {
        result.inspect_err(|error| self.rejected(caller, action, error))
    }

    /// Refills the rate limit each second, and logs how many entries it has left out.
    pub async fn run(self: Arc<Self>) {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            self.tick();
        }
    }

    fn tick(&self) {
        self.budgets.lock().refill();
        let left_out = std::mem::take(&mut self.counts.lock().left_out);
        if left_out > 0 {
            let details = json!({ "entries": left_out });
            self.write_low_priority(&entry(&Caller::own(), "leave out", "noted", details));
        }
    }

    fn write_rate_limited(&self, caller: &Caller, line: impl FnOnce() -> String) {
        let is_allowed = self.budgets.lock().spend(caller);
        match is_allowed {
            true => self.write_low_priority(&line()),
            false => self.counts.lock().left_out += 1,
        }
    }

    fn write_low_priority(&self, line: &str) {
        self.write(if self.len_bytes(LOG) < ROTATE_BYTES / 2 { LOG } else { OVERFLOW }, line);
    }

    fn write_durably(&self, line: &str) {
        if let Some(file) = self.write(LOG, line) {
            tokio::task::spawn_blocking(move || file.sync_data());
        }
    }

    fn len_bytes(&self, name: &str) -> u64 {
        self.folder.join(name).metadata().map_or(0, |found| found.len())
    }

    fn write(&self, name: &str, line: &str) -> Option<File> {
        let path = self.folder.join(name);
        let append = || {
            if self.len_bytes(name) >= ROTATE_BYTES {
                fs::rename(&path, path.with_added_extension("1"))?;
            }
            let mut file = private().append(true).open(&path)?;
            let before = file.metadata()?.len();
            // Half a line would spoil the next one too.
            file.write_all(line.as_bytes()).inspect_err(|_| drop(file.set_len(before)))?;
            io::Result::Ok(file)
        };
        let appended = append().inspect_err(|error| {
            self.counts.lock().unwritten += 1;
            tracing::error!("cannot write to {path:?} ({error}): {}", line.trim_end());
        });
        appended.ok()
    }
}

#[cfg(test)]
mod tests {
    use super::budget::BURST;
    use super::*;

    fn lines(folder: &Path, name: &str) -> Vec<Value> {
        let text = fs::read_to_string(folder.join(name)).unwrap_or_default();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[test]
    fn after_a_crash_a_change_is_logged_once_if_it_was_saved() {
        for (saved, logged, expected) in [(false, false, 0), (true, false, 1), (true, true, 1)] {
            let folder = tempfile::tempdir().unwrap();
            let audit = Audit::open(folder.path(), 6);
            let pending = audit.write_pending(&Caller::own(), "apply", 7, json!({}));
            if logged {
                audit.write(LOG, &pending);
            }
            Audit::open(folder.path(), 6 + u64::from(saved));
            Audit::open(folder.path(), 7);
            assert_eq!(lines(folder.path(), LOG).len(), expected);
        }
    }

    #[test]
    fn a_flood_of_denials_is_counted_and_cannot_rotate_the_log() {
        let folder = tempfile::tempdir().unwrap();
        let audit = Audit::open(folder.path(), 0);
        let caller = Caller::own();
        File::create(folder.path().join(LOG)).unwrap().set_len(ROTATE_BYTES / 2).unwrap();
        (0..BURST + 5).for_each(|_| audit.rejected(&caller, "call", &caller.denied("may not")));
        audit.tick();
        let overflow = lines(folder.path(), OVERFLOW);
        assert_eq!((overflow.len(), audit.len_bytes(LOG)), (BURST as usize + 1, ROTATE_BYTES / 2));
        assert_eq!(
            (&overflow[BURST as usize]["details"]["entries"], audit.counts().denied),
            (&5.into(), 1005)
        );
    }

    #[test]
    fn a_flood_pushes_out_neither_another_callers_entries_nor_dry_runs() {
        let folder = tempfile::tempdir().unwrap();
        let audit = Audit::open(folder.path(), 0);
        let stranger = Caller::Unknown(([127, 0, 0, 1], 1).into());
        while audit.budgets.lock().spend(&stranger) {}
        audit.noted(&stranger, "connect", json!({}));
        audit.noted(&Caller::own(), "attach", json!({}));
        while audit.budgets.lock().spend(&Caller::own()) {}
        audit.dry_run(&Caller::own(), json!({}));
        let actions: Vec<_> = lines(folder.path(), LOG).iter().map(|it| it["action"].clone()).collect();
        assert_eq!(actions, ["attach", "dry run"]);
    }

    #[test]
    fn an_entry_that_a_kill_cut_short_spoils_no_other() {
        for (before, expected) in [("", 1), ("{}\n", 2), ("{}\n{\"ti", 3)] {
            let folder = tempfile::tempdir().unwrap();
            fs::write(folder.path().join(LOG), before).unwrap();
            Audit::open(folder.path(), 0).dry_run(&Caller::own(), json!({}));
            assert_eq!(fs::read_to_string(folder.path().join(LOG)).unwrap().lines().count(), expected);
        }
    }

    #[test]
    fn a_full_log_takes_the_place_of_the_older_one() {
        let folder = tempfile::tempdir().unwrap();
        let audit = Audit::open(folder.path(), 0);
        let older = format!("{LOG}.1");
        fs::write(folder.path().join(&older), "old").unwrap();
        File::create(folder.path().join(LOG)).unwrap().set_len(ROTATE_BYTES - 1).unwrap();
        for lens in [[ROTATE_BYTES, 3], [1, ROTATE_BYTES]] {
            audit.write(LOG, "\n");
            assert_eq!([audit.len_bytes(LOG), audit.len_bytes(&older)], lens);
        }
    }
}
