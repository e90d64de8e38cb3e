//! `forebay`: one module for each command. It is a library so that the Python package can hold it too.

mod accept;
mod apply;
mod bench;
mod cert;
mod check;
mod client;
mod confirm;
mod copy;
mod deliver;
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

/// The end of a command's help. The names in `command` are those of the quick start.
fn example(command: &str, page: &str) -> String {
    format!("Example: forebay {command}\n\nSee {page}.")
}

/// Storage for CUDA kernels: under quota, encrypted, over NVMe-oF
#[derive(Parser)]
#[command(name = "forebay", version, after_help = FIRST_STEPS)]
enum Command {
    /// Run the whole system on this machine, with nothing to set up
    #[command(after_help = example("demo hello.txt", "docs/quick-start.md"))]
    Demo(demo::Args),
    /// Say which data path this machine can have, and what is missing for a better one
    #[command(after_help = example("check --control state/control.sock", "docs/bluefield.md#qualifying-a-machine"))]
    Check(check::Args),
    /// Run the service, as forebayd does
    #[command(after_help = example("serve --state-dir state --apply forebay.toml", "docs/quick-start.md"))]
    Serve(forebay_service::Options),
    /// Manage key files
    #[command(subcommand)]
    Key(key::Command),
    /// Make certificates for control over TCP
    #[command(subcommand)]
    Cert(cert::Command),
    /// Make the service match a document, dropping whatever that leaves out
    #[command(after_help = example("apply forebay.toml --dry-run", "docs/configuration.md"))]
    Apply(apply::Args),
    /// Print the service's current document
    #[command(after_help = example("export >export.toml", "docs/configuration.md"))]
    Export(export::Args),
    /// Write a GCM header on a volume that is waiting for one
    #[command(after_help = example("format corpus", "docs/operations.md#formatting"))]
    Format(format::Args),
    /// Give a GCM volume a new key and re-encrypt it, while it serves
    #[command(after_help = example("rotate corpus --key file:next.key", "docs/operations.md#running-a-gcm-volume"))]
    Rotate(rotate::Args),
    /// Verify every stored block of a GCM volume, while it serves
    #[command(after_help = example("scrub corpus --rate 1GB/s", "docs/operations.md#damage"))]
    Scrub(scrub::Args),
    /// Destroy a GCM volume's data by destroying its volume key and its nonces
    #[command(after_help = example("erase corpus", "docs/operations.md#running-a-gcm-volume"))]
    Erase(erase::Args),
    /// Apply the document of a dead service, and become the writer of its GCM volumes
    #[command(after_help = example("takeover export.toml --dry-run", "docs/operations.md#one-writer"))]
    Takeover(takeover::Args),
    /// Show health, paths, attachments and counters
    #[command(after_help = example("status --control state/control.sock", "docs/monitoring.md#health"))]
    Status(status::Args),
    /// Show each tenant's traffic and latency, live
    #[command(after_help = example("top --interval 5s", "docs/qos.md#forebay-top"))]
    Top(top::Args),
    /// Copy a file over raw bytes of a volume, and flush it; `files put` keeps files by name
    #[command(after_help = example("put corpus rows.bin --offset 1MiB", "docs/operations.md#commands"))]
    Put(copy::PutArgs),
    /// Copy raw bytes of a volume into a file
    #[command(after_help = example("get corpus rows.bin --length 64KiB", "docs/operations.md#commands"))]
    Get(copy::GetArgs),
    /// Keep named files in a volume
    #[command(subcommand)]
    Files(files::Command),
    /// Measure random I/O from kernels, with the data verified
    #[command(
        override_usage = "forebay bench [OPTIONS] <VOLUME>\n       forebay bench [OPTIONS] --loopback <STORAGE>"
    )]
    #[command(after_help = example("bench --loopback ram --size 32MiB --time 1s", "docs/performance.md"))]
    Bench(bench::Args),
    /// Run the acceptance test on scratch volumes, and write its report
    #[command(
        override_usage = "forebay accept [OPTIONS] --dataset <VOLUME> --checkpoint <VOLUME> --kv <VOLUME>\n       \
                                forebay accept [OPTIONS] --loopback <STORAGE>"
    )]
    #[command(after_help = example("accept --loopback ram --size 32MiB --time 2s", "docs/acceptance.md"))]
    Accept(Box<accept::Args>),
    /// Write the man pages and the shell completions
    #[command(after_help = example("manuals ~/.local/share", "docs/quick-start.md#install"))]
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
