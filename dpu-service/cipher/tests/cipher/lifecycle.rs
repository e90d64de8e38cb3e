//! Formatting, opening, sharing, growing, rotating and erasing.

use std::sync::Arc;
use std::time::Duration;

use forebay_block::{Device, Health, IoError};
use forebay_cipher::{CipherError, Contents, Gcm, GcmInfo, GcmOptions, MAX_VOLUME_BYTES, OpenAs};
use forebay_doubles::disk::{Disk, Faults};

use crate::rig::{Opened, Service, UUID, key, named, open, reader, writer};

const SIZE: u64 = 9 << 20;

fn inspect(device: Arc<dyn Device>) -> Contents {
    Service::new().run(async move |reactor| Gcm::inspect(reactor, &device).await).unwrap()
}

#[test]
fn sizes_convert_both_ways() {
    for blocks in [1, 63, 2047, 2048, 2049, 4096, 1 << 28, MAX_VOLUME_BYTES / 4096] {
        let needed = Gcm::backend_bytes(blocks * 4096).unwrap();
        assert_eq!(Gcm::volume_bytes(needed + 512), Ok(blocks * 4096));
        assert_eq!(Gcm::volume_bytes(needed - 512).unwrap_or(0), (blocks - 1) * 4096);
    }
    for size in [0, 512, MAX_VOLUME_BYTES + 4096, u64::MAX] {
        assert_eq!(Gcm::backend_bytes(size), Err(CipherError::BadSize(size)));
    }
    assert_eq!(Gcm::volume_bytes(u64::MAX), Ok(MAX_VOLUME_BYTES));
}

#[test]
fn inspection_tells_blank_from_data_from_a_volume() {
    for size in [4096, 3 << 20, 1 << 50] {
        let disk = Disk::new(1, size);
        assert_eq!(inspect(disk.clone()), Contents::Blank);
        assert_eq!(open(&disk, 1, reader()).err(), Some(CipherError::NotFormatted));
        disk.tamper(size - 4096, |block| block[4095] = 1);
        assert_eq!(inspect(disk), Contents::Data);
    }
    let (disk, volume) = Service::new().create(SIZE);
    let info =
        GcmInfo { uuid: UUID, size_bytes: SIZE, writer: Some(named("a")), last_writer: Some(named("a")) };
    assert_eq!(inspect(disk.clone()), Contents::Gcm(info.clone()));
    volume.close().unwrap();
    assert_eq!(inspect(disk), Contents::Gcm(GcmInfo { writer: None, ..info }));
}

#[test]
fn a_refused_open_names_the_cause_and_writes_nothing() {
    let (disk, _volume) = Service::new().create(SIZE);
    let writes = disk.counts().writes;
    let refusal = |key_byte, options| open(&disk, key_byte, options).err().unwrap();
    let sized = |size, options| GcmOptions { size_bytes: Some(size), ..options };
    assert_eq!(refusal(2, writer("a")), CipherError::WrongKey);
    assert_eq!(refusal(1, writer("b")), CipherError::HeldBy(named("a")));
    assert_eq!(refusal(1, writer(&"a".repeat(257))), CipherError::BadWriterName);
    assert_eq!(refusal(1, GcmOptions { cache_bytes: 1, ..writer("a") }), CipherError::BadCacheSize(1));
    assert!(matches!(refusal(1, sized(4096, writer("a"))), CipherError::Shrink { .. }));
    assert!(matches!(refusal(1, sized(2 * SIZE, writer("a"))), CipherError::TooSmall { .. }));
    assert!(matches!(refusal(1, sized(2 * SIZE, reader())), CipherError::CannotGrow { .. }));
    assert_eq!(disk.counts().writes, writes);
}

