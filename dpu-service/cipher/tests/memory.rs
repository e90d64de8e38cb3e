//! What a GCM volume asks of the allocator and of memory. It is a program of its own, to count alone.

use std::sync::Arc;

use forebay_backends::{File, FileOptions, Ram};
use forebay_block::{Device, IoBuf};
use forebay_cipher::{Gcm, GcmOptions, Key, OpenAs, Writer};
use forebay_doubles::allocator::{self, Counting};
use forebay_doubles::disk::Disk;
use forebay_reactor::{Reactor, Simulation, Threads, allowed_cores};
use rustix::process::{Resource, getrlimit};
use uuid::Uuid;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn with_volume<T: Send + 'static>(
    backend: Arc<dyn Device>,
    cache_bytes: u64,
    task: impl AsyncFnOnce(&Reactor, Arc<Gcm>) -> T + Send + 'static,
) -> T {
    let threads = Threads::start(&allowed_cores().unwrap()[..1], std::time::Duration::ZERO).unwrap();
    threads.block_on(async move |reactor| {
        let key = Key::generate();
        let options = GcmOptions {
            cache_bytes,
            ..GcmOptions::new(OpenAs::Writer(Writer { service_id: Uuid::nil(), name: "a".into() }))
        };
        Gcm::format(&reactor, &backend, &key, Uuid::nil(), None).await.unwrap();
        task(&reactor, Gcm::open(&reactor, backend, &key, &options).await.unwrap()).await
    })
}

fn own_kib(field: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    value.trim_end_matches("kB").trim().parse().unwrap()
}

#[test]
fn the_keys_of_a_thousand_volumes_on_four_reactors_are_locked_within_the_usual_limit() {
    let simulation = Simulation::new(1);
    let reactor = simulation.add_service(1).remove(0);
    simulation.block_on(&reactor.clone(), async move {
        let disk: Arc<dyn Device> = Disk::new(1, 3 << 20);
        let key = Key::generate();
        Gcm::format(&reactor, &disk, &key, Uuid::nil(), None).await.unwrap();
        let options = GcmOptions::new(OpenAs::Writer(Writer { service_id: Uuid::nil(), name: "a".into() }));
        let volume = Gcm::open(&reactor, disk.clone(), &key, &options).await.unwrap();
        // Each channel has a salt of its own, for which each reader needs another subkey.
        for block in 0..3 {
            volume
                .clone()
                .channel(&reactor)
                .write(block * 4096, &mut IoBuf::zeroed(4096), true)
                .await
                .unwrap();
        }
        let mut channels = Vec::new();
        for _ in 0..1000 {
            let volume =
                Gcm::open(&reactor, disk.clone(), &key, &GcmOptions::new(OpenAs::Reader)).await.unwrap();
            for _ in 0..4 {
                let channel = volume.clone().channel(&reactor);
                channel.read(0, &mut IoBuf::new(3 * 4096)).await.unwrap();
                channels.push(channel);
            }
        }
        let limit_kib = getrlimit(Resource::Memlock).current.map_or(u64::MAX, |bytes| bytes >> 10);
        let locked_kib = own_kib("VmLck:");
        assert!((limit_kib.min(3 << 10)..6 << 10).contains(&locked_kib), "{locked_kib} KiB");
    });
}

#[test]
fn io_in_steady_state_allocates_nothing_whether_it_hits_the_cache_or_not() {
    for cache_bytes in [4096, 1 << 20] {
        let allocations = with_volume(Ram::new(8 << 20).unwrap(), cache_bytes, async |reactor, volume| {
            let channel = volume.channel(reactor);
            let mut buf = IoBuf::zeroed(8192);
            let mut allocations = Vec::with_capacity(5);
            for _ in 0..5 {
                let before = allocator::allocations();
                for block in 0..200 {
                    channel.write(block * 7 * 4096, &mut buf, false).await.unwrap();
                    channel.read(block * 131 % 1400 * 4096, &mut buf).await.unwrap();
                }
                channel.flush().await.unwrap();
                allocations.push(allocator::allocations() - before);
            }
            allocations
        });
        // Not every round: once a second a writer reads its header.
        assert!(allocations.contains(&0), "{allocations:?}");
    }
}

#[test]
fn a_terabyte_volume_is_served_in_bounded_memory() {
    let folder = tempfile::tempdir().unwrap();
    let options = FileOptions {
        create_bytes: Gcm::backend_bytes(1 << 40).ok(),
        page_cache: true,
        ..Default::default()
    };
    let file = File::open(&folder.path().join("disk"), &options).unwrap();
    let default_cache = GcmOptions::new(OpenAs::Reader).cache_bytes;
    with_volume(file, default_cache, async |reactor, volume| {
        let channel = volume.clone().channel(reactor);
        let offsets = || (0..256u64).map(|step| step * ((1 << 40) / 257 / 4096 * 4096));
        for offset in offsets() {
            channel.write(offset, &mut IoBuf::copy_of(&[7; 4096]), false).await.unwrap();
        }
        for offset in offsets() {
            let mut buf = IoBuf::new(8192);
            channel.read(offset, &mut buf).await.unwrap();
            assert_eq!(*buf, [[7; 4096], [0; 4096]].concat());
        }
        volume.close(reactor).await.unwrap();
    });
    let peak_kib = own_kib("VmHWM:");
    println!("peak memory: {} MiB", peak_kib >> 10);
    assert!(peak_kib < 1 << 20);
}
