//! Measures what `docs/qos.md` promises, on a running service: documents applied over gRPC, clients attached
//! through the host shim, and threads that fill their rings as kernels do.

mod client;
mod isolation;
mod limits;
mod plot;
mod report;
mod rig;
mod scale;
mod service;
mod shares;

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};

use crate::report::Report;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    /// Limits hold within 1 %, and add little latency
    Limits,
    /// Weights and reservations get their shares
    Shares,
    /// A latency reader beside a bulk writer, on a modelled drive
    Isolation,
    /// The same with GCM, on a real disk, and with classes off
    Variants,
    /// 100 active tenants of 1,000 against one
    Scale,
}

/// Measures the tenant scheduler. Exits with 1 if a gate is missed, and with 2 if it cannot measure
#[derive(Parser)]
struct Args {
    /// Where to write qos.txt, qos.json and qos.svg
    out: PathBuf,
    /// Run only these parts
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    /// A folder on the real disk, with room for 1 GiB [default: OUT]
    #[arg(long, value_name = "DIR")]
    disk: Option<PathBuf>,
    /// Measure for a twentieth of the time, on small volumes. This shows only that the benchmark runs
    #[arg(long)]
    brief: bool,
}

fn run(args: &Args) -> Result<bool> {
    fs::create_dir_all(&args.out).with_context(|| format!("cannot create {:?}", args.out))?;
    let mut report = Report::new(rig::describe_machine()?);
    for part in Part::value_variants().iter().filter(|it| args.only.is_empty() || args.only.contains(it)) {
        match part {
            Part::Limits => limits::run(&mut report, args.brief),
            Part::Shares => shares::run(&mut report, args.brief),
            Part::Isolation => isolation::gate(&mut report, args.brief),
            Part::Variants => {
                isolation::variants(&mut report, args.disk.as_ref().unwrap_or(&args.out), args.brief)
            }
            Part::Scale => scale::run(&mut report, args.brief),
        }?;
    }
    let json = serde_json::to_string_pretty(&report)?;
    for (name, text) in [("qos.txt", report.table()), ("qos.json", json), ("qos.svg", plot::svg(&report))] {
        let path = args.out.join(name);
        fs::write(&path, text).with_context(|| format!("cannot write {path:?}"))?;
    }
    print!("\n{}", report.verdicts());
    Ok(report.all_held())
}

fn main() -> ExitCode {
    let mut args = std::env::args_os().skip(1);
    let outcome = match args.next().is_some_and(|first| first == service::CHILD) {
        true => service::serve(args).map(|()| true),
        false => run(&Args::parse()),
    };
    match outcome {
        Ok(held) => ExitCode::from(u8::from(!held)),
        Err(error) => {
            eprintln!("forebay-qos-bench: {error:#}");
            ExitCode::from(2)
        }
    }
}
