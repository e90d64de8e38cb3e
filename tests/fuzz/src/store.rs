//! A store with any log and any root, whose checksums fit, or any KV block store or catalogue of release 0.1.

use std::cell::RefCell;
use std::ops::Range;

use crc_fast::crc32_iscsi;
use forebay_block::IoBuf;
use forebay_calls::{Call, Error, Key, Kind, Reply, Step as Change};
use forebay_reactor::Op;
use forebay_store::{Caller, Condition, Disk, DiskOp, Recent, Store, StoreOptions};
use futures_util::FutureExt;

use crate::script::{self, Step};

const BLOCK: usize = 4096;
const BLOCKS: usize = 64;
const ROOT: Range<usize> = 512..628;
const CALLER: Caller = Caller { session: [2; 16], slot: 0, sequence: 1, may_be_forgotten: false };
const OPEN: [u8; 16] = [5; 16];
/// Settings.
const CACHE: u8 = 1;
const NO_ROOT: u8 = 2;
const FOLLOWER: u8 = 4;
/// Tags. Each of the others changes the block of its number.
const CHUNK: u8 = 0xf0;
const ROOT_FLIP: u8 = 0xf1;

fn options(read_only: bool) -> StoreOptions {
    StoreOptions { volume: [1; 16], read_only, seed: 1, memory: Default::default() }
}

struct Image(RefCell<Vec<u8>>);

impl Image {
    fn new() -> Self {
        Self(vec![0; BLOCKS * BLOCK].into())
    }

    /// It panics at a range outside the volume.
    fn with(&self, offset: u64, len_bytes: usize, work: impl FnOnce(&mut [u8])) -> DiskOp<'static> {
        work(&mut self.0.borrow_mut()[offset as usize..][..len_bytes]);
        Op::ready(Ok(()))
    }
}

impl Disk for Image {
    fn size_bytes(&self) -> u64 {
        (BLOCKS * BLOCK) as u64
    }

    fn losses(&self) -> u64 {
        0
    }

    fn read<'a>(&'a self, offset: u64, buf: &'a mut IoBuf) -> DiskOp<'a> {
        self.with(offset, buf.len(), |bytes| buf.copy_from_slice(bytes))
    }

    fn write<'a>(&'a self, offset: u64, buf: &'a mut IoBuf) -> DiskOp<'a> {
        self.with(offset, buf.len(), |bytes| {
            let changes = bytes.chunks(512).zip(buf.chunks(512)).filter(|(old, new)| old != new).count();
            assert!(offset > 0 || bytes.len() == BLOCK || changes <= 2, "both roots could be torn");
            bytes.copy_from_slice(buf)
        })
    }

    fn trim(&self, offset: u64, len_bytes: u64) -> DiskOp<'_> {
        self.with(offset, len_bytes as usize, |bytes| bytes.fill(0))
    }

    fn flush(&self) -> DiskOp<'_> {
        Op::ready(Ok(()))
    }

    fn yield_now(&self) -> Op<'_, ()> {
        Op::ready(())
    }

    fn nap(&self) -> Op<'_, ()> {
        panic!("it waits for I/O that nobody has started")
    }
}

/// Lays the steps out as `docs/formats.md` says, with the chunks in the last blocks.
fn compose(settings: u8, steps: &[Step]) -> Image {
    let mut bytes = vec![0; BLOCKS * BLOCK];
    let mut last = [0; 16];
    let mut count = 0;
    for step in steps.iter().filter(|step| step.tag == CHUNK).take(8) {
        count += 1;
        let chunk = [&last, &step.bytes[..step.bytes.len().min(BLOCK - 16)]].concat();
        bytes[(BLOCKS - count) * BLOCK..][..chunk.len()].copy_from_slice(&chunk);
        last[..8].copy_from_slice(&((BLOCKS - count) as u64).to_le_bytes());
        last[8..12].copy_from_slice(&(chunk.len() as u32).to_le_bytes());
        last[12..].copy_from_slice(&crc32_iscsi(&chunk).to_le_bytes());
    }
    if settings & NO_ROOT == 0 {
        let root = &mut bytes[ROOT];
        root[..16].copy_from_slice(&[&b"FOREBAYS"[..], &[1, 0, 0, 0, settings & CACHE, 0, 0, 0]].concat());
        root[56] = count as u8;
        root[64..80].copy_from_slice(&last);
        steps.iter().filter(|step| step.tag == ROOT_FLIP).for_each(|step| step.flip(root));
        let (summed, sum) = root.split_at_mut(112);
        sum.copy_from_slice(&crc32_iscsi(summed).to_le_bytes());
    }
    for step in steps.iter().filter(|step| usize::from(step.tag) < BLOCKS) {
        step.flip(&mut bytes[usize::from(step.tag) * BLOCK..]);
    }
    Image(bytes.into())
}

