//! The service under test: a child process that runs `forebayd`'s own code, and the calls that control it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Parser, ValueEnum};
use forebay_control::Address;
use forebay_control::v1::control_service_client::ControlServiceClient;
use forebay_control::v1::{ActivityRequest, ApplyRequest, StatusRequest, StatusResponse};
use forebay_doubles::drive::Drive;
use rustix::process::{Signal, set_parent_process_death_signal};
use tempfile::TempDir;
use tokio::runtime::Runtime;
use tonic::transport::Channel;

/// The first argument of the child.
pub const CHILD: &str = "--as-service";
const PATIENCE: Duration = Duration::from_secs(30);

/// What `ram:` stands for. The modelled drive is a 2 GB/s FIFO followed by 100 µs of overlapping delay.
#[derive(Clone, Copy, ValueEnum)]
pub enum Ram {
    Itself,
    /// It keeps no data and so, like a drive with DMA, costs the reactor no copy.
    HollowDrive,
    Drive,
}

/// The child's `main`. Its arguments are [`CHILD`], a [`Ram`], and those of `forebayd`.
pub fn serve(mut args: impl Iterator<Item = OsString>) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let ram = args.next().unwrap_or_default();
    let drive = Drive::new(2_000_000_000, Duration::from_micros(100));
    match Ram::from_str(&ram.to_string_lossy(), false).map_err(|error| anyhow!(error))? {
        Ram::Itself => {}
        Ram::HollowDrive => forebay_service::wrap_ram(move |ram| drive.hollow(ram.geometry().size_bytes)),
        Ram::Drive => forebay_service::wrap_ram(move |ram| drive.over(ram)),
    }
    forebay_service::run(forebay_service::Options::parse_from(["forebayd".into()].into_iter().chain(args)))
}

struct Killed(Child);

impl Drop for Killed {
    fn drop(&mut self) {
        // Its data is of no further use.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub struct Service {
    control: ControlServiceClient<Channel>,
    runtime: Runtime,
    _child: Killed,
    pub address: String,
    pub folder: TempDir,
}

impl Service {
    /// Starts one with reactors that never sleep.
    pub fn start(cores: &[usize], ram: Ram) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let (state, log) = (folder.path().join("state"), folder.path().join("log"));
        let cores: Vec<_> = cores.iter().map(usize::to_string).collect();
        let mut command = Command::new(std::env::current_exe()?);
        command.args([CHILD, ram.to_possible_value().expect("none is skipped").get_name()]);
        command.args(["--idle-poll", "0", "--cores", &cores.join(","), "--state-dir"]).arg(&state);
        let mut child = Killed(command.stdin(Stdio::null()).stderr(File::create(&log)?).spawn()?);

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (address, started) = (Address::unix(state.join("control.sock"))?, Instant::now());
        let channel = loop {
            if let Ok(channel) = runtime.block_on(address.connect()) {
                break channel;
            }
            let is_starting = child.0.try_wait()?.is_none() && started.elapsed() < PATIENCE;
            ensure!(is_starting, "the service did not start: {}", fs::read_to_string(&log)?);
            std::thread::sleep(Duration::from_millis(10));
        };
        let control =
            ControlServiceClient::new(channel).max_decoding_message_size(forebay_control::MAX_MESSAGE_BYTES);
        Ok(Self {
            control,
            runtime,
            _child: child,
            address: text_of(address.path().expect("it is a socket"))?,
            folder,
        })
    }

    pub fn apply(&self, document: &str) -> Result<()> {
        let (document, folder) = (document.into(), text_of(self.folder.path())?);
        let request = ApplyRequest { document, folder, ..ApplyRequest::default() };
        let warnings = self.runtime.block_on(self.control.clone().apply(request))?.into_inner().warnings;
        ensure!(warnings.is_empty(), "the service warns: {}", warnings.join("; "));
        Ok(())
    }

    /// The window of the first pool, if a higher class was present at its last command.
    pub fn window_bytes(&self) -> Result<Option<u64>> {
        let activity = self.runtime.block_on(self.control.clone().activity(ActivityRequest::default()))?;
        Ok(activity.into_inner().pools.first().and_then(|pool| pool.window_bytes))
    }

    pub fn status(&self) -> Result<StatusResponse> {
        Ok(self.runtime.block_on(self.control.clone().status(StatusRequest::default()))?.into_inner())
    }
}

pub fn text_of(path: &Path) -> Result<String> {
    path.to_str().map(String::from).with_context(|| format!("{path:?} is not UTF-8"))
}
