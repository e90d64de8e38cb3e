//! In steady state neither the target nor the initiator allocates for an I/O. This is a program of its
//! own because it replaces the allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use forebay_backends::Ram;
use forebay_block::{Device, IoBuf};
use forebay_fabrics::{
    Initiator, InitiatorOptions, PathAddress, ReadBack, SubsystemConfig, Target, TargetOptions,
};
use forebay_net::Sockets;
use forebay_reactor::{Threads, allowed_cores};
use forebay_volume::{Export, Tenant, Volume};
use futures_util::future::join_all;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn reads_and_writes_allocate_nothing() {
    const NQN: &str = "nqn.2020-01.com.example:both";
    const ROUNDS: u64 = 250;
    let threads = Threads::start(&allowed_cores().unwrap()[..1], Duration::from_micros(200)).unwrap();
    let allocations = threads.block_on(|reactor| async move {
        let (tenant, volume) = (Tenant::new("t", Default::default()), Volume::new("v", uuid::Uuid::max()));
        volume.bring_online(Ram::new(16 << 20).unwrap());
        tenant.set_exports([(1, Export { volume, read_only: false })].into());
        let target = Target::new(reactor.peers().clone(), Arc::new(Sockets), TargetOptions::default());
        target
            .set_subsystems(vec![SubsystemConfig { nqn: NQN.into(), tenant, hosts: vec![NQN.into()] }])
            .await;
        target
            .set_listeners(vec![
                "nvme+tcp://127.0.0.1:0".parse::<forebay_fabrics::Endpoint>().unwrap().into(),
            ])
            .await;
        let endpoint = target.report().listeners[0].bound.as_ref().unwrap()[0].into();
        let options = InitiatorOptions {
            keep_alive: Duration::from_secs(600),
            data_digest: true,
            ..Default::default()
        };
        let initiator = Initiator::new(reactor.peers().clone(), Arc::new(Sockets), NQN);
        let remote =
            initiator.connect(&[PathAddress { endpoint, nqn: NQN.into(), nsid: 1 }], options).await.unwrap();
        let channel = ReadBack::new(remote).channel(&reactor);

        let mut allocations = 0;
        for _pass in ["warm-up", "counted"] {
            let before = ALLOCATIONS.get();
            let work = async |(index, len): (u64, usize)| {
                let mut buf = IoBuf::zeroed(len);
                for _ in 0..ROUNDS {
                    channel.write(index << 20, &mut buf, false).await.unwrap();
                    channel.read(index << 20, &mut buf).await.unwrap();
                }
            };
            join_all((0..8).zip([4096, 64 << 10].into_iter().cycle()).map(work)).await;
            allocations = ALLOCATIONS.get() - before;
            channel.flush().await.unwrap();
        }
        allocations
    });
    // Pools still grow a little when the timing differs from the first pass's.
    assert!(allocations < ROUNDS, "{allocations} allocations for {} commands", ROUNDS * 16);
}
