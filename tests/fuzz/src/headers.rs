//! A GCM volume with any change to its headers, its maps, its slots and its data.

use std::sync::{Arc, LazyLock};

use aws_lc_rs::digest::{SHA256, digest};
use forebay_block::{Device, IoBuf};
use forebay_cipher::{Gcm, GcmOptions, Key, OpenAs, Scrubbed, Writer};
use forebay_doubles::disk::Disk;
use forebay_reactor::Reactor;
use uuid::Uuid;

use crate::node::Node;
use crate::script::{self, Step};

const BLOCK: u64 = 4096;
const SIZE_BYTES: u64 = 4 * BLOCK;
const DISK_BYTES: u64 = 3 << 20;
/// What a tag chooses: either header, either map, the page of slots, or the first block of data.
const PLACES: [u64; 6] = [0, 1 << 20, BLOCK, (1 << 20) + BLOCK, 2 << 20, (2 << 20) + 32 * BLOCK];
/// Settings. With the first, a changed header's checksum is made to fit, which takes no key.
const SUMMED: u8 = 1;
const READER: u8 = 2;

/// Its first two blocks are ones, and under a retired key.
static VOLUME: LazyLock<Arc<Disk>> = LazyLock::new(|| {
    let node = Node::new();
    let disk = Disk::new(1, DISK_BYTES);
    let reactor = node.reactor.clone();
    let device = disk.clone() as Arc<dyn Device>;
    node.run(async move {
        Gcm::format(&reactor, &device, &key(), Uuid::from_u128(1), Some(SIZE_BYTES)).await.unwrap();
        let volume = Gcm::open(&reactor, device, &key(), &options(0)).await.unwrap();
        volume.clone().channel(&reactor).write(0, &mut IoBuf::copy_of(&[1; 8192]), true).await.unwrap();
        volume.add_key(&reactor, &key()).await.unwrap();
        volume.switch_key(&reactor, &key()).await.unwrap();
        volume.close(&reactor).await.unwrap();
    });
    disk
});

fn key() -> Key {
    Key::parse(&std::array::from_fn::<u8, 64, _>(|at| 0x80 + at as u8)).unwrap()
}

fn options(settings: u8) -> GcmOptions {
    GcmOptions::new(if settings & READER != 0 {
        OpenAs::Reader
    } else {
        OpenAs::Writer(Writer { service_id: Uuid::nil(), name: "a".into() })
    })
}

/// A volume that opens has its size, and each block reads as it was written or not at all.
pub fn run(input: &[u8]) -> bool {
    let disk = VOLUME.image(DISK_BYTES);
    let (settings, steps) = script::decode(input);
    for step in steps {
        let place = usize::from(step.tag) % PLACES.len();
        disk.tamper(PLACES[place], |block| {
            step.flip(block);
            if settings & SUMMED != 0 && place < 2 {
                let (summed, sum) = block.split_at_mut(BLOCK as usize - 32);
                sum.copy_from_slice(digest(&SHA256, summed).as_ref());
            }
        });
    }
    let node = Node::new();
    node.run(check(node.reactor.clone(), disk, options(settings)))
}

async fn check(reactor: Reactor, device: Arc<dyn Device>, options: GcmOptions) -> bool {
    Gcm::inspect(&reactor, &device).await.expect("the disk has no faults");
    Gcm::finish_erasing(&reactor, &device, Some(Uuid::nil())).await.expect("the disk has no faults");
    let Ok(volume) = Gcm::open(&reactor, device, &key(), &options).await else { return false };
    assert_eq!((volume.info().uuid, volume.info().size_bytes), (Uuid::from_u128(1), SIZE_BYTES));
    if options.mode != OpenAs::Reader {
        let step = volume.reencrypt_step(&reactor, async |len_bytes| ((), len_bytes)).await;
        step.expect("damage does not hold up a re-encryption");
    }
    let channel = volume.clone().channel(&reactor);
    let mut is_whole = true;
    for block in 0..SIZE_BYTES / BLOCK {
        let mut buf = IoBuf::new(BLOCK as usize);
        match channel.read(block * BLOCK, &mut buf).await {
            Ok(()) => assert!(*buf == [u8::from(block < 2); BLOCK as usize], "block {block} reads wrong"),
            Err(_) => is_whole = false,
        }
    }
    let scrubbed =
        volume.scrub_step(&reactor, &mut Scrubbed::default(), async |len_bytes| ((), len_bytes)).await;
    if options.mode != OpenAs::Reader {
        let mut buf = IoBuf::copy_of(&[2; BLOCK as usize]);
        channel.write(0, &mut buf, true).await.expect("a damaged block can be written");
        buf.fill(0);
        channel.read(0, &mut buf).await.expect("and then read");
        assert!(*buf == [2; BLOCK as usize]);
    }
    drop(channel);
    volume.close(&reactor).await.is_ok() && scrubbed.is_ok() && is_whole
}

pub fn seeds() -> Vec<Vec<u8>> {
    let unchanged = |tag| Step::new(tag, [0; 48]);
    // Zeros that a mutation can reach, over all of a header's fields.
    let header = |tag| [script::encode(SUMMED, [Step::new(tag, [])]), vec![0; 600]].concat();
    let both = [header(0), header(1)[1..].into()].concat();
    let slots = [script::encode(READER, [unchanged(4)]), vec![0; 208]].concat();
    vec![both, slots, script::encode(0, (0..PLACES.len() as u8).map(unchanged))]
}
