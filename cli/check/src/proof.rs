//! Proofs by reading through a running service. Each gives what it has shown.

use std::collections::HashSet;
use std::time::Duration;

use forebay_admin::{Control, describe};
use forebay_catalogue::Disk;
use forebay_gpu_client::{Client, DataPath, Options};
use forebay_load::{Load, UNWATCHED, Work, measure};
use indicatif::BinaryBytes;

/// The size of the pieces of plaintext that are looked for in storage.
const SECTOR_BYTES: usize = 512;
const CHUNK_BYTES: usize = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Control(#[from] forebay_admin::Error),
    #[error(transparent)]
    Client(#[from] forebay_gpu_client::Error),
    #[error(transparent)]
    Load(#[from] forebay_load::Error),
    #[error(transparent)]
    Read(#[from] std::io::Error),
    #[error("no volume is online to read from; apply a document that has one, or see `forebay status`")]
    NoVolume,
    #[error("reads complete, but their data does not arrive or keeps changing")]
    NotDelivered,
    #[error("the direct and the staged path read different bytes")]
    DataPathsDiffer,
    #[error("the storage target holds plaintext")]
    Plaintext,
    #[error("the storage target holds only {0} bytes")]
    NotStored(usize),
}

/// Reads the start of a volume once, and then at random from many threads, checking every byte. Where the
/// data path is direct, a staged one reads the same bytes, so that each checks the other.
pub fn prove_data_path(
    control: &Control,
    tenant: Option<&str>,
    volume: Option<String>,
    options: Options,
) -> Result<String, Error> {
    let name = volume.map_or_else(|| first_online_volume(control, tenant, options.clone()), Ok)?;
    let (client, volume) = control.attach(tenant, &name, options.clone())?;
    let span = volume.size_bytes().min(4 << 20);
    // A byte that did not arrive would keep the filler that the buffer held before.
    forebay_load::wait_for_store(control, &name)?;
    let read = |client: &Client, filler| {
        let mut bytes = vec![filler; span as usize];
        let mut buffer = client.alloc(span as usize)?;
        buffer.upload(0, &bytes)?;
        client.read(&volume, 0, &mut buffer, ..)?;
        buffer.download(0, &mut bytes).map(|()| bytes)
    };
    let bytes = read(&client, 0x55)?;
    if read(&client, 0xaa)? != bytes {
        return Err(Error::NotDelivered);
    }
    let mut remarks = String::new();
    if client.data_path() == DataPath::Direct {
        match control.attach(tenant, &name, options.path(DataPath::Staged)) {
            Err(error) => remarks += &format!(", with no staged path to compare ({error})"),
            Ok((staged, _)) if read(&staged, 0)? == bytes => remarks += ", and the staged path read the same",
            Ok(_) => return Err(Error::DataPathsDiffer),
        }
    }
    if bytes.iter().all(|byte| *byte == 0) {
        remarks += " (they are all zeros, which proves less than data would)";
    }
    let mut load = Load::new(&client, &volume, span, volume.block_size().into())?;
    load.record_checksums(UNWATCHED)?;
    let threads = load.threads().min(1024);
    let reads = measure(&mut load, control, Work::Reads, threads, Duration::from_millis(500))?.operations;
    Ok(format!(
        "{}; {}: {reads} random reads of the first {span} bytes of {name} matched a first reading{remarks}",
        describe::data_path(&client),
        describe::lanes(&client),
    ))
}

fn first_online_volume(control: &Control, tenant: Option<&str>, options: Options) -> Result<String, Error> {
    let name = match tenant {
        None => control.status()?.volumes.into_iter().find(|it| it.size_bytes > 0).map(|it| it.name),
        Some(tenant) => {
            let volumes = control.attach_as(tenant, options)?.volumes()?;
            volumes.iter().find(|it| it.size_bytes() > 0).map(|it| it.name().into())
        }
    };
    name.ok_or(Error::NoVolume)
}

/// Reads all of `stored`, which is a storage target's view of an encrypted volume, and looks in it for the
/// `plaintext` that was written to that volume.
pub fn prove_encryption(stored: impl Disk, mut plaintext: Vec<u8>) -> Result<String, Error> {
    let has_data = |sector: &&[u8]| sector.iter().any(|byte| *byte != 0);
    plaintext.resize(plaintext.len().next_multiple_of(SECTOR_BYTES), 0);
    let sectors: HashSet<_> = plaintext.chunks(SECTOR_BYTES).filter(has_data).collect();
    let mut written = 0;
    let mut chunk = vec![0; CHUNK_BYTES];
    for offset in (0..stored.size_bytes()).step_by(CHUNK_BYTES) {
        chunk.truncate((stored.size_bytes() - offset) as usize);
        stored.read(offset, &mut chunk)?;
        if chunk.chunks(SECTOR_BYTES).filter(has_data).any(|it| sectors.contains(it)) {
            return Err(Error::Plaintext);
        }
        written += SECTOR_BYTES * chunk.chunks(SECTOR_BYTES).filter(has_data).count();
    }
    if written < plaintext.len() {
        return Err(Error::NotStored(written));
    }
    let written = BinaryBytes(written as u64);
    Ok(format!("none of the file's {SECTOR_BYTES}-byte pieces is among the {written} that the target holds"))
}
