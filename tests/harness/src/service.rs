//! A real service in a temporary folder, and the commands that talk to it.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::process::{Outcome, binary, eventually};

/// Dropping it kills the process and removes the folder. A failed test prints the service's log.
pub struct Service {
    folder: TempDir,
    process: Option<Child>,
}

impl Service {
    /// A folder, with a key in `k.key`, whose service has not been started.
    #[expect(clippy::new_without_default, reason = "it runs a program")]
    pub fn new() -> Self {
        let service = Self { folder: TempDir::with_prefix("forebay-").unwrap(), process: None };
        service.run(&["key", "new", "k.key"]).ok();
        service
    }

    /// A running service that has applied `document`.
    pub fn with(document: &str) -> Self {
        let mut service = Self::new();
        service.write("start.toml", document);
        service.start_with(&["--apply", "start.toml"]);
        service
    }

    /// A path in the folder, which is also where commands run and documents lie.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Copies the program into the folder, where other users can run it. Another process does the
    /// writing: a descriptor of ours could leak into a child, and keep the copy from being run.
    pub fn copy_binary(&self) -> PathBuf {
        Outcome::of(Command::new("cp").arg(binary()).arg(self.path("forebay"))).ok();
        self.path("forebay")
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn socket(&self) -> PathBuf {
        self.path("state/control.sock")
    }

    /// What every run of the service has logged.
    pub fn log(&self) -> String {
        fs::read_to_string(self.path("service.log")).unwrap_or_default()
    }

    /// `forebay ARGS`, aimed at this service.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(binary());
        command
            .args(args)
            .current_dir(self.folder.path())
            .env("FOREBAY_CONTROL", self.socket())
            .stdin(Stdio::null());
        command
    }

    pub fn run(&self, args: &[&str]) -> Outcome {
        Outcome::of(&mut self.command(args))
    }

    /// Starts, or restarts, from the saved state.
    pub fn start(&mut self) {
        self.start_with(&[]);
    }

    /// Starts with further flags, and waits until every volume has been tried.
    pub fn start_with(&mut self, flags: &[&str]) {
        self.launch(flags);
        eventually("every volume has been tried", || {
            let status = self.status();
            status["volumes"].as_array()?.iter().all(|volume| volume["state"] != "opening").then_some(())
        });
    }

    /// Waits only until the service answers.
    pub fn launch(&mut self, flags: &[&str]) {
        assert!(self.process.is_none(), "the service is running");
        let log = fs::File::options().create(true).append(true).open(self.path("service.log")).unwrap();
        let mut command = self.command(&["serve", "--state-dir", "state"]);
        let socket = self.socket();
        let process = self.process.insert(command.args(flags).stderr(log).spawn().unwrap());
        eventually("the service is ready", || {
            assert_eq!(process.try_wait().unwrap(), None, "the service did not start");
            UnixStream::connect(&socket).ok()
        });
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("the service is running").id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.pid() as i32).unwrap(), signal).unwrap();
    }

    pub fn end_by(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        let status = eventually("the service exits", || self.process.as_mut()?.try_wait().unwrap());
        self.process = None;
        status
    }

    /// SIGTERM, which must succeed.
    pub fn stop(&mut self) {
        assert!(self.end_by(Signal::TERM).success());
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.end_by(Signal::KILL);
    }

    pub fn apply(&self, document: &str) -> Outcome {
        self.write("doc.toml", document);
        self.run(&["apply", "doc.toml"])
    }

    /// Applies `document` with `--confirm volume`.
    pub fn confirm(&self, document: &str, volume: &str) -> Outcome {
        self.write("doc.toml", document);
        self.run(&["apply", "doc.toml", "--confirm", volume])
    }

    /// Writes `text` into a volume through the rings, and flushes.
    pub fn put_text(&self, volume: &str, offset: u64, text: &str) -> Outcome {
        self.write("text", text);
        self.run(&["put", volume, "text", "--offset", &offset.to_string()])
    }

    pub fn get_text(&self, volume: &str, offset: u64, len_bytes: usize) -> Outcome {
        self.run(&["get", volume, "-", "--offset", &offset.to_string(), "--length", &len_bytes.to_string()])
    }

    pub fn export(&self) -> String {
        self.run(&["export"]).ok()
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.run(&["status", "--json"]).ok()).unwrap()
    }

    /// A volume's part of the status.
    pub fn volume(&self, name: &str) -> Value {
        let status = self.status();
        let found = status["volumes"].as_array().unwrap().iter().find(|volume| volume["name"] == name);
        found.unwrap_or_else(|| panic!("no volume {name:?} in {status}")).clone()
    }

    pub fn wait_until_healthy(&self) {
        eventually("the service is healthy", || (self.status()["health"] == "healthy").then_some(()));
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            let _ = process.wait();
        }
        if std::thread::panicking() {
            eprintln!("log of the service in {:?}:\n{}", self.folder.path(), self.log());
        }
    }
}

/// The table of a volume that belongs to the tenant `t`. `fields` are separated by semicolons.
pub fn volume(name: &str, fields: &str) -> String {
    format!("[volumes.{name}]\ntenant = 't'\n{}\n", fields.replace("; ", "\n"))
}

/// A document with the tenant `t` on line 1, and then `volumes`.
pub fn document(volumes: &[(&str, &str)]) -> String {
    volumes.iter().fold("[tenants.t]\n".into(), |text, (name, fields)| text + &volume(name, fields))
}
