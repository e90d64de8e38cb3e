//! Real threads on real back ends, where reads do overlap writes.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use forebay_backends::{File, FileOptions, OpenMode, Ram};
use forebay_block::{Device, IoBuf};
use forebay_cipher::{Gcm, GcmOptions, OpenAs};
use forebay_reactor::{Threads, allowed_cores};
use futures_util::future::join_all;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::rig::{Service, UUID, blocks, key, versions, writer};

const SIZE: u64 = 1 << 20;

/// Four reactors with four commands each fight over a few blocks on both sides of a page's end.
fn contend(backend: Arc<dyn Device>, follower: Option<Arc<dyn Device>>, commands: usize) {
    let cores: Vec<_> = allowed_cores().unwrap().into_iter().cycle().take(4).collect();
    let threads = Threads::start(&cores, Duration::from_micros(200)).unwrap();
    let (volume, follower) = threads.block_on(async move |reactor| {
        Gcm::format(&reactor, &backend, &key(1), UUID, None).await.unwrap();
        // One frame, so that the two pages evict each other too.
        let options = GcmOptions { cache_bytes: 4096, ..writer("a") };
        let volume = Gcm::open(&reactor, backend, &key(1), &options).await.unwrap();
        let Some(follower) = follower else { return (volume.clone(), volume) };
        (volume, Gcm::open(&reactor, follower, &key(1), &GcmOptions::new(OpenAs::Reader)).await.unwrap())
    });
    let last_version = Arc::new(AtomicU32::new(0));
    let (done, results) = mpsc::channel();
    for handle in threads.handles().iter() {
        let volume = volume.clone();
        let follower = follower.clone();
        let last_version = last_version.clone();
        let done = done.clone();
        let started = handle.call(async move |reactor| {
            let channels = [volume.channel(&reactor), follower.channel(&reactor)];
            let queue = async |queue: u64| {
                let mut random = SmallRng::seed_from_u64(reactor.index() as u64 * 4 + queue);
                for _ in 0..commands {
                    let first = random.random_range(60..66);
                    let count = random.random_range(1..4);
                    if random.random_ratio(1, 4) {
                        let mut buf = blocks(first, count, last_version.fetch_add(1, Ordering::Relaxed) + 1);
                        channels[0].write(first * 4096, &mut buf, false).await.unwrap();
                    } else {
                        let mut buf = IoBuf::new(count * 4096);
                        channels[queue as usize % 2].read(first * 4096, &mut buf).await.unwrap();
                        assert!(versions(first, &buf).is_some());
                    }
                }
            };
            done.send(join_all((0..4).map(queue)).await).unwrap();
        });
        drop(started);
    }
    drop(done);
    assert_eq!(results.iter().count(), 4);
    assert!(volume.report().counters.contains(&("tag_failures", 0)));
    threads.block_on(move |reactor| volume.close(&reactor)).unwrap();
}

#[test]
fn overlapping_io_on_ram_never_fails_a_tag() {
    contend(Ram::new(Gcm::backend_bytes(SIZE).unwrap()).unwrap(), None, 5000);
}

#[test]
fn overlapping_io_on_a_file_never_fails_a_tag_nor_does_a_reader_beside_it() {
    let folder = tempfile::tempdir().unwrap();
    let create_bytes = Gcm::backend_bytes(SIZE).ok();
    let open = |mode| {
        File::open(&folder.path().join("disk"), &FileOptions { mode, create_bytes, ..Default::default() })
    };
    contend(open(OpenMode::SoleWriter).unwrap(), Some(open(OpenMode::ReadOnly).unwrap()), 100);
}

#[test]
fn the_largest_commands_work_at_any_offset_and_after_a_reopen() {
    let service = Service::new();
    let ram = Ram::new(Gcm::backend_bytes(16 * SIZE).unwrap()).unwrap();
    service.format(ram.clone(), 16 * SIZE);
    let volume = service.open(ram.clone());
    volume.write(1919, 257, 1).and(volume.trim(1920, 255)).and(volume.write(4096 - 257, 257, 2)).unwrap();
    let check = |volume: &crate::rig::Opened| {
        assert_eq!(volume.read(1919, 257).unwrap(), [&[1][..], &[0; 255], &[1]].concat());
        assert_eq!(volume.read(4096 - 257, 257).unwrap(), [2; 257]);
    };
    check(&volume);
    check(&service.open(ram));
}
