//! `forebay demo`: a storage target, a DPU service and a kernel, on this machine.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use forebay_control::v1::Counters;
use forebay_gpu_client::{Lanes, Options};
use indicatif::BinaryBytes;

use crate::lanes::LinkChoice;
use crate::load::{Load, Measurement, describe_lanes, describe_path, rate_cells};
use crate::loopback::{self, Loopback, Node, Scratch, Setup, TENANT, VOLUME};
use crate::output;

/// The file is held in memory several times over.
// limit: demo.file-bytes
const MAX_FILE_BYTES: u64 = 2 << 30;
const LIMITED: &str = "limited";
const LIMIT_IOPS: u64 = 2000;
const BURST: Duration = Duration::from_millis(10);
const RUN_TIME: Duration = Duration::from_secs(1);
/// The size of the pieces that are looked for on the storage side.
const SECTOR: usize = 512;

#[derive(clap::Args)]
pub struct Args {
    /// The file to store and read back, of at most 2GiB [default: this program]
    file: Option<PathBuf>,
    /// With rdma, the storage target is reached over NVMe/RDMA too
    #[arg(long, default_value = "shared-memory")]
    link: LinkChoice,
}

fn say(topic: &str, text: String) -> Result<()> {
    output::print_lines([format!("{topic:10} {text}")])
}

pub fn run(args: Args) -> Result<()> {
    let path = args.file.map_or_else(std::env::current_exe, Ok)?;
    let contents = read_file(&path).with_context(|| format!("cannot use {path:?}"))?;
    let len = contents.len() as u64;
    say("file", format!("{}, {}", path.display(), BinaryBytes(len)))?;

    let rdma = (args.link == LinkChoice::Rdma).then(loopback::rdma_address).transpose()?;
    let (fabric, options) =
        (if rdma.is_some() { "NVMe/RDMA" } else { "NVMe/TCP" }, Options::default().link(args.link.into()));
    let services = Loopback::new()?;
    let more = format!(
        "readers = ['{LIMITED}']\n[tenants.{LIMITED}]\nlimit = {{ iops = {LIMIT_IOPS} }}\nburst = '{}ms'",
        BURST.as_millis()
    );
    let (storage, dpu) = services.over_fabric(
        &Setup { volumes: &Scratch::sole(len), encrypted: true, more: &more, cores: None, rdma_link: rdma },
        rdma,
    )?;
    say(
        "storage",
        format!(
            "process {}, cores: {}; an {fabric} target on this machine, with its data in RAM",
            storage.pid,
            storage.cores.len()
        ),
    )?;
    say(
        "DPU",
        format!(
            "process {}, cores: {}; quotas, AES-256-GCM and the {fabric} initiator",
            dpu.pid,
            dpu.cores.len()
        ),
    )?;
    let (client, volume) = dpu.control.attach(Some(TENANT), VOLUME, options.clone())?;
    say("kernels", describe_lanes(&client))?;
    say("data path", describe_path(&client))?;

    let mut buffer = client.alloc(contents.len())?;
    buffer.upload(0, &contents)?;
    let store = || client.write(&volume, 0, &buffer, ..).and_then(|()| client.flush(&volume));
    let mut rows = vec![timed("store the file and flush", &dpu, len, store)?];
    drop(buffer);
    let mut buffer = client.alloc(contents.len())?;
    rows.push(timed("read it back", &dpu, len, || client.read(&volume, 0, &mut buffer, ..))?);
    let mut copy = vec![0; contents.len()];
    buffer.download(0, &mut copy)?;
    let [expected, found] = [&contents, &copy].map(|bytes| hex::encode(digest(&SHA256, bytes)));
    ensure!(found == expected, "the kernel read data with SHA-256 {found}, but the file has {expected}");
    say("checksum", format!("the kernel read the file's SHA-256, {found}"))?;
    drop((buffer, copy));

    say("at rest", search_storage(&storage, contents)?)?;

    let mut load = Load::new(&client, &volume, volume.size_bytes(), 4096)?;
    load.survey()?;
    for threads in [load.default_threads(), 1] {
        let run = load.measure(&dpu.control, false, threads, RUN_TIME)?;
        rows.push(run.row(format!("random 4 KiB reads, {threads} in flight")));
    }
    let run = hold_to_quota(&dpu, options)?;
    say(
        "quota",
        format!(
            "a tenant limited to {LIMIT_IOPS} IOPS, with {} reads in flight, got {:.0}",
            run.threads, run.iops
        ),
    )?;
    rows.push(run.row(format!("the same, limited to {LIMIT_IOPS} IOPS, {} in flight", run.threads)));
    output::print_lines(output::table(Measurement::HEADS, rows))
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    let file = File::open(path)?;
    let too_large =
        || format!("the demo takes at most {}; `forebay put` takes any size", BinaryBytes(MAX_FILE_BYTES));
    let metadata = file.metadata()?;
    ensure!(!metadata.is_dir(), "it is a folder; name a file, or none");
    let known_len = metadata.len();
    ensure!(known_len <= MAX_FILE_BYTES, too_large());
    let mut contents = Vec::with_capacity(known_len as usize + SECTOR);
    ensure!(file.take(MAX_FILE_BYTES + 1).read_to_end(&mut contents)? as u64 <= MAX_FILE_BYTES, too_large());
    ensure!(!contents.is_empty(), "it is empty; name a file with data, or none");
    Ok(contents)
}