#[test]
fn the_largest_volumes_are_created_and_recovered_without_a_scan() {
    for (size, most) in [(1 << 40, 40), (MAX_VOLUME_BYTES, 1000)] {
        let (disk, volume) = Service::new().create(size);
        assert!(disk.counts().writes + disk.counts().reads < most, "{:?}", disk.counts());
        volume.write(size / 4096 - 1, 1, 1).and(volume.flush()).unwrap();
        disk.power_cut();
        let before = disk.counts().reads;
        let volume = Service::new().open(disk.clone());
        assert!(disk.counts().reads - before < most / 2);
        assert_eq!(volume.read(size / 4096 - 2, 2).unwrap(), [0, 1]);
        let last_gib = (size - (1 << 30)) / 4096;
        assert_eq!(volume.trim(last_gib, (1 << 30) / 4096).and(volume.read(size / 4096 - 1, 1)), Ok(vec![0]));
    }
}

#[test]
fn a_writer_that_closed_makes_way_for_another() {
    let (disk, volume) = Service::new().create(SIZE);
    volume.write(0, 1, 1).and(volume.close()).unwrap();
    assert_eq!(open(&disk, 1, writer("b")).unwrap().read(0, 1).unwrap(), [1]);
}

#[test]
fn a_replaced_writer_that_comes_back_changes_nothing() {
    for reconnects in [false, true] {
        let (disk, old) = Service::new().create(SIZE);
        old.write(0, 2, 1).and(old.flush()).and(old.write(1, 1, 2)).unwrap();
        let new = open(&disk, 1, GcmOptions::new(OpenAs::Takeover(named("b")))).unwrap();
        new.write(1, 1, 3).and(new.flush()).unwrap();
        let writes = disk.counts().writes;
        match reconnects {
            true => disk.power_cut(),
            false => old.service.simulation.run_for(Duration::from_secs(2)),
        }
        assert_eq!([old.write(0, 1, 4), old.flush(), old.trim(0, 1)], [Err(IoError::Fenced); 3]);
        assert_eq!(old.read(0, 1), Err(IoError::Fenced));
        assert!(matches!(old.device.report().health, Health::Failed(why) if why.contains("\"b\"")));
        assert_eq!(old.close(), Err(IoError::Fenced));
        assert_eq!(open(&disk, 1, writer("a")).err(), Some(CipherError::HeldBy(named("b"))));
        assert_eq!((disk.counts().writes, new.read(0, 2).unwrap()), (writes, vec![1, 3]));
    }
}

#[test]
fn a_replaced_writer_does_not_give_zeros_for_what_its_successor_wrote() {
    // A block whose marker it has cached, and one in a region that it never set up.
    for block in [1, 2048] {
        let (disk, old) = Service::new().create(16 << 20);
        old.write(0, 1, 1).and(old.flush()).unwrap();
        old.service.simulation.run_for(Duration::from_secs(3));
        assert_eq!(old.read(block, 1).unwrap(), [0]);
        let new = open(&disk, 1, GcmOptions::new(OpenAs::Takeover(named("b")))).unwrap();
        new.write(block, 1, 3).and(new.flush()).unwrap();
        old.service.simulation.run_for(Duration::from_secs(2));
        assert_eq!(old.read(block, 1), Err(IoError::Fenced), "block {block}");
    }
}

#[test]
fn a_reader_sees_whatever_the_writer_flushes() {
    let (disk, volume) = Service::new().create(SIZE);
    let follower = open(&disk, 1, reader()).unwrap();
    for version in [0, 1, 2, 0, 3] {
        if version == 0 { volume.trim(2040, 16) } else { volume.write(2040, 16, version) }.unwrap();
        volume.flush().unwrap();
        assert_eq!([(); 2].map(|()| follower.read(2040, 16).unwrap()), [[version; 16]; 2]);
    }
    let writes = disk.counts().writes;
    assert_eq!([follower.write(0, 1, 1), follower.trim(0, 1)], [Err(IoError::ReadOnly); 2]);
    follower.close().unwrap();
    assert_eq!(disk.counts().writes, writes);
}

