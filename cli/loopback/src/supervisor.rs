//! The child processes and their folder. Both go when the supervisor is dropped or, from a thread of its own,
//! when a signal ends this process.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use forebay_admin::Control;
use forebay_control::Address;
use parking_lot::Mutex;
use rustix::process::{Signal, set_parent_process_death_signal};
use signal_hook::iterator::Signals;
use tempfile::TempDir;

use crate::error::{Error, Result};

const START_TIME: Duration = Duration::from_secs(30);
/// The key that a document may name.
pub const KEY_FILE: &str = "volume.key";

/// What a socket's path has left for the temporary folder.
const MAX_TEMP_DIR_BYTES: usize = 64;

/// Batch schedulers set a `TMPDIR` that is too long to hold a socket.
fn short_temp_dir() -> PathBuf {
    let usual = std::env::temp_dir();
    if usual.as_os_str().len() <= MAX_TEMP_DIR_BYTES { usual } else { "/tmp".into() }
}

/// A private service that is running.
pub struct Service {
    pub control: Control,
    pub pid: u32,
    pub core_count: usize,
}

/// What must not be left behind. Whoever adds to the folder or starts a child holds its lock.
#[derive(Default)]
struct Resources {
    children: Vec<Child>,
    folder: Option<TempDir>,
}

impl Resources {
    fn release(&mut self) {
        // Their volumes are in RAM, so there is nothing to drain.
        for mut child in self.children.drain(..).rev() {
            let _ = child.kill();
            let _ = child.wait();
        }
        self.folder = None;
    }
}

pub struct Supervisor {
    resources: Arc<Mutex<Resources>>,
    folder: PathBuf,
    relaunch: Vec<OsString>,
}

impl Supervisor {
    /// `relaunch` holds the words that start `forebay`, and is empty if that is this executable.
    pub fn new(relaunch: &[OsString]) -> Result<Self> {
        let relaunch =
            if relaunch.is_empty() { vec![std::env::current_exe()?.into()] } else { relaunch.into() };
        let resources = Arc::<Mutex<Resources>>::default();
        release_on_signal(resources.clone())?;
        let mut locked = resources.lock();
        let folder = TempDir::with_prefix_in("forebay-", short_temp_dir()).map_err(Error::Folder)?;
        forebay_cipher::Key::generate().write_new_file(&folder.path().join(KEY_FILE))?;
        let folder = locked.folder.insert(folder).path().into();
        Ok(Self { resources: resources.clone(), folder, relaunch })
    }

    /// Runs `forebay serve` with `document`, and waits until it takes calls.
    pub fn start(
        &self,
        name: &'static str,
        document: &str,
        cores: &[usize],
        flags: &[String],
    ) -> Result<Service> {
        let file = format!("{name}.toml");
        let log = self.folder.join(format!("{name}.log"));
        let socket = self.folder.join(name).join("control.sock");
        let address = Address::unix(&socket).map_err(Error::SocketPath)?;
        let core_list = cores.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        let mut command = Command::new(&self.relaunch[0]);
        command.args(&self.relaunch[1..]);
        command.args(["serve", "--state-dir", name, "--apply", &file, "--cores", &core_list]).args(flags);
        // Its own process group, so that Ctrl-C reaches only us and nothing fails half-way.
        command.current_dir(&self.folder).process_group(0).stdin(Stdio::null()).stdout(Stdio::null());
        // SAFETY: one system call, which is safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };

        let mut resources = self.resources.lock();
        fs::write(self.folder.join(&file), document)?;
        let child = command.stderr(File::create(&log)?).spawn()?;
        let pid = child.id();
        resources.children.push(child);
        drop(resources);

        let started = Instant::now();
        while UnixStream::connect(&socket).is_err() {
            let exit = self.resources.lock().children.last_mut().expect("just pushed").try_wait()?;
            if exit.is_some() || started.elapsed() > START_TIME {
                return Err(Error::NotStarted { name, log: fs::read_to_string(&log)?.trim().into() });
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(Service { control: Control { address, tls: None }, pid, core_count: cores.len() })
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.resources.lock().release();
    }
}

fn release_on_signal(resources: Arc<Mutex<Resources>>) -> Result<()> {
    let mut signals = Signals::new([libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT])?;
    std::thread::spawn(move || {
        let signal = signals.forever().next().expect("nothing closes it");
        // The lock is never given back, so nothing new can be started or written.
        let mut resources = resources.lock();
        resources.release();
        // SAFETY: ends the process as the signal would have, without CUDA's exit handlers, which would
        // wait for a running kernel.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
            libc::_exit(128 + signal);
        }
    });
    Ok(())
}
