//! `forebay export`.

use anyhow::Result;
use forebay_control::v1::ExportRequest;

use crate::client::Control;
use crate::output::{print, print_json};

#[derive(clap::Args)]
pub struct Args {
    /// Print the document and its generation as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    control: Control,
}

pub fn run(args: Args) -> Result<()> {
    let reply = args.control.call(async |client| client.export(ExportRequest {}).await)?;
    if args.json { print_json(&reply) } else { print(&reply.document) }
}
