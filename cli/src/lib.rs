//! The `forebay` command. A function in `commands` takes one command's flags, calls the crates beside this one,
//! and prints the result. It is a library so that the Python package, which ships the command, can hold it too.

#![forbid(unsafe_code)]

mod commands;
mod flags;
mod output;

use std::ffi::OsString;
use std::io;
use std::process::ExitCode;

use clap::Parser;
pub use commands::programs;

/// Runs the command line `args`. Where this process is an interpreter, `relaunch` holds the words that start
/// the program again.
pub fn main(args: impl IntoIterator<Item = OsString>, relaunch: &[OsString]) -> ExitCode {
    let Err(error) = commands::Command::parse_from(args).run(relaunch) else { return ExitCode::SUCCESS };
    let failed_write = match error.downcast_ref() {
        Some(forebay_transfer::Error::Write(_, cause)) => Some(cause),
        _ => error.downcast_ref::<io::Error>(),
    };
    // After a broken pipe, whoever reads our output, such as `head`, has seen enough.
    if failed_write.is_none_or(|cause| cause.kind() != io::ErrorKind::BrokenPipe) {
        output::warn("forebay", &format!("{error:#}"));
    }
    ExitCode::FAILURE
}
