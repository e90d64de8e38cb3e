//! `forebay erase`.

use std::io::{self, BufRead, Read};

use anyhow::{Result, ensure};
use forebay_control::v1::EraseRequest;
use forebay_document::units::format_size;

use crate::client::Control;
use crate::output::{print_json, print_lines};

#[derive(clap::Args)]
pub struct Args {
    volume: String,
    /// Do not ask for confirmation
    #[arg(long)]
    yes: bool,
    /// Print what was erased as JSON
    #[arg(long, requires = "yes")]
    json: bool,
    #[command(flatten)]
    control: Control,
}

pub fn run(Args { volume, yes, json, control }: Args) -> Result<()> {
    let call = |dry_run, if_generation| {
        let request = EraseRequest { volume: volume.clone(), dry_run, if_generation };
        control.call(async |client| client.erase(request).await)
    };
    let found = call(true, None)?;
    if !json {
        print_lines([
            format!("Volume:    {volume}, {} of tenant {}", format_size(found.size_bytes), found.tenant),
            format!("Back end:  {}", found.backend),
        ])?;
    }
    if !yes {
        eprint!("No key will bring its data back. Type the volume's name to erase it: ");
        let mut answer = String::new();
        io::stdin().lock().take(256).read_line(&mut answer)?;
        ensure!(answer.trim() == volume, "nothing was erased; answer with the volume's name, or pass --yes");
    }
    let erased = call(false, Some(found.generation))?;
    match json {
        true => print_json(&erased),
        false => print_lines([format!(
            "Erased {volume}. Drop it from the document, or format it to use it again."
        )]),
    }
}
