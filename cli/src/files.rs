//! `forebay files`: the catalogue of named files in a volume.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use forebay_catalogue::{Catalogue, Change, Disk, Error, File, Import};
use forebay_gpu_client::{HostVolume, Lanes, Launcher, Options};
use indicatif::ProgressBar;

use crate::client::Control;
use crate::copy::{CHUNK_BYTES, READ_ONLY_REMEDY};
use crate::deliver::{DRAFT_PREFIX, deliver, sync_folder};
use crate::{example, output};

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
    control: Control,
}

impl Target {
    fn open(&self, to_write: bool) -> Result<Arc<HostVolume>> {
        let options = Options::default().lanes(Lanes::Cpu);
        let (client, volume) = self.control.attach(self.tenant.as_deref(), &self.volume, options)?;
        ensure!(
            !to_write || !volume.is_read_only(),
            "volume {:?} is read-only for this tenant; {READ_ONLY_REMEDY}",
            volume.name()
        );
        Ok(Arc::new(HostVolume::new(Arc::new(Launcher::new(&client)?), volume)?))
    }
}

pub fn run(command: Command) -> Result<()> {
    let result = match command {
        Command::Put { target, path, name, erase_volume } => {
            put(&target, &path, name.as_deref(), erase_volume)
        }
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

fn begin(disk: Arc<HostVolume>, erase_volume: bool) -> Result<Change, Error> {
    let mut looks = 0;
    Change::begin(disk, erase_volume, || {
        looks += 1;
        if looks == 20 {
            eprintln!("forebay: waiting for another writer of the volume");
        }
        true
    })
}

fn put(target: &Target, path: &Path, name: Option<&str>, erase_volume: bool) -> Result<()> {
    let import = Import::scan(path, name)?;
    let mut change = begin(target.open(true)?, erase_volume).map_err(|error| match error {
        Error::Foreign(_) | Error::Damaged(_) => {
            anyhow!("{error}; --erase-volume starts a new one in its place")
        }
        error => error.into(),
    })?;
    let (name, count, size) = (import.name().to_owned(), import.file_count(), import.size_bytes());
    let bar = output::progress("storing", Some(size));
    import.write(&mut change, |len| {
        bar.inc(len);
        Ok(())
    })?;
    change.commit()?;
    drop(bar);
    let files = if count == 1 { "1 file".into() } else { format!("{count} files") };
    output::print_lines([format!("stored {name} in {}: {files}, {size} bytes", target.volume)])
}

fn list(target: &Target, name: Option<&str>, json: bool) -> Result<()> {
    let catalogue = Catalogue::read(&*target.open(false)?)?;
    let files = name.map_or_else(|| Ok(catalogue.files().collect()), |name| catalogue.find(name))?;
    if json {
        let describe = |File { name, offset, size_bytes, .. }: &File| serde_json::json!({ "name": name, "offset": offset, "size_bytes": size_bytes });
        return output::print_json(
            &serde_json::json!({ "files": files.into_iter().map(describe).collect::<Vec<_>>() }),
        );
    }
    let rows =
        files.iter().map(|file| [file.size_bytes.to_string(), file.offset.to_string(), file.name.clone()]);
    output::print_lines(output::table(["BYTES", "OFFSET", "NAME"], rows).into_iter().skip(1))
}

fn get(target: &Target, name: &str, path: Option<PathBuf>) -> Result<()> {
    let disk = target.open(false)?;
    let catalogue = Catalogue::read(&*disk)?;
    let files = catalogue.find(name)?;
    let last_part = name.rsplit('/').next().unwrap_or(name);
    let path = path.unwrap_or(last_part.into());
    let bar = output::progress("fetching", Some(files.iter().map(|file| file.size_bytes).sum()));
    if files[0].name == name {
        let path = if path != Path::new("-") && path.is_dir() { path.join(last_part) } else { path };
        return deliver(&path, |sink| {
            fetch(&disk, files[0], sink, &bar)?;
            Ok(Catalogue::read(&*disk)?.confirm(files)?)
        });
    }
    // The folder appears whole, under its name, or not at all.
    let unwritable = || format!("cannot write {path:?}");
    ensure!(
        path != Path::new("-"),
        "{name:?} is a folder, and only a file can go to standard output; name a new folder"
    );
    let vacant = fs::read_dir(&path).map_or(!path.exists(), |mut entries| entries.next().is_none());
    ensure!(vacant, "{path:?} exists; name a new or empty folder");
    let whole = std::path::absolute(&path).with_context(unwritable)?;
    let mut private = tempfile::Builder::new();
    private.prefix(DRAFT_PREFIX).permissions(fs::Permissions::from_mode(0o700));
    let parent = whole.parent().with_context(unwritable)?;
    let draft = private.tempdir_in(parent).with_context(unwritable)?;
    let mut folders = BTreeSet::new();
    for file in &files {
        let place = draft.path().join(&file.name[name.len() + 1..]);
        fs::create_dir_all(place.parent().with_context(unwritable)?).with_context(unwritable)?;
        let above = place.ancestors().skip(1).take_while(|folder| *folder != parent);
        folders.extend(above.map(Path::to_owned));
        let mut sink = fs::File::create_new(place).with_context(unwritable)?;
        fetch(&disk, file, &mut sink, &bar)?;
        sink.sync_all().with_context(unwritable)?;
    }
    Catalogue::read(&*disk)?.confirm(files)?;
    folders.iter().try_for_each(|folder| sync_folder(folder)).with_context(unwritable)?;
    fs::rename(draft.path(), &whole).with_context(unwritable)?;
    sync_folder(parent).with_context(unwritable)
}

fn fetch(disk: &HostVolume, file: &File, sink: &mut dyn Write, bar: &ProgressBar) -> Result<()> {
    let mut chunk = vec![0; file.size_bytes.min(CHUNK_BYTES as u64) as usize];
    for start in (0..file.size_bytes).step_by(CHUNK_BYTES) {
        let chunk = &mut chunk[..(file.size_bytes - start).min(CHUNK_BYTES as u64) as usize];
        disk.read(file.offset + start, chunk)?;
        sink.write_all(chunk).with_context(|| format!("cannot write {:?}", file.name))?;
        bar.inc(chunk.len() as u64);
    }
    sink.flush().with_context(|| format!("cannot write {:?}", file.name))
}

fn remove(target: &Target, names: &[String]) -> Result<()> {
    let disk = target.open(true)?;
    let catalogue = Catalogue::read(&*disk)?;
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
