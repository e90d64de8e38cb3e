//! `forebay takeover`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use forebay_control::v1::ApplyRequest;

use crate::apply;
use crate::client::Control;

#[derive(clap::Args)]
pub struct Args {
    /// The document, such as the dead service's export, or - for standard input
    file: PathBuf,
    /// Confirm that the old writer is powered off. If it still writes, data is destroyed
    #[arg(long)]
    force: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    control: Control,
}

pub fn run(Args { file, force, json, control }: Args) -> Result<()> {
    let request = ApplyRequest { take_over: true, dry_run: !force, ..forebay_service::read_document(&file)? };
    apply::report(&apply::send(&control, &file, request)?, !force, json)?;
    if !force {
        bail!("nothing fences the old writer, so make sure that it is powered off, and then pass --force");
    }
    Ok(())
}
