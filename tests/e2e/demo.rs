//! `forebay demo`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;

use crate::harness::{Outcome, binary};

/// The demo of a file with `contents`, and the folder that it is given for its temporary files.
fn demo(folder: &TempDir, contents: &[u8]) -> Command {
    fs::write(folder.path().join("my file"), contents).unwrap();
    fs::create_dir_all(folder.path().join("tmp")).unwrap();
    let mut command = Command::new(binary());
    command.args(["demo", "my file"]).current_dir(folder.path()).env("TMPDIR", folder.path().join("tmp"));
    command
}

#[track_caller]
fn assert_nothing_is_left(folder: &TempDir, output: &str) {
    let pids: Vec<_> = output.split("process ").skip(1).map(|rest| rest.split(',').next().unwrap()).collect();
    assert_eq!(pids.len(), 2, "{output}");
    assert!(pids.iter().all(|pid| !Path::new("/proc").join(pid).exists()));
    assert_eq!(fs::read_dir(folder.path().join("tmp")).unwrap().count(), 0);
}

#[test]
fn the_demo_reads_its_file_back_and_leaves_nothing() {
    let folder = TempDir::new().unwrap();
    let output = Outcome::of(&mut demo(&folder, b"abc")).ok();
    // The SHA-256 of "abc", from FIPS 180-2.
    assert!(output.contains("ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"), "{output}");
    assert!(["at rest", "quota", "staged", "p99"].iter().all(|word| output.contains(word)), "{output}");
    assert_nothing_is_left(&folder, &output);
}

#[test]
fn ctrl_c_leaves_nothing_either() {
    let folder = TempDir::new().unwrap();
    let mut child = demo(&folder, &[7; 100_000]).process_group(0).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    let output: String = lines.by_ref().take_while(|line| !line.starts_with("checksum")).collect();
    kill_process_group(Pid::from_child(&child), Signal::INT).unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(Signal::INT.as_raw()));
    assert_nothing_is_left(&folder, &output);
}

#[test]
fn a_file_that_cannot_be_used_is_refused_with_the_cause() {
    let folder = TempDir::new().unwrap();
    let mut command = demo(&folder, b"");
    Outcome::of(&mut command).refused(&["\"my file\"", "empty"]);
    fs::File::create(folder.path().join("my file")).unwrap().set_len(3 << 30).unwrap();
    Outcome::of(&mut command).refused(&["at most 2.00 GiB"]);
}
