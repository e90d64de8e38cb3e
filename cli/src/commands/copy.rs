//! `forebay put` and `get`: raw bytes between a file and a volume, through the rings.

use std::path::PathBuf;

use anyhow::Result;
use forebay_catalogue::Disk;
use forebay_transfer::{Access, Fetch, Source};
use forebay_units::parse_size;

use crate::flags::ControlFlags;
use crate::output::{print_lines, progress};

#[derive(clap::Args)]
struct Common {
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
    control: ControlFlags,
}

#[derive(clap::Args)]
pub struct PutArgs {
    #[command(flatten)]
    common: Common,
    /// First make the whole volume blank, also if it holds files or a cache, which are lost
    #[arg(long)]
    erase_volume: bool,
}

#[derive(clap::Args)]
pub struct GetArgs {
    #[command(flatten)]
    common: Common,
    /// How much to copy [default: up to the volume's end]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    length: Option<u64>,
}

pub fn put(PutArgs { common, erase_volume }: PutArgs) -> Result<()> {
    let Common { volume, file, offset, tenant, control } = common;
    let source = Source::open(&file)?;
    let disk = forebay_transfer::open(&control.service()?, tenant.as_deref(), &volume, Access::Write)?;
    let on_copied = progress("storing", source.len_bytes);
    let stored = forebay_transfer::put(&disk, offset, source, erase_volume, on_copied)?;
    print_lines([format!("stored {stored} bytes in {volume} at offset {offset}")])
}

pub fn get(GetArgs { common, length }: GetArgs) -> Result<()> {
    let Common { volume, file, offset, tenant, control } = common;
    let disk = forebay_transfer::open(&control.service()?, tenant.as_deref(), &volume, Access::Read)?;
    let length = length.unwrap_or(disk.size_bytes().saturating_sub(offset));
    Ok(Fetch { disk: &disk, on_copied: &progress("fetching", Some(length)) }.bytes(offset, length, &file)?)
}
