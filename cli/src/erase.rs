//! `forebay erase`.

use anyhow::Result;
use forebay_control::v1::{EraseRequest, EraseResponse};
use forebay_document::units::format_size;

use crate::client::Control;
use crate::confirm::{Confirmation, Dialogue};

#[derive(clap::Args)]
pub struct Args {
    /// A GCM volume that is online
    volume: String,
    #[command(flatten)]
    confirmation: Confirmation,
    #[command(flatten)]
    control: Control,
}

pub fn run(Args { volume, confirmation, control }: Args) -> Result<()> {
    let call = |if_generation: Option<u64>| {
        let request =
            EraseRequest { volume: volume.clone(), dry_run: if_generation.is_none(), if_generation };
        control.call(async |client| client.erase(request).await)
    };
    let describe = |found: &EraseResponse| {
        let lines = vec![
            format!("Volume:    {volume}, {} of tenant {}", format_size(found.size_bytes), found.tenant),
            format!("Back end:  {}", found.backend),
        ];
        (found.generation, lines)
    };
    let dialogue = Dialogue {
        question: "No key will bring its data back. Type the volume's name to erase it".into(),
        answer: &volume,
        refusal: "nothing was erased; answer with the volume's name",
        success: format!("Erased {volume}. Drop it from the document, or format it to use it again."),
    };
    confirmation.run(call, describe, dialogue)
}
