//! The process: start, signals and shutdown. Runs Tokio on the main thread.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use clap::Parser;
use forebay_control::v1::ApplyRequest;
use forebay_document::MAX_DOCUMENT_BYTES;
use forebay_reactor::Threads;
use futures_util::future::join_all;
use rustix::process::{DumpableBehavior, Resource, Rlimit, getrlimit, set_dumpable_behavior, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing_subscriber::EnvFilter;

use crate::access::caller::Caller;
use crate::connections::listeners::Doors;
use crate::connections::tls::{self, Tls};
use crate::daemon::options::LogFormat;
use crate::daemon::systemd;
use crate::reconcile as apply;
use crate::secrets::hosts as secrets;
use crate::state::crash;
use crate::state::saved::StateDir;
use crate::volumes::{monitor, opener};
use crate::{Options, Service, attach};

/// A back end that is unreachable can hold a flush for longer than a service manager will wait.
// limit: daemon.drain-limit
const DRAIN_LIMIT: Duration = Duration::from_secs(60);

/// How long a start waits for the keys and targets that its document brings, and then for volumes to open.
const APPLY_PATIENCE: Duration = Duration::from_secs(1);
// limit: daemon.start-patience
const START_PATIENCE: Duration = Duration::from_millis(1500);

/// `forebayd`.
pub fn main() -> ExitCode {
    let Err(error) = run(Options::parse()) else { return ExitCode::SUCCESS };
    eprintln!("forebayd: {error:#}");
    ExitCode::FAILURE
}

/// Serves until SIGTERM or SIGINT. It fails if the start is refused, or if the last flush fails.
pub fn run(options: Options) -> Result<()> {
    let (cores, (sockets, ports)) = (options.cores()?, options.control()?);
    let tls = options.tls.files().map(Tls::load).transpose()?;
    let context = |path: &Path| format!("{path:?} is refused");
    let request = options.apply.as_deref().map(read_document).transpose()?;
    let request = request.map(|request| ApplyRequest { confirm: options.confirm, ..request });
    start_logging(options.log_format);
    systemd::abort_on_panic();
    // A core file would hold keys and plaintext. Unlike RLIMIT_CORE, this also stops a dump to a pipe.
    set_dumpable_behavior(DumpableBehavior::NotDumpable).context("cannot turn core dumps off")?;
    let limit = getrlimit(Resource::Nofile).maximum;
    // Every connection and backing file takes a descriptor. Failing to get more is no reason to stop.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit });

    let state_dir = StateDir::lock(&options.state_dir)?;
    let state = state_dir.load()?;
    let threads = Threads::start(&cores, options.idle_poll).context("cannot start the reactors")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (path, reactors) = (sockets[0].clone(), threads.handles().clone());
    let _context = runtime.enter();
    let service = Service::new(state_dir, state, options.host_nqn, path, cores, reactors);
    let result = runtime.block_on(async {
        let mut signals = Signals::install()?;
        if let Some(address) = options.rdma_link {
            attach::rdma::listen(&service, address)
                .with_context(|| format!("cannot offer --rdma-link {address}"))?;
        }
        if let Some((tls, loaded)) = tls {
            service.tls.get_or_init(|| tls);
            tokio::spawn(tls::follow(service.clone(), loaded, signal(SignalKind::hangup())?));
        }
        service.tenant_sockets.control_sockets.get_or_init(|| sockets.clone());
        let doors = Doors::claim(sockets, &ports, options.metrics.as_ref()).await?;
        let crashed = crash::note_start(&service).await?;
        let started = tokio::time::Instant::from_std(service.started);
        match request.zip(options.apply) {
            Some((request, path)) => {
                let applied =
                    apply::apply(&service, &Caller::own(), request, Some(started + APPLY_PATIENCE)).await;
                if applied.is_err() && !crashed {
                    crash::note_stop(&service);
                }
                applied
                    .with_context(|| context(&path))?
                    .warnings
                    .iter()
                    .for_each(|it| tracing::warn!("{it}"));
            }
            None => apply::resume(&service, started + APPLY_PATIENCE).await?,
        }
        tokio::spawn(opener::run(service.clone()));
        let _ = tokio::time::timeout_at(started + START_PATIENCE, opener::all_tried(&service)).await;
        let served = serve(&service, doors, &mut signals).await;
        let drained = tokio::select! {
            drained = drain(&service) => drained,
            () = signals.next() => Err(anyhow!("stopped by a second signal; unflushed writes may be lost")),
            () = tokio::time::sleep(DRAIN_LIMIT) => {
                Err(anyhow!("the volumes did not drain within {DRAIN_LIMIT:?}; unflushed writes may be lost"))
            }
        };
        served.and(drained)
    });
    // A thread that is stuck on a dead file system must not keep the process alive.
    runtime.shutdown_background();
    result
}

/// The request that applies the file at `path`, or standard input for `-`.
pub fn read_document(path: &Path) -> Result<ApplyRequest> {
    let read = || {
        let source: Box<dyn Read> =
            if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let mut document = Vec::new();
        // One byte more than the limit, for the parser to refuse.
        source.take(MAX_DOCUMENT_BYTES as u64 + 1).read_to_end(&mut document)?;
        // A pipe lies in no folder of the user's. A link's own folder counts, not that of its target.
        let is_stream = path == "-" || !path.is_file() || path.starts_with("/dev/stdin");
        let folder = path.parent().filter(|folder| !is_stream && !folder.as_os_str().is_empty());
        io::Result::Ok((document, folder.unwrap_or(Path::new(".")).canonicalize()?))
    };
    let (document, folder) = read().with_context(|| format!("cannot read {path:?}"))?;
    let folder =
        folder.into_os_string().into_string().map_err(|folder| anyhow!("{folder:?} is not UTF-8"))?;
    Ok(ApplyRequest { document, folder, ..ApplyRequest::default() })
}

fn start_logging(format: LogFormat) {
    let filter = EnvFilter::try_from_env("FOREBAY_LOG").unwrap_or_else(|_| EnvFilter::new("info"));
    let logger = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(io::stderr);
    // Reporting a closed stderr, on stderr, would panic.
    let logger = logger.log_internal_errors(false);
    match format {
        LogFormat::Text => logger.with_ansi(io::stderr().is_terminal()).init(),
        LogFormat::Json => logger.json().flatten_event(true).init(),
    }
}

struct Signals([Signal; 2]);

impl Signals {
    fn install() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// The sockets exist for just as long as this runs.
async fn serve(service: &Arc<Service>, doors: Doors, signals: &mut Signals) -> Result<()> {
    let _open = doors.open(service).await?;
    tokio::spawn(monitor::run(service.clone()));
    tokio::spawn(crate::maintenance::rekeying::run(service.clone()));
    tokio::spawn(secrets::retry(service.clone()));
    tracing::info!(control = ?service.control_path(), cores = ?service.cores, "ready");
    systemd::ready(service.reactors());
    signals.next().await;
    systemd::stopping();
    tracing::info!("stopping");
    Ok(())
}

/// Hosts are cut off first, so that they wait to reconnect rather than see their volumes fail.
async fn drain(service: &Service) -> Result<()> {
    service.turn().await?.stop();
    tokio::join!(service.listeners.shut_down(), service.attachments.shut_down());
    // A volume that has been dropped may still be closing, under its lock.
    let mut names: BTreeSet<_> = service.volumes.locks.names().into_iter().collect();
    names.extend(service.live().volumes.keys().cloned());
    let close = async |name: String| {
        let _lock = service.volumes.locks.lock(&name).await;
        match service.live().volumes.get(&name) {
            Some(slot) => slot.retire(service).await,
            None => Ok(()),
        }
    };
    if let Some(error) = join_all(names.into_iter().map(close)).await.into_iter().find_map(Result::err) {
        bail!("a volume could not be flushed: {error}");
    }
    crash::note_stop(service);
    Ok(())
}
