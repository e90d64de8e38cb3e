//! Private services in a temporary folder, for `demo`, `bench` and `accept`. They and the folder go when
//! this process ends, also by a signal.

use std::ffi::OsString;
use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use forebay_control::Address;
use forebay_control::v1::FormatRequest;
use futures_util::future::select_all;
use rustix::process::{Signal, set_parent_process_death_signal};
use tempfile::TempDir;
use tokio::signal::unix::{SignalKind, signal};

use crate::client::Control;

/// The storage target's tenant, and the names of [`Scratch::sole`].
pub const TENANT: &str = "demo";
pub const VOLUME: &str = "data";
const START_TIME: Duration = Duration::from_secs(30);

/// The words that start this program, unless they are just its executable.
pub static RELAUNCH: OnceLock<Vec<OsString>> = OnceLock::new();

/// What must not be left behind.
struct Traces {
    children: Vec<Child>,
    folder: Option<TempDir>,
}

impl Traces {
    fn remove(&mut self) {
        // Their volumes are in RAM, so there is nothing to drain.
        for mut child in self.children.drain(..).rev() {
            let _ = child.kill();
            let _ = child.wait();
        }
        self.folder = None;
    }
}

pub struct Loopback {
    traces: Arc<Mutex<Traces>>,
    folder: PathBuf,
    /// Random, since it is all that keeps others out of the storage target.
    host_nqn: String,
}

/// One of the services.
pub struct Node {
    pub control: Control,
    pub pid: u32,
    pub cores: Vec<usize>,
}

/// Where the volumes keep their data.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Storage {
    /// In the service's RAM
    Ram,
    /// In the RAM of a second service, over NVMe/TCP
    Tcp,
    /// The same, over NVMe/RDMA
    Rdma,
}

/// A volume, and a tenant that has only that.
pub struct Scratch {
    pub name: &'static str,
    pub tenant: &'static str,
    pub class: &'static str,
    pub size_bytes: u64,
}

impl Scratch {
    pub fn sole(size_bytes: u64) -> [Self; 1] {
        [Self { name: VOLUME, tenant: TENANT, class: "standard", size_bytes }]
    }
}

/// What the DPU service serves.
pub struct Setup<'a> {
    /// Their NSIDs count from 1, in both services.
    pub volumes: &'a [Scratch],
    pub encrypted: bool,
    /// Further lines for the last volume's table, and any tables after it.
    pub more: &'a str,
    /// How many cores each service gets, or else a share of the machine.
    pub cores: Option<usize>,
    /// Where to offer the RDMA link.
    pub rdma_link: Option<IpAddr>,
}

impl Loopback {
    pub fn new() -> Result<Self> {
        let traces = Arc::new(Mutex::new(Traces { children: Vec::new(), folder: None }));
        remove_on_signal(traces.clone())?;
        let mut held = lock(&traces);
        let folder =
            TempDir::with_prefix("forebay-").context("cannot make a temporary folder; set TMPDIR")?;
        let folder = held.folder.insert(folder).path().into();
        drop(held);
        Ok(Self {
            traces,
            folder,
            host_nqn: format!("nqn.2014-08.org.nvmexpress:uuid:{}", uuid::Uuid::new_v4()),
        })
    }

    /// A DPU service, and in words where its data is.
    pub fn on(&self, storage: Storage, setup: &Setup) -> Result<(Node, &'static str)> {
        Ok(match storage {
            Storage::Ram => {
                let [cores] = share_cores(setup.cores)?;
                (self.start_dpu(setup, |_| "ram:".into(), cores)?, "in RAM")
            }
            Storage::Tcp => (
                self.over_fabric(setup, None)?.1,
                "over NVMe/TCP on loopback, in the RAM of a target with as many cores",
            ),
            Storage::Rdma => (
                self.over_fabric(setup, Some(rdma_address()?))?.1,
                "over NVMe/RDMA, in the RAM of a target with as many cores",
            ),
        })
    }

    /// A storage target with plain volumes in RAM, and a DPU service that reaches it: over NVMe/RDMA at
    /// the address `rdma`, or else over NVMe/TCP on loopback.
    pub fn over_fabric(&self, setup: &Setup, rdma: Option<IpAddr>) -> Result<(Node, Node)> {
        let scheme = if rdma.is_some() { "nvme+rdma" } else { "nvme+tcp" };
        let address = SocketAddr::new(rdma.unwrap_or(Ipv4Addr::LOCALHOST.into()), 0);
        let [dpu_cores, storage_cores] = share_cores(setup.cores)?;
        let mut document = format!(
            "listeners = ['{scheme}://{address}']\n[tenants.{TENANT}]\nhosts = ['{}']\n",
            self.host_nqn
        );
        for (nsid, Scratch { name, size_bytes, .. }) in (1..).zip(setup.volumes) {
            // Room for the cipher's header and metadata.
            let size = (size_bytes + size_bytes / 50 + (8 << 20)).next_multiple_of(4096);
            document += &format!(
                "[volumes.{name}]\ntenant = '{TENANT}'\nnsid = {nsid}\nbackend = 'ram:'\nsize = {size}\ncipher = 'none'\n"
            );
        }
        let storage = self.start("storage", &document, storage_cores, &[])?;
        let status = storage.control.status()?;
        let listener = &status.listeners[0];
        ensure!(!listener.bound.is_empty(), "the storage target cannot listen: {}", listener.reason);
        let backend = |nsid| format!("{scheme}://{}/{}/{nsid}", listener.bound, status.tenants[0].nqn);
        let dpu = self.start_dpu(setup, backend, dpu_cores)?;
        for volume in setup.volumes.iter().filter(|_| setup.encrypted) {
            let request = FormatRequest { volume: volume.name.into(), ..FormatRequest::default() };
            dpu.control.call(async |client| client.format(request).await)?;
        }
        Ok((storage, dpu))
    }

