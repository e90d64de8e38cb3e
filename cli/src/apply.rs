//! `forebay apply`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use forebay_control::v1::{ApplyRequest, ApplyResponse};
use tonic::Code;

use crate::client::{Control, Refusal};
use crate::output::{print_json, print_lines, printable, waiting};

#[derive(clap::Args)]
pub struct Args {
    /// The document, or - for standard input
    file: PathBuf,
    /// Check the document and show the difference, but change nothing
    #[arg(long)]
    dry_run: bool,
    /// Refuse unless the service is at this generation, which `status` shows
    #[arg(long, value_name = "N")]
    if_generation: Option<u64>,
    /// Let the change destroy, replace or hand over this volume's data; may be repeated
    #[arg(long, value_name = "VOLUME")]
    confirm: Vec<String>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    control: Control,
}

pub fn run(Args { file, dry_run, if_generation, confirm, json, control }: Args) -> Result<()> {
    let request = ApplyRequest { dry_run, if_generation, confirm, ..forebay_service::read_document(&file)? };
    report(&send(&control, &file, request)?, dry_run, json)
}

pub fn send(control: &Control, file: &Path, request: ApplyRequest) -> Result<ApplyResponse> {
    let call = || control.call(async |client| client.apply(request).await);
    waiting("fetching keys and opening back ends", call).map_err(|error| match error.downcast_ref() {
        Some(Refusal(status)) if status.code() == Code::InvalidArgument => {
            error.context(format!("{file:?} is refused"))
        }
        _ => error,
    })
}

pub fn report(reply: &ApplyResponse, dry_run: bool, json: bool) -> Result<()> {
    if json {
        return print_json(reply);
    }
    let mut lines = Vec::new();
    for change in &reply.changes {
        lines.push(format!("{} {} {}", change.action, change.kind, change.name));
        lines.extend(change.details.iter().map(|detail| format!("    {detail}")));
    }
    lines.extend(
        reply.taken_from.iter().map(|(name, writer)| format!("take volume {name} over from {writer:?}")),
    );
    lines.push(match (lines.is_empty(), dry_run) {
        (true, _) => "No changes.".into(),
        (false, true) => "This was a dry run: nothing was changed.".into(),
        (false, false) => format!("Applied as generation {}.", reply.generation),
    });
    reply.warnings.iter().for_each(|warning| eprintln!("warning: {}", printable(warning)));
    print_lines(lines)
}
