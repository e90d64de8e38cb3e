//! Who gets a volume for writing, on storage that keeps nobody out.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_block::{Channel, Device, IoError, Pacer};
use forebay_cipher::{CipherError, Gcm, GcmOptions, OpenAs, Writer};
use forebay_doubles::delay::delay_writes;
use forebay_doubles::disk::{Disk, Faults};
use forebay_reactor::{Op, Reactor};
use futures_util::FutureExt;
use futures_util::future::join_all;

use crate::decryptor::{SECOND_COPY, make_format_1};
use crate::rig::{Opened, Service, blocks, key, key_bytes, named, open, reader, writer};

const SIZE: u64 = 1 << 20;

fn shared(mode: fn(Writer) -> OpenAs, name: &str) -> GcmOptions {
    GcmOptions { is_shared_storage: true, ..GcmOptions::new(mode(named(name))) }
}

/// A volume that "a" has opened and written to.
fn held() -> (Arc<Disk>, Opened) {
    let service = Service::new();
    let disk = Disk::new(1, 4 * SIZE);
    service.format(disk.clone(), SIZE);
    let volume = service.open_with(disk.clone(), key(1), shared(OpenAs::Writer, "a")).unwrap();
    volume.write(0, 1, 1).and(volume.flush()).unwrap();
    (disk, volume)
}

#[test]
fn of_several_services_that_open_a_free_volume_at_once_exactly_one_wins() {
    let mut winners = BTreeSet::new();
    for seed in 0..150u64 {
        let service = Service::new();
        let disk = Disk::new(seed, 4 * SIZE);
        service.format(disk.clone(), SIZE);
        let latency = Duration::from_millis([0, 1, 10][seed as usize % 3]);
        disk.set_faults(Faults { latency, ..Faults::default() });
        let outcomes = service.run(async move |reactor| {
            let contend = async |(name, delay_ms)| {
                reactor.sleep(Duration::from_millis(delay_ms)).await;
                let volume = Gcm::open(reactor, disk.clone(), &key(1), &shared(OpenAs::Writer, name)).await?;
                // Long enough to find out if it has been replaced.
                reactor.sleep(Duration::from_secs(5)).await;
                volume.channel(reactor).write(0, &mut blocks(0, 1, 1), true).await?;
                Ok(name)
            };
            // The last is a clone of the first.
            join_all([("a", 0), ("b", seed % 5), ("a2", seed * 2)].map(contend)).await
        });
        let refusals = outcomes.iter().filter_map(|outcome: &Result<_, CipherError>| outcome.as_ref().err());
        assert!(refusals.clone().all(|error| !matches!(error, CipherError::Io(_))), "{seed}: {outcomes:?}");
        assert_eq!(refusals.count(), 2, "{seed}: {outcomes:?}");
        winners.extend(outcomes.into_iter().flatten());
    }
    assert_eq!(winners.len(), 3);
}

#[test]
fn a_clone_of_a_live_writer_is_refused_even_if_that_is_idle() {
    let (disk, first) = held();
    first.service.simulation.run_for(Duration::from_secs(3));
    let idle = disk.counts().writes;
    first.service.simulation.run_for(Duration::from_secs(3));
    assert_eq!(disk.counts().writes, idle);
    let clone = first.service.open_with(disk, key(1), shared(OpenAs::Returning, "a"));
    assert_eq!(clone.err(), Some(CipherError::LiveClone));
    assert_eq!(first.write(0, 1, 2).and(first.close()), Ok(()));
}

#[test]
fn a_predecessor_that_does_not_answer_is_replaced_within_two_seconds() {
    let (disk, first) = held();
    let service = Service::new();
    let start = service.reactor.now();
    let second = service.open_with(disk, key(1), shared(OpenAs::Returning, "a, renamed")).unwrap();
    assert!(service.reactor.now() - start < Duration::from_secs(2));
    assert_eq!(second.read(0, 1).unwrap(), [1]);
    // It was only frozen.
    first.service.simulation.run_for(service.reactor.now() - start);
    assert_eq!(first.write(0, 1, 2), Err(IoError::Fenced));
    assert_eq!(second.write(0, 1, 3), Ok(()));
}