async fn draft(store: &Store, image: &Image, key: Key, size_bytes: u64) -> Result<(), Error> {
    store.create(image, Some(CALLER.session), &[(key, size_bytes)]).await?;
    let write = async |bytes: Range<u64>, _, _| image.with(bytes.start, bytes.count(), |it| it.fill(7)).await;
    // The log has a record of such a part of a block.
    for bytes in [0..1, 0..size_bytes] {
        store.write(image, (key, bytes.start), IoBuf::copy_of(&vec![7; bytes.count()]), write).await?;
    }
    Ok(())
}

/// Whatever opens can be read, changed and closed, and then opens again with the same keys.
async fn check(image: &Image, options: StoreOptions) -> Result<(), Error> {
    let store = Store::open(image, options.clone()).await?.ok_or(Error::Foreign)?;
    for key in store.keys(image, None, 100).await? {
        let stat = store.stat(image, key).await.expect("it is listed");
        let read = async |bytes: Range<u64>| image.with(bytes.start, bytes.count(), |_| ()).await;
        let _ = store.read(image, &Recent::default(), (key, stat.version), 0..stat.size_bytes, read).await;
    }
    let _ = store.call(image, &CALLER, Call::List { name: String::new(), after: String::new() }, 8192).await;
    if options.read_only {
        return Ok(());
    }
    // The seeds have such a draft, whose blocks this reads.
    let _ = store
        .commit(image, Some(&Caller { sequence: 3, ..CALLER }), (OPEN.into(), OPEN.into()), Condition::Always)
        .await;
    store.end_sessions(|_| true);
    let key = Key::from([9; 16]);
    draft(&store, image, key, 5000).await?;
    store
        .commit(image, Some(&Caller { sequence: 2, ..CALLER }), (key, Key::from([8; 16])), Condition::Always)
        .await?;
    let mut keys = store.keys(image, None, 10_000).await?;
    store.close(image).await.expect("the disk has no faults");
    let again = Store::open(image, options).await.expect("it has written that itself").expect("a store");
    let mut kept = again.keys(image, None, 10_000).await?;
    keys.sort();
    kept.sort();
    assert_eq!(keys, kept);
    Ok(())
}

pub fn run(input: &[u8]) -> bool {
    let (settings, steps) = script::decode(input);
    let options = options(settings & FOLLOWER != 0);
    check(&compose(settings, &steps), options).now_or_never().expect("nothing waits").is_ok()
}

/// The chunks of a store that has a record of most kinds.
async fn logged(kind: Kind) -> Result<Vec<Step>, Error> {
    let image = Image::new();
    let store = Store::format(&image, kind, true, options(false)).await?;
    let [value, file, open] = [[3; 16], [4; 16], OPEN].map(Key::from);
    draft(&store, &image, value, 100).await?;
    store.commit(&image, Some(&CALLER), (value, Key::new(b"key").expect("short")), Condition::Always).await?;
    if kind == Kind::Objects {
        draft(&store, &image, file, 9000).await?;
        draft(&store, &image, open, 5000).await?;
        let steps = ["a/b", "c"].map(|name| Change::Put { name: name.into(), draft: file }).into();
        let change = Call::Change { change: 0, earlier: 0, steps, commit: true };
        for call in [change, Call::Hold { hold: 1, keys: vec![file], lasting: true }] {
            let _: Reply = store.call(&image, &Caller { slot: 1, ..CALLER }, call, 8192).await?;
        }
    }
    store.flush(&image).await?;
    let bytes = image.0.into_inner();
    let mut pointer = &bytes[ROOT][64..80];
    let mut chunks = Vec::new();
    while pointer != [0; 16] {
        let len = u16::from_le_bytes([pointer[8], pointer[9]]);
        let payload;
        (pointer, payload) = bytes[usize::from(pointer[0]) * BLOCK..][..len.into()].split_at(16);
        chunks.insert(0, Step::new(CHUNK, payload));
    }
    Ok(chunks)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let store = |settings, kind| {
        let chunks = logged(kind).now_or_never().expect("nothing waits").expect("it has room");
        script::encode(settings, chunks.into_iter().chain([Step::new(ROOT_FLIP, [0; 60])]))
    };
    let words = |magic: &[u8], words: &[u64]| {
        magic.iter().copied().chain(words.iter().flat_map(|word| word.to_le_bytes())).collect::<Vec<_>>()
    };
    let partitions = [
        Step::new(0, words(b"FOREBAYK", &[1 << 32 | 1, (BLOCKS * BLOCK - BLOCK) as u64])),
        Step::new(1, words(b"FOREBAYP", &[8, 61])),
        Step::new(2, words(&[6; 32], &[0, 1])),
    ];
    vec![
        store(0, Kind::Objects),
        store(FOLLOWER, Kind::Objects),
        store(CACHE, Kind::Cache),
        script::encode(NO_ROOT, partitions),
    ]
}
