//! `forebay demo`: a storage target, a DPU service and a kernel, on this machine.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use forebay_admin::{Control, describe};
use forebay_gpu_client::{Link, Options};
use forebay_load::{Load, UNWATCHED, Work, measure};
use forebay_loopback::{Loopback, ScratchVolume, Service, Setup, Storage, TENANT, VOLUME};
use forebay_transfer::Access;
use indicatif::{BinaryBytes, HumanCount};

use crate::flags::link_parser;
use crate::output::{self, RUN_HEADS, row, run_row};

/// The file is held in memory several times over.
// limit: demo.file-bytes
const MAX_FILE_BYTES: u64 = 2 << 30;
const LIMITED: &str = "limited";
const LIMIT_IOPS: u64 = 2000;
const BURST: Duration = Duration::from_millis(10);
const RUN_TIME: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// The file to store and read back, of at most 2GiB [default: this program]
    file: Option<PathBuf>,
    /// With rdma, the storage target is reached over NVMe/RDMA too
    #[arg(long, default_value = "shared-memory", value_parser = link_parser())]
    link: Link,
}

fn say(topic: &str, text: String) -> Result<()> {
    output::print_lines([format!("{topic:10} {text}")])
}

pub fn run(args: Args, relaunch: &[OsString]) -> Result<()> {
    let path = args.file.map_or_else(std::env::current_exe, Ok)?;
    let contents = read_file(&path).with_context(|| format!("cannot use {path:?}"))?;
    let len = contents.len() as u64;
    say("file", format!("{}, {}", path.display(), BinaryBytes(len)))?;

    let services = start_services(relaunch, len, args.link == Link::Rdma)?;
    let dpu = &services.dpu.control;
    let target = services.target.as_ref().expect("the storage is behind a fabric");
    let fabric = if args.link == Link::Rdma { "NVMe/RDMA" } else { "NVMe/TCP" };
    let process = |it: &Service| format!("process {}, cores: {}", it.pid, it.core_count);
    say("storage", format!("{}; an {fabric} target on this machine, with its data in RAM", process(target)))?;
    say("DPU", format!("{}; quotas, AES-256-GCM and the {fabric} initiator", process(&services.dpu)))?;
    let options = Options::default().link(args.link);
    let (client, volume) = dpu.attach(Some(TENANT), VOLUME, options.clone())?;
    say("kernels", describe::lanes(&client))?;
    say("data path", describe::data_path(&client))?;

    let mut buffer = client.alloc(contents.len())?;
    buffer.upload(0, &contents)?;
    let store = || Ok(client.write(&volume, 0, &buffer, ..).and_then(|()| client.flush(&volume))?);
    let mut rows = vec![timed("store the file and flush", dpu, len, store)?];
    drop(buffer);
    let mut buffer = client.alloc(contents.len())?;
    rows.push(timed("read it back", dpu, len, || Ok(client.read(&volume, 0, &mut buffer, ..)?))?);
    let mut copy = vec![0; contents.len()];
    buffer.download(0, &mut copy)?;
    let [expected, found] = [&contents, &copy].map(|bytes| hex::encode(digest(&SHA256, bytes)));
    ensure!(found == expected, "the kernel read data with SHA-256 {found}, but the file has {expected}");
    say("checksum", format!("the kernel read the file's SHA-256, {found}"))?;
    drop((buffer, copy));

    let stored = forebay_transfer::open(&target.control, Some(TENANT), VOLUME, Access::Read)?;
    say("at rest", forebay_check::prove_encryption(stored, contents)?)?;

    let mut load = Load::new(&client, &volume, volume.size_bytes(), 4096)?;
    load.record_checksums(&output::sweep_progress("surveying", load.span_bytes()))?;
    for threads in [load.threads(), 1] {
        let run = measure(&mut load, dpu, Work::Reads, threads, RUN_TIME)?;
        rows.push(run_row(format!("random 4 KiB reads, {threads} in flight"), &run));
    }

    let (client, volume) = dpu.attach(Some(LIMITED), VOLUME, options)?;
    // A reader's first pass is throttled too, so it takes only the start of the file.
    let mut load = Load::new(&client, &volume, volume.size_bytes().min(1 << 20), 4096)?;
    load.record_checksums(UNWATCHED)?;
    let run = measure(&mut load, dpu, Work::Reads, 32, 2 * RUN_TIME)?;
    let allowed = LIMIT_IOPS as f64 * (run.seconds + BURST.as_secs_f64());
    let reads = run.operations;
    ensure!(reads as f64 <= allowed, "the limited tenant made {reads} reads, and was allowed {allowed:.0}");
    let limited = format!("limited to {LIMIT_IOPS} IOPS");
    say("quota", format!("a tenant {limited}, with {} reads in flight, got {:.0}", run.threads, run.iops))?;
    rows.push(run_row(format!("the same, {limited}, {} in flight", run.threads), &run));
    output::print_lines(output::table(RUN_HEADS, rows))
}

fn start_services(relaunch: &[OsString], size_bytes: u64, uses_rdma: bool) -> Result<Loopback> {
    let limits = format!("limit = {{ iops = {LIMIT_IOPS} }}\nburst = '{}ms'", BURST.as_millis());
    let setup = Setup {
        storage: if uses_rdma { Storage::Rdma } else { Storage::Tcp },
        volumes: &ScratchVolume::sole(size_bytes),
        is_encrypted: true,
        document_tail: &format!("readers = ['{LIMITED}']\n[tenants.{LIMITED}]\n{limits}"),
        cores: None,
        offers_rdma_link: uses_rdma,
    };
    Ok(Loopback::start(relaunch, &setup)?)
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    let file = File::open(path)?;
    let too_large =
        format!("the demo takes at most {}; `forebay put` takes any size", BinaryBytes(MAX_FILE_BYTES));
    let metadata = file.metadata()?;
    ensure!(!metadata.is_dir(), "it is a folder; name a file, or none");
    ensure!(metadata.len() <= MAX_FILE_BYTES, too_large);
    // With room to pad it to a whole sector, which would otherwise double its memory.
    let mut contents = Vec::with_capacity(metadata.len() as usize + 512);
    ensure!(file.take(MAX_FILE_BYTES + 1).read_to_end(&mut contents)? as u64 <= MAX_FILE_BYTES, too_large);
    ensure!(!contents.is_empty(), "it is empty; name a file with data, or none");
    Ok(contents)
}

/// The row for one transfer of the file, with its commands as the service counted them.
fn timed(work: &str, dpu: &Control, len: u64, transfer: impl FnOnce() -> Result<()>) -> Result<[String; 6]> {
    let counters = || dpu.tenant_activity(TENANT).map(|tenant| tenant.counters.unwrap_or_default());
    let before = counters()?;
    let started = Instant::now();
    transfer()?;
    let seconds = started.elapsed().as_secs_f64();
    let after = counters()?;
    let iops = (after.reads + after.writes - before.reads - before.writes) as f64 / seconds;
    Ok(row![work, HumanCount(iops as u64), format!("{:.3}", len as f64 / seconds / 1e9), "-", "-", "-"])
}
