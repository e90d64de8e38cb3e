//! `forebay bench`.

use std::time::Duration;

use anyhow::{Result, ensure};
use forebay_document::units::parse_size;
use indicatif::BinaryBytes;

use crate::client::Control;
use crate::lanes::LaneOptions;
use crate::load::{
    DEFAULT_SPAN_BYTES, Load, Measurement, describe_lanes, describe_path, parse_io_size, parse_run_time,
};
use crate::loopback::{self, Loopback, Scratch, Setup, Storage};
use crate::output;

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
    lanes: LaneOptions,
    /// The tenant to attach as [default: the volume's owner]
    #[arg(long, conflicts_with = "loopback")]
    tenant: Option<String>,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    control: Control,
}

pub fn run(args: Args) -> Result<()> {
    let Some(storage) = args.loopback else {
        return bench(&args, &args.control, args.volume.as_deref().expect("clap requires one of them"), None);
    };
    let size_bytes = args.size.unwrap_or(DEFAULT_SPAN_BYTES);
    ensure!(
        // limit: bench.size
        (args.io_size..=1 << 40).contains(&size_bytes),
        "with --loopback, --size must be from --io-size to 1TiB"
    );
    let setup = Setup {
        volumes: &Scratch::sole(size_bytes),
        encrypted: !args.no_cipher,
        more: "",
        cores: args.cores,
        rdma_link: args.lanes.needs_rdma().then(loopback::rdma_address).transpose()?,
    };
    let services = Loopback::new()?;
    let (dpu, place) = services.on(storage, &setup)?;
    let cipher = if args.no_cipher { "no cipher" } else { "aes-256-gcm" };
    bench(
        &args,
        &dpu.control,
        loopback::VOLUME,
        Some(format!("cores: {}; quota accounting on; {cipher}; {place}", dpu.cores.len())),
    )
}

fn bench(args: &Args, control: &Control, volume: &str, service: Option<String>) -> Result<()> {
    let options = args.lanes.options().queues(args.queues).depth(args.depth);
    let (client, volume) = control.attach(args.tenant.as_deref(), volume, options)?;
    // A private service's volume holds nobody's data, and reads of a blank one would skip the cipher.
    let fills = args.write || args.loopback.is_some();
    ensure!(
        !fills || (volume.is_scratch() && !volume.is_read_only()),
        "--write would destroy the data of {:?}; it needs a writable volume marked `scratch = true`",
        volume.name()
    );
    let span = args.size.unwrap_or(DEFAULT_SPAN_BYTES.min(volume.size_bytes()));
    ensure!(
        span <= volume.size_bytes(),
        "--size is more than the volume's {} bytes; lower it, or leave it out",
        volume.size_bytes()
    );

    let mut load = Load::new(&client, &volume, span, args.io_size)?;
    args.threads.iter().try_for_each(|threads| load.check_threads(*threads))?;
    if fills {
        load.fill()?;
    } else {
        load.survey()?;
        let blank = load.uniform_share()?;
        if blank > 0.1 {
            eprintln!(
                "forebay: {:.0} % of the span looks unwritten, and such blocks read faster than data does; \
                 --write fills a scratch volume",
                100.0 * blank
            );
        }
    }
    let threads = if args.threads.is_empty() { vec![load.default_threads()] } else { args.threads.clone() };
    let runs = threads.into_iter().map(|threads| load.measure(control, args.write, threads, args.time));
    let runs = runs.collect::<Result<Vec<_>>>()?;

    let work = if args.write { "writes" } else { "reads" };
    if args.json {
        return output::print_json(&serde_json::json!({
            "gpu": client.gpu().map(|gpu| &gpu.name), "link": client.link_name(), "path": client.data_path().to_string(),
            "queues": client.queues(), "depth": client.depth(),
            "service": service, "volume": volume.name(), "span_bytes": span, "work": work, "runs": runs,
        }));
    }
    let against = if fills { "what was written" } else { "a first read of it" };
    let head = [
        format!("kernels    {}", describe_lanes(&client)),
        format!("data path  {}", describe_path(&client)),
        format!("rings      {} of depth {}", client.queues(), client.depth()),
        format!("volume     {} of {}", BinaryBytes(span), volume.name()),
        format!("verified   every byte, by checksum against {against}; the service's count agrees"),
    ];
    let row =
        |run: &Measurement| run.row(format!("random {} B {work}, {} in flight", run.io_bytes, run.threads));
    let service = service.map(|service| format!("service    {service}"));
    output::print_lines(
        head.into_iter().chain(service).chain(output::table(Measurement::HEADS, runs.iter().map(row))),
    )
}
