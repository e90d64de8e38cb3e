//! `forebay format`.

use std::io::{self, BufRead, Read};

use anyhow::{Result, ensure};
use forebay_control::v1::FormatRequest;
use forebay_document::units::format_size;
use indicatif::HumanBytes;

use crate::client::Control;
use crate::output::{print_json, print_lines, printable};

#[derive(clap::Args)]
pub struct Args {
    volume: String,
    /// Do not ask for confirmation
    #[arg(long, short)]
    yes: bool,
    /// Print what was formatted as JSON
    #[arg(long, requires = "yes")]
    json: bool,
    #[command(flatten)]
    control: Control,
}

pub fn run(Args { volume, yes, json, control }: Args) -> Result<()> {
    let call = |dry_run, if_generation| {
        let request = FormatRequest { volume: volume.clone(), dry_run, if_generation };
        control.call(async |client| client.format(request).await)
    };
    let found = call(true, None)?;
    if !json {
        print_lines([
            format!("Volume:    {volume}"),
            format!("Back end:  {}", found.backend),
            format!(
                "Extent:    {} from offset {}",
                HumanBytes(found.length_bytes),
                format_size(found.offset_bytes)
            ),
            format!("Contents:  {}", found.contents),
        ])?;
    }
    if !yes {
        eprint!("Formatting makes what is there unreadable. Type yes to format {}: ", printable(&volume));
        let mut answer = String::new();
        io::stdin().lock().take(64).read_line(&mut answer)?;
        ensure!(
            answer.trim().eq_ignore_ascii_case("yes"),
            "nothing was formatted; answer yes, or pass --yes"
        );
    }
    let formatted = call(false, Some(found.generation))?;
    if json { print_json(&formatted) } else { print_lines([format!("Formatted {volume}; it is online.")]) }
}