    fn start_dpu(&self, setup: &Setup, backend: impl Fn(u32) -> String, cores: Vec<usize>) -> Result<Node> {
        let held = lock(&self.traces);
        forebay_cipher::Key::generate().write_new_file(&self.folder.join("volume.key"))?;
        drop(held);
        let cipher = if setup.encrypted { "key = 'file:volume.key'" } else { "cipher = 'none'" };
        let mut document = String::new();
        for (nsid, Scratch { name, tenant, class, size_bytes }) in (1..).zip(setup.volumes) {
            // Limits that no machine reaches, so that every command is accounted for and none is delayed.
            document += &format!(
                "[tenants.{tenant}]\nclass = '{class}'\nlimit = {{ iops = 1000000000, bandwidth = '1TB/s' }}\n\
                 [volumes.{name}]\ntenant = '{tenant}'\nnsid = {nsid}\nbackend = '{}'\nsize = {}\nscratch = true\n{cipher}\n",
                backend(nsid),
                size_bytes.next_multiple_of(4096),
            );
        }
        document += setup.more;
        let link = setup.rdma_link.map(|address| format!("--rdma-link={}", SocketAddr::new(address, 0)));
        let flags: Vec<_> = ["--host-nqn", &self.host_nqn].into_iter().chain(link.as_deref()).collect();
        self.start("dpu", &document, cores, &flags)
    }

    fn start(&self, name: &str, document: &str, cores: Vec<usize>, flags: &[&str]) -> Result<Node> {
        let (file, log) = (format!("{name}.toml"), self.folder.join(format!("{name}.log")));
        let socket = self.folder.join(name).join("control.sock");
        let address = Address::unix(&socket).context("set TMPDIR to a shorter path")?;
        let core_list = cores.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        let mut command = this_program()?;
        command.args(["serve", "--state-dir", name, "--apply", &file, "--cores", &core_list]).args(flags);
        // Its own process group, so that Ctrl-C reaches only us and nothing fails half-way.
        command.current_dir(&self.folder).process_group(0).stdin(Stdio::null()).stdout(Stdio::null());
        // SAFETY: one system call, which is safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let pid = {
            let mut traces = lock(&self.traces);
            fs::write(self.folder.join(&file), document)?;
            let child = command.stderr(File::create(&log)?).spawn().context("cannot start a service")?;
            let pid = child.id();
            traces.children.push(child);
            pid
        };
        let started = Instant::now();
        while std::os::unix::net::UnixStream::connect(&socket).is_err() {
            let exited = lock(&self.traces).children.last_mut().expect("just pushed").try_wait()?.is_some();
            if exited || started.elapsed() > START_TIME {
                bail!("the {name} service did not start: {}", fs::read_to_string(&log)?.trim());
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(Node { control: Control::at(address), pid, cores })
    }
}

impl Drop for Loopback {
    fn drop(&mut self) {
        lock(&self.traces).remove();
    }
}

/// The address of one of this machine's RoCE devices.
pub fn rdma_address() -> Result<IpAddr> {
    let found = forebay_host_shim::nic::usable()?.iter().flat_map(forebay_host_shim::nic::addresses).next();
    found.context("no RoCE device of this machine is up with an IP address; `forebay check` says more")
}

fn this_program() -> Result<Command> {
    let Some((program, args)) = RELAUNCH.get().and_then(|words| words.split_first()) else {
        return Ok(Command::new(std::env::current_exe()?));
    };
    let mut command = Command::new(program);
    command.args(args);
    Ok(command)
}

fn lock(traces: &Mutex<Traces>) -> MutexGuard<'_, Traces> {
    traces.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Splits the cores among the services. On a larger machine, two stay free for everything else.
fn share_cores<const SERVICES: usize>(each: Option<usize>) -> Result<[Vec<usize>; SERVICES]> {
    let allowed = forebay_reactor::allowed_cores()?;
    let usable = std::thread::available_parallelism().map_or(1, usize::from);
    let each = each.unwrap_or((usable.saturating_sub(2).min(14) / SERVICES).max(1));
    ensure!(
        (1..=allowed.len()).contains(&each),
        "a service can have 1 to {} cores here, not {each}",
        allowed.len()
    );
    let mut from_the_top = allowed.into_iter().rev().cycle();
    Ok(std::array::from_fn(|_| from_the_top.by_ref().take(each).collect()))
}

fn remove_on_signal(traces: Arc<Mutex<Traces>>) -> Result<()> {
    const SIGNALS: [i32; 4] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT];
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let install = async {
        SIGNALS.iter().map(|number| signal(SignalKind::from_raw(*number))).collect::<Result<Vec<_>, _>>()
    };
    let mut signals = runtime.block_on(install)?;
    std::thread::spawn(move || {
        let (_, index, _) =
            runtime.block_on(select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))));
        // The lock is never given back, so nothing new can be started or written.
        let mut traces = lock(&traces);
        traces.remove();
        // SAFETY: ends the process as the signal would have, without CUDA's exit handlers, which would
        // wait for a running kernel.
        unsafe {
            libc::signal(SIGNALS[index], libc::SIG_DFL);
            libc::raise(SIGNALS[index]);
            libc::_exit(128 + SIGNALS[index]);
        }
    });
    Ok(())
}
