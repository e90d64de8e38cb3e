//! `forebay`: one module for each command. It is a library so that the Python package can hold it too.

mod accept;
mod apply;
mod bench;
mod cert;
mod check;
mod client;
mod confirm;
mod copy;
mod demo;
mod erase;
mod export;
mod files;
mod format;
mod key;
mod lanes;
mod load;
mod loopback;
mod manuals;
mod output;
mod rotate;
mod scrub;
mod status;
mod takeover;
mod top;

use std::ffi::OsString;
use std::io;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

const FIRST_STEPS: &str = "Start with `forebay demo`. `forebay COMMAND --help` explains a command, and docs/quick-start.md \
                           sets up a service;\nthe package has the manual in /usr/share/doc/forebay.";

/// Storage for CUDA kernels: under quota, encrypted, over NVMe-oF
#[derive(Parser)]
#[command(name = "forebay", version, after_help = FIRST_STEPS)]
enum Command {
    /// Run the whole system on this machine, with nothing to set up
    Demo(demo::Args),
    /// Say which data path this machine can have, and what is missing for a better one
    Check(check::Args),
    /// Run the service, as forebayd does
    Serve(forebay_service::Options),
    /// Manage key files
    #[command(subcommand)]
    Key(key::Command),
    /// Make certificates for control over TCP
    #[command(subcommand)]
    Cert(cert::Command),
    /// Make the service match a document
    Apply(apply::Args),
    /// Print the service's current document
    Export(export::Args),
    /// Write a GCM header on a volume that is waiting for one
    Format(format::Args),
    /// Give a GCM volume a new key, while it serves
    Rotate(rotate::Args),
    /// Verify every stored block of a GCM volume, while it serves
    Scrub(scrub::Args),
    /// Destroy a GCM volume's data by destroying its volume key
    Erase(erase::Args),
    /// Apply the document of a dead service, and become the writer of its GCM volumes
    Takeover(takeover::Args),
    /// Show health, paths, attachments and counters
    Status(status::Args),
    /// Show each tenant's traffic and latency, live
    Top(top::Args),
    /// Copy a file into a volume, and flush it
    Put(copy::PutArgs),
    /// Copy bytes of a volume into a file
    Get(copy::GetArgs),
    /// Keep named files in a volume
    #[command(subcommand)]
    Files(files::Command),
    /// Measure random I/O from kernels, with the data verified
    #[command(
        override_usage = "forebay bench [OPTIONS] <VOLUME>\n       forebay bench [OPTIONS] --loopback <STORAGE>"
    )]
    Bench(bench::Args),
    /// Run the acceptance test on scratch volumes, and write its report
    #[command(
        override_usage = "forebay accept [OPTIONS] --dataset <VOLUME> --checkpoint <VOLUME> --kv <VOLUME>\n       \
                                forebay accept [OPTIONS] --loopback <STORAGE>"
    )]
    Accept(Box<accept::Args>),
    /// Write the man pages and the shell completions
    Manuals(manuals::Args),
}

/// The commands and flags of `forebay` and of `forebayd`.
pub fn programs() -> [clap::Command; 2] {
    [Command::command(), forebay_service::Options::command()]
}

/// Runs the command line `args`. Where this process is an interpreter, `relaunch` holds the words that start
/// the program again.
pub fn main(args: impl IntoIterator<Item = OsString>, relaunch: &[OsString]) -> ExitCode {
    loopback::RELAUNCH.get_or_init(|| relaunch.into());
    let result = match Command::parse_from(args) {
        Command::Serve(options) => forebay_service::run(options),
        Command::Key(command) => key::run(command),
        Command::Cert(command) => cert::run(command),
        Command::Apply(args) => apply::run(args),
        Command::Export(args) => export::run(args),
        Command::Format(args) => format::run(args),
        Command::Rotate(args) => rotate::run(args),
        Command::Scrub(args) => scrub::run(args),
        Command::Erase(args) => erase::run(args),
        Command::Takeover(args) => takeover::run(args),
        Command::Status(args) => status::run(args),
        Command::Top(args) => top::run(args),
        Command::Put(args) => copy::put(args),
        Command::Get(args) => copy::get(args),
        Command::Files(command) => files::run(command),
        Command::Bench(args) => bench::run(args),
        Command::Accept(args) => accept::run(&args),
        Command::Check(args) => check::run(args),
        Command::Manuals(args) => manuals::run(args),
        Command::Demo(args) => demo::run(args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever reads our output, such as `head`, has seen enough.
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::FAILURE
        }
        Err(error) => {
            eprintln!("forebay: {}", output::printable(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}
