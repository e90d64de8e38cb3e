//! `forebay takeover`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use forebay_control::v1::ApplyRequest;

use crate::apply;
use crate::client::Control;

#[derive(clap::Args)]
pub struct Args {
    /// The document, such as the dead service's export, or - for standard input
    file: PathBuf,
    /// Also take volumes whose old writer no reservation can fence. If it still writes, data is destroyed
    #[arg(long)]
    force: bool,
    /// Show what would be taken from whom, but change nothing
    #[arg(long)]
    dry_run: bool,
    /// Let the change destroy, replace or hand over this volume's data; may be repeated
    #[arg(long, value_name = "VOLUME")]
    confirm: Vec<String>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    control: Control,
}

pub fn run(Args { file, force, dry_run, confirm, json, control }: Args) -> Result<()> {
    let request =
        ApplyRequest { take_over: true, force, dry_run, confirm, ..forebay_service::read_document(&file)? };
    let reply = apply::send(&control, &file, request)?;
    apply::report(&reply, dry_run, json)?;
    if !dry_run {
        let waiting = control.status()?.volumes.into_iter().filter(|volume| volume.state != "online");
        let names: Vec<_> = waiting.map(|volume| volume.name).collect();
        ensure!(
            names.is_empty(),
            "the document is applied, but {names:?} are not online; mend what `forebay status` names, and run this again"
        );
    }
    Ok(())
}
