//! In steady state neither the target nor the initiator allocates for an I/O. This is a program of its
//! own because it replaces the allocator.

mod loopback;

use std::time::Duration;

use forebay_backends::ReadBack;
use forebay_block::{Device, IoBuf};
use forebay_doubles::allocator::{self, Counting};
use forebay_reactor::{Threads, allowed_cores};
use futures_util::future::join_all;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn reads_and_writes_allocate_nothing() {
    allocate_nothing(None);
}

/// The TLS library takes its memory from our allocator too.
#[test]
fn nor_do_they_under_tls() {
    allocate_nothing(Some(loopback::TLS_KEY));
}

fn allocate_nothing(tls_key: Option<&'static str>) {
    const ROUNDS: u64 = 250;
    let threads = Threads::start(&allowed_cores().unwrap()[..1], Duration::from_micros(200)).unwrap();
    let allocations = threads.block_on(move |reactor| async move {
        let (_target, remote) = loopback::connect(&reactor, tls_key, true).await;
        let channel = ReadBack::new(remote).channel(&reactor);

        let mut allocations = 0;
        for _pass in ["warm-up", "counted"] {
            let before = allocator::allocations();
            let work = async |(index, len): (u64, usize)| {
                let mut buf = IoBuf::zeroed(len);
                for _ in 0..ROUNDS {
                    channel.write(index << 20, &mut buf, false).await.unwrap();
                    channel.read(index << 20, &mut buf).await.unwrap();
                }
            };
            join_all((0..8).zip([4096, 64 << 10].into_iter().cycle()).map(work)).await;
            allocations = allocator::allocations() - before;
            channel.flush().await.unwrap();
        }
        allocations
    });
    // Pools still grow a little when the timing differs from the first pass's.
    assert!(allocations < ROUNDS, "{allocations} allocations for {} commands", ROUNDS * 16);
}
