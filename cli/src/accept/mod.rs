//! `forebay accept`: its flags, and the order of its steps.

mod attach;
mod gates;
mod isolation;
mod latency;
mod mix;
mod page;
mod plot;
mod report;
mod topology;
mod units;
mod workload;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use forebay_document::units::parse_size;

use crate::client::Control;
use crate::lanes::LaneOptions;
use crate::load::{parse_io_size, parse_run_time};
use crate::loopback::{self, Loopback, Scratch, Setup, Storage};
use crate::output;
use gates::Bounds;
use report::{Folder, Report, Verdict};
use topology::Topology;
use workload::{Role, Shape, Workload};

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
    lanes: LaneOptions,
    #[command(flatten)]
    control: Control,
    #[command(flatten)]
    bounds: Bounds,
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
    fn shape(&self, role: Role) -> Shape {
        let (span_bytes, io_bytes, threads) = match role {
            Role::Dataset => (self.size, self.dataset_io, self.dataset_threads),
            Role::Checkpoint => {
                (self.checkpoint_size.or(self.size), self.checkpoint_io, self.checkpoint_threads)
            }
            Role::Kv => (self.size, self.kv_io, self.kv_threads),
        };
        Shape { span_bytes, io_bytes, threads }
    }
}

pub fn run(args: &Args) -> Result<()> {
    let Some(storage) = args.loopback else {
        let volumes = [&args.dataset, &args.checkpoint, &args.kv];
        let volumes = volumes.map(|name| name.as_deref().expect("clap requires it"));
        return accept(args, &args.control, volumes, None);
    };
    let scratch = |role: Role, tenant, class| Scratch {
        name: role.name(),
        tenant,
        class,
        size_bytes: args.work.shape(role).span_bytes.unwrap_or(LOOPBACK_SPAN_BYTES),
    };
    let volumes = [
        scratch(Role::Dataset, "train", "standard"),
        scratch(Role::Checkpoint, "save", "bulk"),
        scratch(Role::Kv, "serve", "latency"),
    ];
    let rdma_link = args.lanes.needs_rdma().then(loopback::rdma_address).transpose()?;
    let services = Loopback::new()?;
    let (dpu, place) = services
        .on(storage, &Setup { volumes: &volumes, encrypted: true, more: "", cores: args.cores, rdma_link })?;
    accept(args, &dpu.control, volumes.map(|volume| volume.name), Some(place))
}

fn accept(args: &Args, control: &Control, volumes: [&str; 3], loopback: Option<&'static str>) -> Result<()> {
    // Whatever can be refused is refused here, before the first write.
    let started = report::now();
    let workloads = Workload::attach_all(control, volumes, &args.lanes)?;
    let [dataset, checkpoint, kv] = workloads.each_ref().map(|it| it.load(args.work.shape(it.role)));
    let mut loads = [dataset?, checkpoint?, kv?];
    let trials = isolation::plan(control, &workloads)?;
    let mut topology = Topology::survey(control, &args.lanes, &workloads, &loads, loopback)?;
    let folder = Folder::prepare(args.out.as_deref(), &started)?;

    let attempts = isolation::attempt_all(control, &workloads, &trials)?;
    for (workload, load) in workloads.iter().zip(&mut loads) {
        workload.confirm_scratch()?;
        load.fill()?;
    }

    let [dataset, checkpoint, kv] = workloads.each_ref().map(|it| control.attachment(it.client()));
    let before = [dataset?, checkpoint?, kv?];
    let mut mix =
        mix::run(&mut loads, &workloads[Role::Checkpoint as usize], args.work.time, args.work.bursts);
    for ((workload, route), before) in workloads.iter().zip(&mut topology.workloads).zip(before) {
        let counted = control.attachment(workload.client()).and_then(|after| route.count(&before, &after));
        mix.compare(workload.role, counted);
    }

    let report = Report::new(started, &args.bounds, mix, attempts, topology);
    let files = folder.save(&report)?;
    if args.json {
        output::print_json(&report)?
    } else {
        output::print_lines(report.summary(&files))?
    }
    ensure!(report.verdict != Verdict::Failed, "not accepted: {}", report.grounds());
    Ok(())
}
