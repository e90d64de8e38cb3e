//! `forebay rotate`.

use anyhow::{Context, Result, anyhow};
use forebay_control::v1::RotateRequest;

use crate::client::Control;
use crate::output::{print_json, print_lines};

#[derive(clap::Args)]
pub struct Args {
    /// A GCM volume that is online
    volume: String,
    /// Where the service finds the new key; `forebay key new` makes one
    #[arg(long, value_name = "file:PATH|exec:COMMAND")]
    key: String,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    control: Control,
}

pub fn run(Args { volume, key, json, control }: Args) -> Result<()> {
    let folder = std::env::current_dir().context("cannot find the current folder")?;
    let folder =
        folder.into_os_string().into_string().map_err(|folder| anyhow!("{folder:?} is not UTF-8"))?;
    let request = RotateRequest { volume: volume.clone(), key, folder };
    let reply = control.call(async |client| client.rotate(request).await)?;
    if json {
        return print_json(&reply);
    }
    print_lines([
        format!("Volume {volume} now opens only with {}.", reply.key),
        "Put that in your documents, also in those of services that read the volume.".into(),
    ])
}