fn counters(dpu: &Node, tenant: &str) -> Result<Counters> {
    let found = dpu.control.status()?.tenants.into_iter().find(|found| found.name == tenant);
    found.and_then(|found| found.counters).context("the service has lost a tenant")
}

/// The row for one transfer of the file, with its commands as the service counted them.
fn timed(
    work: &str,
    dpu: &Node,
    len: u64,
    transfer: impl FnOnce() -> Result<(), forebay_gpu_client::Error>,
) -> Result<[String; 6]> {
    let commands = || counters(dpu, TENANT).map(|counters| counters.reads + counters.writes);
    let (before, started) = (commands()?, Instant::now());
    transfer()?;
    let seconds = started.elapsed().as_secs_f64();
    let [iops, bandwidth] = rate_cells(commands()? - before, len, seconds);
    Ok([work.into(), iops, bandwidth, "-".into(), "-".into(), "-".into()])
}

/// Reads all that the storage target holds, past the DPU service, and looks for the file in it.
fn search_storage(storage: &Node, mut contents: Vec<u8>) -> Result<String> {
    const CHUNK: usize = 16 << 20;
    let has_data = |sector: &&[u8]| sector.iter().any(|byte| *byte != 0);
    contents.resize(contents.len().next_multiple_of(SECTOR), 0);
    let plaintext: HashSet<_> = contents.chunks(SECTOR).filter(has_data).collect();
    let (client, volume) =
        storage.control.attach(Some(TENANT), VOLUME, Options::default().lanes(Lanes::Cpu))?;
    let (mut buffer, mut chunk, mut written) = (client.alloc(CHUNK)?, vec![0; CHUNK], 0);
    for offset in (0..volume.size_bytes()).step_by(CHUNK) {
        let len = (volume.size_bytes() - offset).min(CHUNK as u64) as usize;
        client.read(&volume, offset, &mut buffer, ..len)?;
        buffer.download(0, &mut chunk[..len])?;
        for sector in chunk[..len].chunks(SECTOR).filter(has_data) {
            ensure!(!plaintext.contains(sector), "the storage target holds plaintext");
            written += SECTOR;
        }
    }
    ensure!(written >= contents.len(), "the storage target holds only {written} bytes");
    Ok(format!(
        "none of the file's {SECTOR}-byte pieces is among the {} that the target holds",
        BinaryBytes(written as u64)
    ))
}

fn hold_to_quota(dpu: &Node, options: Options) -> Result<Measurement> {
    // A reader's first pass is throttled too, so it takes only the start of the file.
    let (client, volume) = dpu.control.attach(Some(LIMITED), VOLUME, options)?;
    let mut load = Load::new(&client, &volume, volume.size_bytes().min(1 << 20), 4096)?;
    load.survey()?;
    let run = load.measure(&dpu.control, false, 32, 2 * RUN_TIME)?;
    let allowed = LIMIT_IOPS as f64 * (run.seconds + BURST.as_secs_f64());
    ensure!(
        run.operations as f64 <= allowed,
        "the limited tenant made {} reads, and was allowed {allowed:.0}",
        run.operations
    );
    Ok(run)
}
