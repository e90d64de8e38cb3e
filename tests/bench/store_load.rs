//! The client of the benchmark's suite `store`: `store_load SOCKET VOLUME WORK NUMBER`. It prints its figures as JSON.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use forebay_catalogue::{Cache, Catalogue, Change, Disk, Identity, Key, OpenFiles};
use forebay_gpu_client::{Client, HostVolume, Lanes, Launcher, Options};

type Result<T> = std::result::Result<T, Box<dyn Error>>;
type Figures = Vec<(&'static str, f64)>;

const PROBES: u64 = 201;
const BATCH: u64 = 10_000;
const SAVE_BYTES: usize = 64 << 20;

fn median_micros(mut work: impl FnMut(u64) -> Result<()>) -> Result<f64> {
    let mut times = Vec::new();
    for probe in 0..PROBES {
        let started = Instant::now();
        work(probe)?;
        times.push(started.elapsed());
    }
    times.sort();
    Ok(times[times.len() / 2].as_secs_f64() * 1e6)
}

fn ensure(is_right: bool) -> Result<()> {
    if is_right { Ok(()) } else { Err("the store gave a wrong answer".into()) }
}

fn name_of(number: u64) -> String {
    format!("dataset/{:04}/sample-{number:08}.jpg", number / 1000)
}

/// The files are empty.
fn fill_files(disk: Arc<dyn Disk>, count: u64) -> Result<Figures> {
    for first in (0..count).step_by(BATCH as usize) {
        let mut change = Change::begin(disk.clone(), false)?;
        for (number, draft) in (first..).zip(change.create(&vec![0; BATCH.min(count - first) as usize])?) {
            change.link(&name_of(number), draft)?;
        }
        change.commit()?;
    }
    Ok(Vec::new())
}

fn save(disk: &Arc<dyn Disk>, name: &str, bytes: &[u8]) -> Result<()> {
    let mut change = Change::begin(disk.clone(), false)?;
    let draft = change.add(name, bytes.len() as u64)?;
    disk.write_objects(&[(draft, 0, bytes)])?;
    Ok(change.commit()?)
}

/// It replaces files of 4 KiB all over the store.
fn probe_files(disk: Arc<dyn Disk>, count: u64) -> Result<Figures> {
    let name = |probe| name_of(probe * count / PROBES);
    let commit = median_micros(|probe| save(&disk, &name(probe), &[probe as u8; 4096]))?;
    let lookup =
        median_micros(|probe| ensure(Catalogue::read_part(&*disk, &name(probe))?.files().count() == 1))?;
    let read = median_micros(|probe| {
        let files = OpenFiles::open(disk.clone(), &name(probe))?;
        let mut bytes = [0; 4096];
        disk.read_object(files[0].object(), 0, &mut bytes)?;
        ensure(bytes == [probe as u8; 4096])
    })?;
    Ok(vec![("Commit, µs", commit), ("Lookup, µs", lookup), ("Read, µs", read)])
}

fn open_cache(disk: &Arc<dyn Disk>, block_bytes: u64) -> Result<Cache> {
    Ok(Cache::open(disk.clone(), &Identity::new("bench", "", block_bytes), false)?)
}

fn keys_of(cache: &Cache, numbers: impl Iterator<Item = u64>) -> Vec<Key> {
    numbers.map(|number| cache.key(&number.to_le_bytes())).collect()
}

fn put(disk: &dyn Disk, cache: &Cache, keys: &[Key], bytes: &[u8]) -> Result<()> {
    let put = cache.put(keys)?;
    let parts: Vec<_> = put.drafts().iter().flatten().map(|draft| (*draft, 0, bytes)).collect();
    ensure(parts.len() == keys.len())?;
    if !bytes.is_empty() {
        disk.write_objects(&parts)?;
    }
    Ok(put.publish()?)
}

fn fill_values(disk: Arc<dyn Disk>, count: u64, bytes: &[u8]) -> Result<Figures> {
    let cache = open_cache(&disk, bytes.len() as u64)?;
    for first in (0..count).step_by(BATCH as usize) {
        put(&*disk, &cache, &keys_of(&cache, first..count.min(first + BATCH)), bytes)?;
    }
    cache.flush()?;
    Ok(Vec::new())
}

/// It looks up the empty values, and puts and gets new ones of 4 KiB.
fn probe_values(disk: Arc<dyn Disk>, count: u64) -> Result<Figures> {
    let empty = open_cache(&disk, 0)?;
    let prefix = |probe: u64| keys_of(&empty, (probe * (count - 1000) / PROBES..).take(1000));
    let prefixes: Vec<_> = (0..PROBES).map(prefix).collect();
    let lookup = median_micros(|probe| ensure(empty.lookup(&prefixes[probe as usize])? == 1000))?;
    let cache = open_cache(&disk, 4096)?;
    let first = cache.stored()?;
    let key = |probe| keys_of(&cache, [first + probe].into_iter());
    let commit = median_micros(|probe| put(&*disk, &cache, &key(probe), &[probe as u8; 4096]))?;
    let read = median_micros(|probe| {
        let mut bytes = [0; 4096];
        disk.read_object(cache.get(&key(probe))?.objects()[0], 0, &mut bytes)?;
        ensure(bytes == [probe as u8; 4096])
    })?;
    Ok(vec![("Commit, µs", commit), ("Lookup, µs", lookup), ("Read, µs", read)])
}

/// Once its standard input has ended, it makes four pieces durable one after the other.
fn write_pieces(mut write: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<Figures> {
    let bytes = vec![7; SAVE_BYTES];
    println!("ready");
    io::read_to_string(io::stdin())?;
    (0..4).try_for_each(|piece| write(piece, &bytes))?;
    Ok(vec![("bytes", 4.0 * SAVE_BYTES as f64)])
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().collect();
    let [_, socket, volume, work, number] = &arguments[..] else {
        return Err("it takes four arguments".into());
    };
    let number: u64 = number.parse()?;
    let client = Client::attach(socket, "bench", Options::default().lanes(Lanes::Cpu))?;
    let disk: Arc<dyn Disk> =
        Arc::new(HostVolume::new(Launcher::new(&client)?.into(), client.volume(volume)?)?);
    let figures = match &work[..] {
        "fill-files" => fill_files(disk, number),
        "probe-files" => probe_files(disk, number),
        "fill-values" => fill_values(disk, number, &[]),
        "fill-large-values" => fill_values(disk, number, &vec![7; 2 << 20]),
        "probe-values" => probe_values(disk, number),
        "open-cache" => ensure(open_cache(&disk, 0)?.stored()? == number).map(|()| Vec::new()),
        "save" => write_pieces(|piece, bytes| save(&disk, &format!("{number}/{piece}"), bytes)),
        "write" => write_pieces(|piece, bytes| {
            disk.write((4 * number + piece) * SAVE_BYTES as u64, bytes)?;
            Ok(disk.flush()?)
        }),
        _ => Err("there is no such work".into()),
    }?;
    println!("{}", serde_json::Value::from_iter(figures));
    Ok(())
}
