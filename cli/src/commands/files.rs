//! `forebay files`: the catalogue of named files in a volume.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use forebay_catalogue::{Catalogue, Change, Error, File, Import};
use forebay_gpu_client::HostVolume;
use forebay_transfer::{Access, Fetch};
use serde_json::json;

use crate::flags::{ControlFlags, example};
use crate::output::{self, row};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Store a file or a folder, which replaces the one of its name all at once
    #[command(after_help = example("files put corpus hello.txt", "docs/operations.md#commands"))]
    Put {
        #[command(flatten)]
        target: Target,
        /// The file or folder to store; symbolic links are followed
        path: PathBuf,
        /// Its name in the volume [default: the last part of PATH]
        #[arg(long)]
        name: Option<String>,
        /// Start a catalogue even though the volume holds other data, which is lost
        #[arg(long)]
        erase_volume: bool,
    },
    /// List the files, or those of one folder
    #[command(after_help = example("files ls corpus", "docs/operations.md#commands"))]
    Ls {
        #[command(flatten)]
        target: Target,
        /// A file or folder in the volume [default: all]
        name: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Fetch a file or a folder
    #[command(after_help = example("files get corpus hello.txt copy.txt", "docs/operations.md#commands"))]
    Get {
        #[command(flatten)]
        target: Target,
        /// Its name in the volume; `forebay files ls` lists them
        name: String,
        /// What to create, or - for standard output [default: the last part of NAME]
        path: Option<PathBuf>,
    },
    /// Remove files and folders, all or none
    #[command(after_help = example("files rm corpus hello.txt", "docs/operations.md#commands"))]
    Rm {
        #[command(flatten)]
        target: Target,
        /// Their names in the volume
        #[arg(required = true)]
        names: Vec<String>,
    },
}

#[derive(clap::Args)]
pub struct Target {
    /// The volume's name; `forebay status` lists them
    volume: String,
    /// The tenant to attach as [default: the volume's owner]
    #[arg(long)]
    tenant: Option<String>,
    #[command(flatten)]
    control: ControlFlags,
}

impl Target {
    fn open(&self, access: Access) -> Result<HostVolume> {
        Ok(forebay_transfer::open(&self.control.service()?, self.tenant.as_deref(), &self.volume, access)?)
    }
}

pub fn run(command: Command) -> Result<()> {
    let result = match command {
        Command::Put { target, path, name, erase_volume } => put(&target, &path, name, erase_volume),
        Command::Ls { target, name, json } => list(&target, name.as_deref(), json),
        Command::Get { target, name, path } => get(&target, name.trim_end_matches('/'), path),
        Command::Rm { target, names } => remove(&target, &names),
    };
    result.map_err(|error| match error.downcast_ref() {
        Some(Error::Foreign(_)) => anyhow!("{error}; `forebay get` reads its raw bytes"),
        Some(Error::NotFound(volume, _)) => anyhow!("{error}; `forebay files ls {volume}` lists them"),
        _ => error,
    })
}

fn begin(disk: HostVolume, erase_volume: bool) -> Result<Change, Error> {
    let mut looks = 0;
    Change::begin(Arc::new(disk), erase_volume, || {
        looks += 1;
        if looks == 20 {
            eprintln!("forebay: waiting for another writer of the volume");
        }
        true
    })
}

fn put(target: &Target, path: &Path, name: Option<String>, erase_volume: bool) -> Result<()> {
    let import = Import::scan(path, name.as_deref())?;
    let mut change = begin(target.open(Access::Write)?, erase_volume).map_err(|error| match error {
        Error::Foreign(_) | Error::Damaged(_) => {
            anyhow!("{error}; --erase-volume starts a new one in its place")
        }
        error => error.into(),
    })?;
    let size = import.size_bytes();
    let count = import.file_count();
    let files = if count == 1 { "1 file".into() } else { format!("{count} files") };
    let summary = format!("stored {} in {}: {files}, {size} bytes", import.name(), target.volume);
    let on_copied = output::progress("storing", Some(size));
    import.write(&mut change, move |len| {
        on_copied(len);
        Ok(())
    })?;
    change.commit()?;
    output::print_lines([summary])
}

fn list(target: &Target, name: Option<&str>, json: bool) -> Result<()> {
    let catalogue = Catalogue::read(&target.open(Access::Read)?)?;
    let files = name.map_or_else(|| Ok(catalogue.files().collect()), |name| catalogue.find(name))?;
    if json {
        let entry = |it: &&File| json!({ "name": it.name, "offset": it.offset, "size_bytes": it.size_bytes });
        return output::print_json(&json!({ "files": files.iter().map(entry).collect::<Vec<_>>() }));
    }
    let rows = files.iter().map(|file| row![file.size_bytes, file.offset, file.name]);
    output::print_lines(output::table(["BYTES", "OFFSET", "NAME"], rows).into_iter().skip(1))
}

fn get(target: &Target, name: &str, path: Option<PathBuf>) -> Result<()> {
    let disk = target.open(Access::Read)?;
    let catalogue = Catalogue::read(&disk)?;
    let files = catalogue.find(name)?;
    let on_copied = output::progress("fetching", Some(files.iter().map(|file| file.size_bytes).sum()));
    Ok(Fetch { disk: &disk, on_copied: &on_copied }.files(name, &files, path.as_deref())?)
}

fn remove(target: &Target, names: &[String]) -> Result<()> {
    let disk = target.open(Access::Write)?;
    let catalogue = Catalogue::read(&disk)?;
    names.iter().try_for_each(|name| catalogue.find(name).map(drop))?;
    let mut change = begin(disk, false)?;
    for name in names {
        // An earlier name may have covered this one.
        match change.remove(name) {
            Ok(()) | Err(Error::NotFound(..)) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(change.commit()?)
}