#[test]
fn a_grown_volume_keeps_its_data_and_its_new_tail_reads_as_zeros() {
    let disk = Disk::with_noise(1, 1 << 40);
    Service::new().format(disk.clone(), SIZE);
    let mut ends = Vec::new();
    for size in [SIZE, SIZE + 4096, 600 << 30] {
        let volume = open(&disk, 1, GcmOptions { size_bytes: Some(size), ..writer("a") }).unwrap();
        let last = volume.device.geometry().size_bytes / 4096 - 1;
        assert_eq!((last + 1, volume.read(last, 1).unwrap()), (size / 4096, vec![0]));
        volume.write(last, 1, 1).and(volume.close()).unwrap();
        ends.push(last);
        let volume = open(&disk, 1, reader()).unwrap();
        ends.iter().for_each(|last| assert_eq!(volume.read(*last, 1).unwrap(), [1]));
        assert_eq!(volume.device.report().health, Health::Healthy);
    }
}

/// Starts `task` on a new volume, and cuts the power at each 20 µs of it. `check` gets what is left.
pub fn interrupt(
    task: impl AsyncFn(&Service, Opened, Arc<Disk>) + Clone + 'static,
    mut check: impl FnMut(Arc<Disk>),
) {
    for step in 0..150 {
        let service = Service::new();
        let disk = Disk::with_noise(step, 1 << 40);
        service.format(disk.clone(), SIZE);
        let volume = service.open(disk.clone());
        volume.write(0, 1, 1).and(volume.flush()).unwrap();
        disk.set_faults(Faults { latency: Duration::from_micros(100), ..Faults::default() });
        let task = task.clone();
        let inside = service.clone();
        let theirs = disk.clone();
        service.reactor.spawn(async move { task(&inside, volume, theirs).await });
        service.simulation.run_for(Duration::from_micros(20 * step));
        service.simulation.crash(&service.reactor);
        disk.power_cut();
        check(disk);
    }
}

#[test]
fn a_rotation_cut_short_leaves_the_recorded_key_working_and_then_no_other() {
    let recorded = std::rc::Rc::new(std::cell::Cell::new(1));
    let record = recorded.clone();
    let mut outcomes = std::collections::BTreeSet::new();
    let rotate = async move |service: &Service, volume: Opened, _| {
        volume.device.add_key(&service.reactor, &key(2)).await.unwrap();
        record.set(2);
        volume.device.switch_key(&service.reactor, &key(2)).await.unwrap();
    };
    interrupt(rotate, |disk| {
        outcomes.insert([1, 2].map(|key_byte| open(&disk, key_byte, reader()).is_ok()));
        let recorded = recorded.replace(1);
        let volume = open(&disk, recorded, writer("a")).unwrap();
        assert_eq!(volume.read(0, 1).unwrap(), [1]);
        assert_eq!(volume.device.reencrypted_bytes().is_some(), recorded == 2);
        assert_eq!(open(&disk, 3 - recorded, reader()).err(), Some(CipherError::WrongKey));
    });
    assert_eq!(outcomes, [[true, false], [true, true], [false, true]].into());
}

#[test]
fn growth_cut_short_leaves_either_size() {
    let grow = async |service: &Service, _, disk: Arc<Disk>| {
        let options = GcmOptions { size_bytes: Some(600 << 30), ..writer("a") };
        Gcm::open(&service.reactor, disk, &key(1), &options).await.unwrap();
    };
    let mut sizes = std::collections::BTreeSet::new();
    interrupt(grow, |disk| {
        let volume = open(&disk, 1, writer("a")).unwrap();
        let size = volume.device.geometry().size_bytes;
        assert_eq!([0, size / 4096 - 1].map(|block| volume.read(block, 1).unwrap()), [[1], [0]]);
        sizes.insert(size);
    });
    assert_eq!(sizes, [SIZE, 600 << 30].into());
}

#[test]
fn a_format_cut_short_leaves_the_old_volume_none_or_the_new_one() {
    let format = async |service: &Service, _, disk: Arc<Disk>| {
        Gcm::format(&service.reactor, &(disk as _), &key(1), UUID, Some(SIZE)).await.unwrap();
    };
    let mut outcomes = std::collections::BTreeSet::new();
    interrupt(format, |disk| {
        let outcome = open(&disk, 1, writer("a")).map(|volume| volume.read(0, 1).unwrap()[0]);
        outcomes.insert(outcome.inspect_err(|error| assert_eq!(*error, CipherError::NotFormatted)).ok());
    });
    assert_eq!(outcomes, [Some(1), None, Some(0)].into());
}