#[test]
fn a_takeover_returns_only_once_a_live_writer_has_stopped() {
    let (disk, old) = held();
    let new = old.service.open_with(disk, key(1), shared(OpenAs::Takeover, "b")).unwrap();
    assert_eq!(old.write(0, 1, 2), Err(IoError::Fenced));
    assert_eq!(new.write(0, 1, 3), Ok(()));
}

/// Holds up each write of data or of tags for as long as a frozen service might.
#[derive(Debug)]
struct Stalling;

impl Pacer for Stalling {
    fn pace(
        self: Arc<Self>,
        channel: Rc<dyn Channel>,
        reactor: &Reactor,
        head_bytes: u64,
    ) -> Rc<dyn Channel> {
        let reactor = reactor.clone();
        let pause = move |offset| Duration::from_secs(if offset < head_bytes { 0 } else { 10 });
        delay_writes(channel, async move |offset| reactor.sleep(pause(offset)).await)
    }
}

#[test]
fn a_write_that_has_waited_for_its_pacer_through_a_takeover_is_not_issued() {
    let (disk, first) = held();
    first.close().unwrap();
    let options = GcmOptions { pacer: Some(Arc::new(Stalling)), ..shared(OpenAs::Writer, "a") };
    let first = open(&disk, 1, options).unwrap();
    let channel = first.channel.clone();
    let mut stale = Op::new(async move { channel.write(0, &mut blocks(0, 1, 2), true).await });
    assert!((&mut stale).now_or_never().is_none());
    let second = open(&disk, 1, shared(OpenAs::Takeover, "b")).unwrap();
    second.write(0, 1, 3).and(second.close()).unwrap();
    assert_eq!(first.service.run(async move |_| stale.await), Err(IoError::Fenced));
    assert_eq!(open(&disk, 1, reader()).unwrap().read(0, 1), Ok(vec![3]));
}

#[test]
fn a_writer_that_returns_is_kept_off_if_another_has_had_the_volume_since() {
    let (disk, volume) = held();
    let returning = |name| GcmOptions::new(OpenAs::Returning(named(name)));
    volume.close().unwrap();
    open(&disk, 1, returning("a")).unwrap().close().unwrap();
    open(&disk, 1, writer("b")).unwrap().close().unwrap();
    assert_eq!(open(&disk, 1, returning("a")).err(), Some(CipherError::Replaced(named("b"))));
    assert!(open(&disk, 1, returning("b")).is_ok());
}

#[test]
fn format_1_is_read_as_it_is_and_migrated_by_the_service_that_its_writers_name_ends_in() {
    let id = named("a").service_id;
    let other = named("b").service_id;
    for name in [format!("nqn.2014-08.org.nvmexpress:uuid:{id}"), format!("nqn.x:uuid:{other} ({id})")] {
        let (disk, _crashed) = held();
        make_format_1(&disk, &key_bytes(1), &name);
        let versions = || [0, SECOND_COPY].map(|copy| disk.peek(copy)[16]);
        let follower = open(&disk, 1, reader()).unwrap();
        let holder = Writer { service_id: id, name };
        assert_eq!(open(&disk, 1, writer("b")).err(), Some(CipherError::HeldBy(holder)));
        assert_eq!((follower.read(0, 1).unwrap(), versions()), (vec![1], [1; 2]));

        let volume = open(&disk, 1, writer("a")).unwrap();
        volume.write(1, 1, 2).and(volume.flush()).unwrap();
        follower.service.simulation.run_for(Duration::from_secs(2));
        assert_eq!((follower.read(0, 2).unwrap(), versions()), (vec![1, 2], [2; 2]));
    }
}
