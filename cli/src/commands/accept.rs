//! `forebay accept`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use forebay_accept::{Gate, IoPattern, Kind, Plan, Report, Test, Thresholds, Verdict};
use forebay_admin::Control;
use forebay_loopback::{Loopback, ScratchVolume, Setup, Storage};
use forebay_units::parse_size;

use crate::flags::{ControlFlags, LaneFlags, parse_io_size, parse_run_time};
use crate::output::{self, print_json, print_lines};

// limit: accept.rounds
const ROUNDS: std::ops::RangeInclusive<i64> = 1..=100;

const LOOPBACK_SPAN_BYTES: u64 = 256 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// The scratch volume for dataset reads. All three are overwritten, and need two owners or more
    #[arg(long, value_name = "VOLUME", required_unless_present = "loopback", conflicts_with = "loopback")]
    dataset: Option<String>,
    /// The scratch volume for checkpoints
    #[arg(long, value_name = "VOLUME", required_unless_present = "loopback", conflicts_with = "loopback")]
    checkpoint: Option<String>,
    /// The scratch volume for KV fetches
    #[arg(long, value_name = "VOLUME", required_unless_present = "loopback", conflicts_with = "loopback")]
    kv: Option<String>,
    /// Start a private service instead, with three tenants and a GCM volume for each
    #[arg(long, value_name = "STORAGE")]
    loopback: Option<Storage>,
    /// With --loopback: cores for each service [default: a share of all but two, 14 in all at most]
    #[arg(long, value_name = "COUNT", conflicts_with = "dataset")]
    cores: Option<usize>,
    /// The folder for report.json and report.html; it must hold neither yet [default: accept-TIME]
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// Print the JSON report in place of the summary
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    lanes: LaneFlags,
    #[command(flatten)]
    control: ControlFlags,
    #[command(flatten)]
    gates: Thresholds,
    #[command(flatten)]
    work: Work,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Work")]
struct Work {
    /// How long the mix runs, up to an hour. It goes on until the last checkpoint is restored
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_run_time)]
    time: Duration,
    /// How many checkpoints are spread over that time, up to 100
    #[arg(long, value_name = "COUNT", default_value_t = 3, value_parser = clap::value_parser!(u32).range(ROUNDS))]
    bursts: u32,
    /// How much of each volume to use, up to 1TiB [default: at most 1GiB; with --loopback, 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_span)]
    size: Option<u64>,
    /// The size of a checkpoint [default: --size]
    #[arg(long, value_name = "SIZE", value_parser = parse_span)]
    checkpoint_size: Option<u64>,
    /// The size of a dataset read. Each I/O size is a multiple of 512 up to 1MiB
    #[arg(long, value_name = "SIZE", default_value = "128KiB", value_parser = parse_io_size)]
    dataset_io: u64,
    /// The size of a checkpoint's writes and reads
    #[arg(long, value_name = "SIZE", default_value = "1MiB", value_parser = parse_io_size)]
    checkpoint_io: u64,
    /// The size of a KV fetch
    #[arg(long, value_name = "SIZE", default_value = "16KiB", value_parser = parse_io_size)]
    kv_io: u64,
    /// Dataset reads in flight [default: 64 on a GPU and 4 on CPU lanes, or what the rings hold]
    #[arg(long, value_name = "COUNT")]
    dataset_threads: Option<u32>,
    /// A checkpoint's I/Os in flight [default: likewise]
    #[arg(long, value_name = "COUNT")]
    checkpoint_threads: Option<u32>,
    /// KV fetches in flight [default: likewise]
    #[arg(long, value_name = "COUNT")]
    kv_threads: Option<u32>,
}

fn parse_span(text: &str) -> Result<u64> {
    let bytes = parse_size(text)?;
    // limit: accept.size
    ensure!((1024..=1 << 40).contains(&bytes), "it must be from 1KiB to 1TiB");
    Ok(bytes)
}

impl Work {
    fn pattern(&self, kind: Kind) -> IoPattern {
        let (span_bytes, io_bytes, threads) = match kind {
            Kind::Dataset => (None, self.dataset_io, self.dataset_threads),
            Kind::Checkpoint => (self.checkpoint_size, self.checkpoint_io, self.checkpoint_threads),
            Kind::Kv => (None, self.kv_io, self.kv_threads),
        };
        IoPattern { span_bytes: span_bytes.or(self.size), io_bytes, threads }
    }
}

pub fn run(args: &Args, relaunch: &[OsString]) -> Result<()> {
    let Some(storage) = args.loopback else {
        let volumes = [&args.dataset, &args.checkpoint, &args.kv];
        let volumes = volumes.map(|name| name.as_deref().expect("clap requires it"));
        return accept(args, &args.control.service()?, volumes);
    };
    let scratch = |kind: Kind, tenant, class| {
        let size_bytes = args.work.pattern(kind).span_bytes.unwrap_or(LOOPBACK_SPAN_BYTES);
        ScratchVolume { name: kind.name(), tenant, class, size_bytes }
    };
    let setup = Setup {
        storage,
        volumes: &[
            scratch(Kind::Dataset, "train", "standard"),
            scratch(Kind::Checkpoint, "save", "bulk"),
            scratch(Kind::Kv, "serve", "latency"),
        ],
        is_encrypted: true,
        document_tail: "",
        cores: args.cores,
        offers_rdma_link: args.lanes.needs_rdma(),
    };
    let services = Loopback::start(relaunch, &setup)?;
    accept(args, &services.dpu.control, Kind::ALL.map(Kind::name))
}

fn accept(args @ Args { work, .. }: &Args, control: &Control, volumes: [&str; 3]) -> Result<()> {
    let plan = Plan {
        volumes,
        patterns: Kind::ALL.map(|kind| work.pattern(kind)),
        options: args.lanes.options(),
        gpu: args.lanes.gpu_ordinal(),
        loopback: args.loopback.map(Storage::describe),
        out: args.out.as_deref(),
    };
    let mut test = Test::start(control, &plan, &args.gates)?;
    test.fill(&output::sweep_progress("filling", test.span_bytes()))?;
    let (report, files) = output::timed("mixing", work.time, || test.run(work.time, work.bursts))?;
    if args.json { print_json(&report) } else { print_lines(summary(&report, &files)) }?;
    ensure!(report.verdict != Verdict::Failed, "not accepted: {}", report.grounds());
    Ok(())
}

fn summary(report @ Report { topology, .. }: &Report, [json, html]: &[PathBuf; 2]) -> Vec<String> {
    let service = &topology.service;
    let place = service.loopback.map_or(service.address.clone(), |place| format!("private, {place}"));
    let mut lines = vec![
        format!("kernels    {}", topology.of_all(|route| &route.lanes_detail)),
        format!("data path  {}", topology.of_all(|route| &route.path_detail)),
        format!("service    {place}; cores: {}", service.cores),
        format!("latency    {}", topology.timing()),
    ];
    let gates = report.gates.iter().map(Gate::cells);
    lines.extend(output::table(["figure", "measured", "gate", "result"], gates));
    lines.push(String::new());
    lines.extend(report.problems());
    let verdict = match report.verdict {
        Verdict::Passed => "passed",
        Verdict::SpeedNotJudged => "no faults; speed not judged",
        Verdict::Failed => "FAILED",
    };
    lines.push(format!("{verdict}: {}", report.grounds()));
    lines.push(format!("the report is in {} and {}", html.display(), json.display()));
    lines
}
