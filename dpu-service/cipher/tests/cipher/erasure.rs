//! What is left of a volume that has been erased.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use forebay_block::Device;
use forebay_cipher::{CipherError, Contents, Gcm};
use forebay_doubles::disk::Disk;

use crate::decryptor::{SECOND_COPY, slots};
use crate::lifecycle::interrupt;
use crate::rig::{Opened, Service, named, open, put_back, reader};

const SIZE: u64 = 20 << 20;

fn finish(disk: &Arc<Disk>, name: &'static str) {
    let disk: Arc<dyn Device> = disk.clone();
    Service::new()
        .run(async move |reactor| Gcm::finish_erasing(reactor, &disk, Some(named(name).service_id)).await)
        .unwrap();
}

#[test]
fn an_erased_volume_serves_nothing_and_an_old_header_brings_nothing_back() {
    let (disk, volume) = Service::new().create(SIZE);
    volume.write(63, 2, 1).and(volume.write(5000, 1, 1)).unwrap();
    volume.rotate(2).unwrap();
    let header = disk.peek(0);
    volume.admin(async |gcm, reactor| gcm.erase(reactor).await).unwrap();
    assert!(volume.read(0, 1).is_err() && volume.write(0, 1, 2).is_err());
    volume.close().unwrap();
    for copy in [0, SECOND_COPY].map(|copy| disk.peek(copy)) {
        assert_eq!([&copy[320..480], &copy[512..1152]].concat(), [0; 800]);
    }
    assert_eq!(open(&disk, 2, reader()).err(), Some(CipherError::Erased));
    let device: Arc<dyn Device> = disk.clone();
    assert_eq!(
        Service::new().run(async move |reactor| Gcm::inspect(reactor, &device).await),
        Ok(Contents::Erased)
    );

    let writes = disk.counts().writes;
    finish(&disk, "a");
    assert_eq!(disk.counts().writes, writes);
    put_back(&disk, 0, &header);
    let revived = open(&disk, 2, reader()).unwrap();
    for block in [63, 64, 5000] {
        assert!(revived.read(block, 1).is_err() && slots(&disk, block) == [[0; 32]; 2]);
    }
}

#[test]
fn an_erasure_cut_short_leaves_the_whole_volume_or_is_finished_later() {
    let erase = async |service: &Service, volume: Opened, _| {
        volume.device.erase(&service.reactor).await.unwrap();
    };
    let mut outcomes = BTreeSet::new();
    interrupt(erase, |disk| {
        let has_slots = || slots(&disk, 0) != [[0; 32]; 2];
        let had_slots = has_slots();
        finish(&disk, "b");
        assert_eq!(has_slots(), had_slots);
        // A format finishes it too, whoever began.
        let formatted = disk.image(1 << 40);
        Service::new().format(formatted.clone(), SIZE);
        finish(&disk, "a");
        assert_eq!(slots(&formatted, 0), slots(&disk, 0));
        match open(&disk, 1, reader()) {
            Ok(volume) => assert_eq!(volume.read(0, 1).unwrap(), [1]),
            Err(error) => {
                assert!(error == CipherError::Erased && !has_slots());
                assert!([0, SECOND_COPY].iter().all(|copy| disk.peek(*copy)[320..480] == [0; 160]));
            }
        }
        outcomes.insert((had_slots, has_slots()));
    });
    assert_eq!(outcomes, [(true, true), (true, false), (false, false)].into());
}

#[test]
fn a_reader_stops_within_a_second_of_an_erasure_also_if_a_format_has_followed() {
    for formats in [false, true] {
        let (disk, volume) = Service::new().create(SIZE);
        volume.write(0, 1, 1).and(volume.flush()).unwrap();
        let follower = open(&disk, 1, reader()).unwrap();
        assert_eq!(follower.read(0, 1).unwrap(), [1]);
        volume.admin(async |gcm, reactor| gcm.erase(reactor).await).unwrap();
        if formats {
            volume.service.format(disk.clone(), SIZE);
        }
        follower.service.simulation.run_for(Duration::from_millis(1010));
        assert!(follower.read(0, 1).is_err() && follower.device.must_reopen());
    }
}
