//! `forebay format`.

use anyhow::Result;
use forebay_control::v1::{FormatRequest, FormatResponse};
use forebay_document::units::format_size;
use indicatif::HumanBytes;

use crate::client::Control;
use crate::confirm::{Confirmation, Dialogue};

#[derive(clap::Args)]
pub struct Args {
    /// A volume that `forebay status` shows as unformatted
    volume: String,
    #[command(flatten)]
    confirmation: Confirmation,
    #[command(flatten)]
    control: Control,
}

pub fn run(Args { volume, confirmation, control }: Args) -> Result<()> {
    let call = |if_generation: Option<u64>| {
        let request =
            FormatRequest { volume: volume.clone(), dry_run: if_generation.is_none(), if_generation };
        control.call(async |client| client.format(request).await)
    };
    let describe = |found: &FormatResponse| {
        let lines = vec![
            format!("Volume:    {volume}"),
            format!("Back end:  {}", found.backend),
            format!(
                "Extent:    {} from offset {}",
                HumanBytes(found.length_bytes),
                format_size(found.offset_bytes)
            ),
            format!("Contents:  {}", found.contents),
        ];
        (found.generation, lines)
    };
    let dialogue = Dialogue {
        question: format!("Formatting makes what is there unreadable. Type yes to format {volume}"),
        answer: "yes",
        refusal: "nothing was formatted; answer yes",
        success: format!("Formatted {volume}; it is online."),
    };
    confirmation.run(call, describe, dialogue)
}
