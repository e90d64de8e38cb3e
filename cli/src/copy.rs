//! `forebay put` and `get`: raw bytes between a file and a volume, through the rings.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use forebay_document::units::parse_size;
use forebay_gpu_client::{Client, Lanes, Options, Volume};

use crate::client::Control;
use crate::deliver::deliver;
use crate::output;

pub const CHUNK_BYTES: usize = 16 << 20;
pub const READ_ONLY_REMEDY: &str = "only its owner may write, and only without `read_only` in the document";

#[derive(clap::Args)]
pub struct PutArgs {
    /// The volume's name; `forebay status` lists them
    volume: String,
    /// The file, or - for standard input or output
    file: PathBuf,
    /// Where in the volume to start; it need not be aligned
    #[arg(long, value_name = "SIZE", default_value = "0", value_parser = parse_size)]
    offset: u64,
    /// The tenant to attach as [default: the volume's owner]
    #[arg(long)]
    tenant: Option<String>,
    #[command(flatten)]
    control: Control,
}

#[derive(clap::Args)]
pub struct GetArgs {
    #[command(flatten)]
    common: PutArgs,
    /// How much to copy [default: up to the volume's end]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    length: Option<u64>,
}

impl PutArgs {
    /// The bytes start and end in host memory, so a GPU would only be a detour.
    fn attach(&self) -> Result<(Client, Volume)> {
        self.control.attach(self.tenant.as_deref(), &self.volume, Options::default().lanes(Lanes::Cpu))
    }

    fn check_fit(&self, volume: &Volume, len_bytes: u64) -> Result<()> {
        let (offset, size) = (self.offset, volume.size_bytes());
        ensure!(
            offset.checked_add(len_bytes).is_some_and(|end| end <= size),
            "{len_bytes} bytes at offset {offset} do not fit in volume {:?}, which has {size}; copy less, \
             lower --offset, or raise the volume's `size` and apply",
            volume.name()
        );
        Ok(())
    }
}

pub fn put(args: PutArgs) -> Result<()> {
    let unreadable = || format!("cannot read {:?}", args.file);
    let mut file = match args.file == Path::new("-") {
        true => io::stdin().as_fd().try_clone_to_owned().map(File::from),
        false => File::open(&args.file),
    }
    .with_context(unreadable)?;
    let is_folder = file.metadata().is_ok_and(|found| found.is_dir());
    ensure!(!is_folder, "{:?} is a folder; `forebay files put` stores those", args.file);
    let size = file.metadata().ok().filter(fs::Metadata::is_file).map(|found| found.len());
    let known_len = size.map(|size| size.saturating_sub(file.stream_position().unwrap_or(0)));
    let (client, volume) = args.attach()?;
    ensure!(
        !volume.is_read_only(),
        "volume {:?} is read-only for this tenant; {READ_ONLY_REMEDY}",
        volume.name()
    );
    args.check_fit(&volume, known_len.unwrap_or(0))?;

    let bar = output::progress("storing", known_len);
    let (mut buffer, mut chunk, mut stored) =
        (client.alloc(CHUNK_BYTES)?, Vec::with_capacity(CHUNK_BYTES), 0);
    let mut copy = || loop {
        chunk.clear();
        let len = (&mut file).take(CHUNK_BYTES as u64).read_to_end(&mut chunk).with_context(unreadable)?;
        if len == 0 {
            return anyhow::Ok(());
        }
        args.check_fit(&volume, stored + len as u64)?;
        buffer.upload(0, &chunk)?;
        client.write(&volume, args.offset + stored, &buffer, ..len)?;
        stored += len as u64;
        bar.set_position(stored);
    };
    let (copied, flushed) = (copy(), client.flush(&volume));
    drop(bar);
    copied.with_context(|| format!("stopped after {stored} bytes"))?;
    flushed?;
    output::print_lines([format!("stored {stored} bytes in {} at offset {}", volume.name(), args.offset)])
}

pub fn get(GetArgs { common: args, length }: GetArgs) -> Result<()> {
    let (client, volume) = args.attach()?;
    let length = length.unwrap_or(volume.size_bytes().saturating_sub(args.offset));
    args.check_fit(&volume, length)?;
    let unwritable = || format!("cannot write {:?}", args.file);
    deliver(&args.file, |sink| {
        let bar = output::progress("fetching", Some(length));
        let (mut buffer, mut chunk) = (client.alloc(CHUNK_BYTES)?, vec![0; CHUNK_BYTES]);
        for start in (0..length).step_by(CHUNK_BYTES) {
            let len = (length - start).min(CHUNK_BYTES as u64) as usize;
            client.read(&volume, args.offset + start, &mut buffer, ..len)?;
            buffer.download(0, &mut chunk[..len])?;
            sink.write_all(&chunk[..len]).with_context(unwritable)?;
            bar.inc(len as u64);
        }
        sink.flush().with_context(unwritable)
    })
}
