//! Fetching keys from files and commands. Runs on Tokio, and holds up no other volume.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::Path;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use forebay_cipher::{Key, KeyError};
use forebay_document::Secret;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncReadExt;
use tokio::process::Command;
use tokio::sync::{OnceCell, Semaphore};
use zeroize::Zeroizing;

use crate::service::blocking;
use crate::volumes::Problem;

const TIME_OUT: Duration = Duration::from_secs(10);
/// How many fetches run at once.
static TURNS: Semaphore = Semaphore::const_new(32);

type Fetched = Result<Arc<Key>, Problem>;

/// The keys of one round of opening volumes. Each is fetched once, and wiped when the round is over.
#[derive(Default)]
pub(crate) struct Keys(Mutex<HashMap<String, Arc<OnceCell<Fetched>>>>);

impl Keys {
    pub async fn get(&self, secret: &Secret) -> Fetched {
        let cell = self.0.lock().expect("nothing panics here").entry(secret.to_string()).or_default().clone();
        cell.get_or_init(|| fetch(secret, TIME_OUT)).await.clone()
    }
}

async fn fetch(secret: &Secret, time_out: Duration) -> Fetched {
    let _turn = TURNS.acquire().await;
    let fetching = async {
        match secret {
            Secret::File(path) => read(path).await,
            Secret::Exec { words, folder } => run(words, folder).await,
        }
    };
    let late = |_| Problem::key_unavailable(format!("the key did not arrive within {time_out:?}"));
    tokio::time::timeout(time_out, fetching).await.map_err(late)?.map(Arc::new)
}

async fn read(path: &Path) -> Result<Key, Problem> {
    let path = path.to_owned();
    let read = move || {
        // Opening a pipe could block this thread for good.
        if path.metadata().is_ok_and(|found| !found.is_file()) {
            return Err(Problem::bad_key(format!("{path:?} is not a regular file")));
        }
        Key::read_file(&path).map_err(|error| match error {
            KeyError::Read { .. } => Problem::key_unavailable(error),
            _ => Problem::bad_key(format!("{path:?}: {error}")),
        })
    };
    blocking(read).await
}

/// Ends what a command started, too, if the command is given up on.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(leader) = self.0 {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

/// Errors name the program but not its arguments. Its standard error is discarded: a script that traces
/// itself would put the key into our log.
async fn run(words: &[String], folder: &Path) -> Result<Key, Problem> {
    let (program, arguments) = words.split_first().expect("a document has no empty command");
    let failed = |what: String| Problem::key_unavailable(format!("the key command {program:?} {what}"));
    let mut command = Command::new(if program.contains('/') { folder.join(program) } else { program.into() });
    // A document is often applied from a folder that is gone by the next start.
    command.current_dir(if folder.is_dir() { folder } else { Path::new("/") }).args(arguments);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).process_group(0);
    let mut child = command.spawn().map_err(|error| match error.kind() {
        ErrorKind::NotFound => failed("was not found".into()),
        _ => failed(format!("cannot be started: {error}")),
    })?;
    // Declared after `child`, so that it is dropped while the process ID is still ours.
    let mut group = Group(child.id().and_then(|id| Pid::from_raw(id as i32)));

    // With room to spare, so that no reallocation leaves a copy behind.
    let mut output = Zeroizing::new(Vec::with_capacity(2 * Key::MAX_ENCODED_BYTES));
    let mut stdout = child.stdout.take().expect("it is piped").take(Key::MAX_ENCODED_BYTES as u64 + 1);
    stdout.read_to_end(&mut output).await.map_err(|error| failed(format!("cannot be read: {error}")))?;
    if output.len() <= Key::MAX_ENCODED_BYTES {
        let status = child.wait().await;
        group.0 = None;
        let status = status.map_err(|error| failed(format!("was lost: {error}")))?;
        if !status.success() {
            return Err(failed(format!("failed ({status}); run it by hand to see why")));
        }
        if output.is_empty() {
            return Err(failed("printed nothing".into()));
        }
    }
    Key::parse(&output).map_err(|error| Problem::bad_key(format!("from {program:?}: {error}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn shell(script: &str, time_out: Duration) -> Fetched {
        let words = ["sh", "-c", script].map(String::from).into();
        fetch(&Secret::Exec { words, folder: "/".into() }, time_out).await
    }

    #[tokio::test]
    async fn a_command_that_hangs_is_given_up_on() {
        let problem = shell("sleep 600", Duration::from_millis(50)).await.unwrap_err();
        assert!(!problem.refuses && problem.reason.contains("did not arrive"), "{problem:?}");
    }

    #[tokio::test]
    async fn a_key_counts_only_if_its_command_succeeds() {
        let print = format!("echo {}", "5e".repeat(64));
        assert_eq!(
            *shell(&print, TIME_OUT).await.unwrap(),
            Key::parse(&[b"5e"; 64].map(|pair| *pair).concat()).unwrap()
        );
        let problem = shell(&format!("{print}; {print} >&2; exit 3"), TIME_OUT).await.unwrap_err();
        assert!(problem.reason.contains("exit status: 3") && !problem.reason.contains("5e5e"), "{problem:?}");
    }

    #[tokio::test]
    async fn endless_output_is_cut_off_and_refused() {
        assert!(shell("yes", TIME_OUT).await.unwrap_err().refuses);
    }
}
