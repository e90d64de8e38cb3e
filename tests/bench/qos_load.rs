//! The stores' clients in the benchmark's suite `qos`: `qos_load SOCKET TENANT WORK`. The tenant has a volume of its
//! own name. The work `checkpoint` goes on until the standard input ends. A number is for how many seconds to get
//! values from a cache, and then their p99 is printed in microseconds.

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use forebay_catalogue::{Cache, Change, Disk, Identity};
use forebay_gpu_client::{Client, HostVolume, Lanes, Launcher, Options};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const CHECKPOINT_BYTES: usize = 128 << 20;
const VALUE_BYTES: usize = 4096;
const VALUES: u8 = 32;

/// Each replaces the one before.
fn save_checkpoints(disk: &Arc<dyn Disk>) -> Result<()> {
    let bytes = vec![7; CHECKPOINT_BYTES];
    let input = thread::spawn(|| io::read_to_string(io::stdin()));
    while !input.is_finished() {
        let mut change = Change::begin(disk.clone(), false)?;
        let draft = change.add("checkpoint", bytes.len() as u64)?;
        disk.write_objects(&[(draft, 0, &bytes)])?;
        change.commit()?;
    }
    Ok(())
}

/// It first puts the values that are missing.
fn get_values(disk: &Arc<dyn Disk>, span: Duration) -> Result<Duration> {
    let cache = Cache::open(disk.clone(), &Identity::new("bench", "", VALUE_BYTES as u64), false)?;
    let keys: Vec<_> = (0..VALUES).map(|number| cache.key(&[number])).collect();
    let put = cache.put(&keys)?;
    for (number, draft) in (1..).zip(put.drafts()) {
        if let Some(draft) = draft {
            disk.write_objects(&[(*draft, 0, &[number; VALUE_BYTES])])?;
        }
    }
    put.publish()?;
    cache.flush()?;

    let end = Instant::now() + span;
    let mut times = Vec::new();
    for (number, key) in (1..).zip(&keys).cycle() {
        let mut bytes = [0; VALUE_BYTES];
        let started = Instant::now();
        disk.read_object(cache.get(&[*key])?.objects()[0], 0, &mut bytes)?;
        times.push(started.elapsed());
        if bytes != [number; VALUE_BYTES] {
            return Err("a get gave other bytes".into());
        } else if started >= end {
            break;
        }
    }
    times.sort();
    Ok(times[times.len() * 99 / 100])
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().collect();
    let [_, socket, tenant, work] = &arguments[..] else {
        return Err("it takes three arguments".into());
    };
    let client = Client::attach(socket, tenant, Options::default().lanes(Lanes::Cpu))?;
    let disk: Arc<dyn Disk> =
        Arc::new(HostVolume::new(Launcher::new(&client)?.into(), client.volume(tenant)?)?);
    if work == "checkpoint" {
        return save_checkpoints(&disk);
    }
    let p99 = get_values(&disk, Duration::try_from_secs_f64(work.parse()?)?)?;
    println!("{}", p99.as_secs_f64() * 1e6);
    Ok(())
}
