//! `forebay key`.

use std::path::PathBuf;

use anyhow::Result;
use forebay_cipher::Key;

use crate::flags::example;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write 64 random bytes in hex, with mode 0600, never over an existing file
    #[command(after_help = example("key new train.key", "docs/configuration.md#keys"))]
    New {
        /// Where to write it; a document names it as key = "file:FILE"
        file: PathBuf,
    },
}

pub fn run(Command::New { file }: Command) -> Result<()> {
    Key::generate().write_new_file(&file)?;
    eprintln!("Wrote a new key to {file:?}. Keep a copy: what it encrypts cannot be read without it.");
    Ok(())
}
