//! `forebay check`.

mod machine;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use forebay_gpu_client::{Client, DataPath};

use crate::client::Control;
use crate::lanes::LaneOptions;
use crate::load::{Load, describe_lanes, describe_path};
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// With a service: the volume to read [default: the first that is online]
    #[arg(long)]
    volume: Option<String>,
    /// With a service: the tenant to attach as [default: the volume's owner]
    #[arg(long)]
    tenant: Option<String>,
    #[command(flatten)]
    lanes: LaneOptions,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    control: Control,
}

#[derive(serde::Serialize)]
pub struct Finding {
    pub topic: &'static str,
    pub found: String,
    /// What to do, if something is amiss.
    pub fix: Option<String>,
}

impl Finding {
    fn good(topic: &'static str, found: impl Into<String>) -> Self {
        Self { topic, found: found.into(), fix: None }
    }

    fn amiss(topic: &'static str, found: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { topic, found: found.into(), fix: Some(fix.into()) }
    }
}

/// What this machine has for these lanes, and its best path in words.
pub fn survey(lanes: &LaneOptions) -> (Vec<Finding>, String) {
    machine::survey((!lanes.cpu).then(|| lanes.gpu.unwrap_or(0)))
}

/// It fails only if a service was given and the read through it does.
pub fn run(args: Args) -> Result<()> {
    let (mut findings, best) = survey(&args.lanes);
    findings.push(Finding::good("best path", best));
    let wants_proof = args.volume.is_some() || args.tenant.is_some() || args.lanes.insists();
    let proof = (args.control.is_given() || wants_proof).then(|| prove(&args)).transpose();
    match &proof {
        Ok(Some(proof)) => findings.push(Finding::good("service", proof)),
        Ok(None) => {
            findings.push(Finding::good("service", "none was given; --control proves the path with a read"))
        }
        Err(error) => findings.push(Finding::amiss(
            "service",
            format!("{error:#}"),
            "the path is not proved; mend that, and check again",
        )),
    }
    if args.json {
        output::print_json(&findings)?;
    } else {
        let lines = |Finding { topic, found, fix }: &Finding| {
            let mark = if fix.is_some() { "!" } else { " " };
            [format!("{mark} {topic:14} {found}")]
                .into_iter()
                .chain(fix.as_ref().map(|fix| format!("{:16} -> {fix}", "")))
        };
        output::print_lines(findings.iter().flat_map(lines))?;
    }
    proof.map(drop)
}

/// Reads the start of a volume once, and then at random from many threads, checking every byte. Where the
/// path is direct, the first reading is staged, so that each path checks the other.
fn prove(args: &Args) -> Result<String> {
    let volume = match (&args.volume, &args.tenant) {
        (Some(volume), _) => Some(volume.clone()),
        (None, Some(tenant)) => {
            let volumes = args.control.attach_as(tenant, args.lanes.options())?.volumes()?;
            volumes.iter().find(|volume| volume.size_bytes() > 0).map(|volume| volume.name().into())
        }
        (None, None) => args
            .control
            .status()?
            .volumes
            .into_iter()
            .find(|volume| volume.size_bytes > 0)
            .map(|volume| volume.name),
    };
    let volume = volume.context(
        "no volume is online to read from; apply a document that has one, or see `forebay status`",
    )?;
    let attach = |options| args.control.attach(args.tenant.as_deref(), &volume, options);
    let (client, volume) = attach(args.lanes.options())?;
    let (span, unit) = (volume.size_bytes().min(4 << 20), volume.block_size().into());

    let read = |client: &Client, fill| {
        let (mut bytes, mut buffer) = (vec![fill; span as usize], client.alloc(span as usize)?);
        buffer.upload(0, &bytes)?;
        client.read(&volume, 0, &mut buffer, ..)?;
        buffer.download(0, &mut bytes).map(|()| bytes)
    };
    // A byte that did not arrive would keep what the buffer held before.
    let bytes = read(&client, 0x55)?;
    ensure!(
        read(&client, 0xaa)? == bytes,
        "reads complete, but their data does not arrive or keeps changing"
    );
    let compared = match (client.data_path() == DataPath::Direct)
        .then(|| attach(args.lanes.options().path(DataPath::Staged)))
    {
        None => String::new(),
        Some(Err(error)) => format!(", with no staged path to compare ({error})"),
        Some(Ok((staged, _))) => {
            ensure!(read(&staged, 0)? == bytes, "the direct and the staged path read different bytes");
            ", and the staged path read the same".into()
        }
    };
    let mut load = Load::new(&client, &volume, span, unit)?;
    load.survey()?;
    let run =
        load.measure(&args.control, false, load.default_threads().min(1024), Duration::from_millis(500))?;
    let blank = if bytes.iter().all(|byte| *byte == 0) {
        " (they are all zeros, which proves less than data would)"
    } else {
        ""
    };
    Ok(format!(
        "{}; {}: {} random reads of the first {span} bytes of {} matched a first reading{compared}{blank}",
        describe_path(&client),
        describe_lanes(&client),
        run.operations,
        volume.name()
    ))
}
