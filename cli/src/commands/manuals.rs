//! `forebay manuals`: man pages and shell completions for both programs, made from their help.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap_complete::{Generator, Shell};

#[derive(clap::Args)]
pub struct Args {
    /// The folder to write under, such as ~/.local/share or /usr/local/share
    folder: PathBuf,
}

pub fn run(Args { folder }: Args, programs: [clap::Command; 2]) -> Result<()> {
    let written = programs.into_iter().try_for_each(|program| write(program, &folder));
    written.with_context(|| format!("cannot write under {folder:?}"))
}

fn write(mut program: clap::Command, share: &Path) -> io::Result<()> {
    let folder = |name| fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    clap_mangen::generate_to(program.clone(), folder("man/man1")?)?;
    let name = program.get_name().to_owned();
    for (shell, place) in [
        (Shell::Bash, "bash-completion/completions"),
        (Shell::Zsh, "zsh/site-functions"),
        (Shell::Fish, "fish/vendor_completions.d"),
    ] {
        // Generating into a file would panic on a full disk.
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut program, &name, &mut script);
        fs::write(folder(place)?.join(shell.file_name(&name)), script)?;
    }
    Ok(())
}
