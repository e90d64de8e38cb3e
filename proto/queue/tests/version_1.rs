//! Version 1 of the rings, as docs/formats.md defines it and as released clients lay it out.

use forebay_nvme::Status;
use forebay_queue::{Command, DataPointer, Layout, Request};

#[test]
fn the_parts_lie_where_they_did() {
    // Of the last queue and its last slot: the doorbell, progress, completion, entry and held command. Then the sizes.
    for (queues, depth, expected) in [
        (1, 1, [128, 192, 256, 512, 576, 65_536, 65_536]),
        (3, 4, [136, 320, 600, 1472, 2240, 65_536, 65_536]),
        (17, 64, [192, 1280, 10_232, 79_808, 149_440, 196_608, 4_456_448]),
        (1024, 64, [4220, 69_696, 594_168, 4_788_416, 8_982_720, 9_043_968, 1 << 28]),
        (64, 1024, [380, 4416, 528_888, 4_723_136, 8_917_440, 8_978_432, 1 << 28]),
    ] {
        let (layout, queue, slot) = (Layout::new(queues, depth).unwrap(), queues - 1, depth - 1);
        let found = [
            layout.doorbell(queue),
            layout.progress(queue),
            layout.completion(queue, slot),
            layout.entry(queue, (depth + slot).into()),
            layout.held(queue, slot),
            layout.ring_bytes(),
            layout.staging_bytes(),
        ];
        assert_eq!(found, expected, "{queues} queues of depth {depth}");
    }
}

#[test]
fn the_constants_are_what_they_were() {
    use forebay_queue::{MAX_REGIONS, RINGS_REGION, STAGING_REGION, VERSION};
    assert_eq!([VERSION, STAGING_REGION, MAX_REGIONS, RINGS_REGION], [1, 0, 256, 0xffff_ffff]);
    assert_eq!([Layout::ABORT, Layout::STAGING_PER_SLOT], [0, 4096]);
    assert_eq!(forebay_queue::completion(0x1_0002, Status::LBA_OUT_OF_RANGE.do_not_retry()), 0x1_0002_4080);
}

#[test]
fn entries_mean_what_they_did() {
    let entry = |dwords: [u32; 16]| -> Command { zerocopy::transmute!(dwords) };
    let write = entry([0x5_0001, 7, 9, 1, 100, 5000, 3, 0, 0x2000, 4, 2, 6, 1 << 30 | 1, 0, 0, 0]);
    assert_eq!((write.slot.get(), write.nsid.get(), write.sequence.get()), (5, 7, 0x1_0000_0009));
    let Ok(Request::Write { transfer, fua: true }) = write.request() else { panic!("{write:?}") };
    assert_eq!((transfer.lba, transfer.blocks, transfer.bytes(4096)), (0x6_0000_0002, 2, Ok((100, 5000))));
    assert_eq!(transfer.data, DataPointer { region: 3, offset: 0x4_0000_2000 });

    let request = |dwords| entry(dwords).request().unwrap();
    assert!(matches!(request([2, 7, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]), Request::Read(_)));
    assert_eq!(request([0, 7, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]), Request::Flush);
    assert_eq!(
        request([9, 7, 1, 0, 0, 0, 0, 30, 20, 0, 0, 4, 0, 0, 0, 0]),
        Request::Trim { lba: 20, blocks: 30 }
    );
    assert_eq!(
        request([8, 7, 1, 0, 0, 0, 0, 0, 0, 0, 20, 0, 1 << 25 | 29, 0, 0, 0]),
        Request::WriteZeroes { lba: 20, blocks: 30, deallocate: true, fua: false }
    );
}
