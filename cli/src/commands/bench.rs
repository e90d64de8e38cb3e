//! `forebay bench`.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Result, ensure};
use forebay_admin::{Control, describe};
use forebay_load::{DEFAULT_SPAN_BYTES, Load, Work, measure};
use forebay_loopback::{Loopback, ScratchVolume, Setup, Storage};
use forebay_units::parse_size;
use indicatif::BinaryBytes;

use crate::flags::{ControlFlags, LaneFlags, parse_io_size, parse_run_time};
use crate::output::{self, RUN_HEADS, run_row, sweep_progress};

#[derive(clap::Args)]
pub struct Args {
    /// A volume of a running service. Without --write it is only read
    #[arg(required_unless_present = "loopback", conflicts_with = "loopback")]
    volume: Option<String>,
    /// Start a private service instead, with a GCM volume and quota accounting
    #[arg(long, value_name = "STORAGE")]
    loopback: Option<Storage>,
    /// With --loopback: leave the volume unencrypted
    #[arg(long, conflicts_with = "volume")]
    no_cipher: bool,
    /// With --loopback: cores for each service [default: a share of all but two, 14 in all at most]
    #[arg(long, value_name = "COUNT", conflicts_with = "volume")]
    cores: Option<usize>,
    /// How much of the volume to use, from its start [default: at most 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    size: Option<u64>,
    /// The size of each I/O: a multiple of 512 up to 1MiB
    #[arg(long, value_name = "SIZE", default_value = "4KiB", value_parser = parse_io_size)]
    io_size: u64,
    /// Write instead of reading; the volume must be marked `scratch`
    #[arg(long)]
    write: bool,
    /// Threads with one I/O in flight each; a list gives a run for each [default: what fills the rings]
    #[arg(long, value_name = "COUNT", value_delimiter = ',')]
    threads: Vec<u32>,
    /// How long each run takes, up to an hour
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = parse_run_time)]
    time: Duration,
    /// The number of queues [default: 8 for each core of the service]
    #[arg(long, value_name = "COUNT", default_value_t = 0, hide_default_value = true)]
    queues: u32,
    /// Slots in each queue [default: 64]
    #[arg(long, value_name = "COUNT", default_value_t = 0, hide_default_value = true)]
    depth: u32,
    #[command(flatten)]
    lanes: LaneFlags,
    /// The tenant to attach as [default: the volume's owner]
    #[arg(long, conflicts_with = "loopback")]
    tenant: Option<String>,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    control: ControlFlags,
}

pub fn run(args: Args, relaunch: &[OsString]) -> Result<()> {
    let Some(storage) = args.loopback else {
        let volume = args.volume.as_deref().expect("clap requires one of them");
        return bench(&args, &args.control.service()?, volume, None);
    };
    let size_bytes = args.size.unwrap_or(DEFAULT_SPAN_BYTES);
    // limit: bench.size
    let allowed = args.io_size..=1 << 40;
    ensure!(allowed.contains(&size_bytes), "with --loopback, --size must be from --io-size to 1TiB");
    let setup = Setup {
        storage,
        volumes: &ScratchVolume::sole(size_bytes),
        is_encrypted: !args.no_cipher,
        document_tail: "",
        cores: args.cores,
        offers_rdma_link: args.lanes.needs_rdma(),
    };
    let services = Loopback::start(relaunch, &setup)?;
    let cipher = if args.no_cipher { "no cipher" } else { "aes-256-gcm" };
    let cores = services.dpu.core_count;
    let service = format!("cores: {cores}; quota accounting on; {cipher}; {}", storage.describe());
    bench(&args, &services.dpu.control, forebay_loopback::VOLUME, Some(service))
}

fn bench(args: &Args, control: &Control, name: &str, service: Option<String>) -> Result<()> {
    let options = args.lanes.options().queues(args.queues).depth(args.depth);
    let (client, volume) = control.attach(args.tenant.as_deref(), name, options)?;
    // A private service's volume holds nobody's data, and reads of a blank one would skip the cipher.
    let fills = args.write || args.loopback.is_some();
    ensure!(
        !fills || (volume.is_scratch() && !volume.is_read_only()),
        "--write would destroy the data of {name:?}; it needs a writable volume marked `scratch = true`"
    );
    let size = volume.size_bytes();
    let span = args.size.unwrap_or(DEFAULT_SPAN_BYTES.min(size));
    ensure!(span <= size, "--size is more than the volume's {size} bytes; lower it, or leave it out");

    let mut load = Load::new(&client, &volume, span, args.io_size)?;
    args.threads.iter().try_for_each(|threads| load.check_threads(*threads))?;
    if fills {
        forebay_load::erase_scratch_store(control, args.tenant.as_deref(), name)?;
        load.fill(&sweep_progress("filling", span))?;
    } else {
        forebay_load::wait_for_store(control, name)?;
        load.record_checksums(&sweep_progress("surveying", span))?;
        let blank_percent = 100.0 * load.uniform_share()?;
        if blank_percent > 10.0 {
            eprintln!(
                "forebay: {blank_percent:.0} % of the span looks unwritten, and such blocks read faster than data \
                 does; --write fills a scratch volume"
            );
        }
    }
    let mut runs = Vec::new();
    for threads in if args.threads.is_empty() { vec![load.threads()] } else { args.threads.clone() } {
        let work = if args.write { Work::Writes(&sweep_progress("verifying", span)) } else { Work::Reads };
        runs.push(measure(&mut load, control, work, threads, args.time)?);
    }

    let work = if args.write { "writes" } else { "reads" };
    if args.json {
        return output::print_json(&serde_json::json!({
            "gpu": client.gpu().map(|gpu| &gpu.name), "link": client.link_name(),
            "path": client.data_path().to_string(), "queues": client.queues(), "depth": client.depth(),
            "service": service, "volume": name, "span_bytes": span, "work": work, "runs": runs,
        }));
    }
    let against = if fills { "what was written" } else { "a first read of it" };
    let mut lines = vec![
        format!("kernels    {}", describe::lanes(&client)),
        format!("data path  {}", describe::data_path(&client)),
        format!("rings      {} of depth {}", client.queues(), client.depth()),
        format!("volume     {} of {name}", BinaryBytes(span)),
        format!("verified   every byte, by checksum against {against}; the service's count agrees"),
    ];
    lines.extend(service.map(|service| format!("service    {service}")));
    let title = |threads| format!("random {} B {work}, {threads} in flight", args.io_size);
    lines.extend(output::table(RUN_HEADS, runs.iter().map(|run| run_row(title(run.threads), run))));
    output::print_lines(lines)
}
