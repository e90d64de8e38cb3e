//! The catalogue on a disk that can fail at any write, and then lose any sectors that were not flushed.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};

use forebay_catalogue::{Catalogue, Change, Disk, Error, Import};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

const SECTOR: usize = 512;
const LEASE: std::ops::Range<usize> = 4096..8192;

type Files = BTreeMap<String, Vec<u8>>;

#[derive(Clone)]
struct State {
    seen: Vec<u8>,
    durable: Vec<u8>,
    /// Every version of a sector since the last flush.
    cached: Vec<(usize, Vec<u8>)>,
    /// How many more flushes, and writes outside the lease, succeed.
    steps_left: usize,
}

/// With the flag, it is slow to read the lease.
struct Fragile(Mutex<State>, bool);

impl Fragile {
    fn holding(bytes: Vec<u8>) -> Arc<Self> {
        Self::from(State { seen: bytes.clone(), durable: bytes, cached: Vec::new(), steps_left: usize::MAX })
    }

    fn from(state: State) -> Arc<Self> {
        Arc::new(Self(Mutex::new(state), false))
    }

    /// What the next writer finds, which fails after `steps`. A dead writer's lease has run out by then.
    fn for_next_writer(&self, steps: usize) -> Arc<Self> {
        let mut state = self.0.lock().unwrap().clone();
        state.seen[LEASE].fill(0);
        Self::from(State { steps_left: steps, ..state })
    }

    fn after_power_loss(&self, rng: &mut SmallRng) -> Arc<Self> {
        let State { mut durable, cached, .. } = self.0.lock().unwrap().clone();
        for (at, sector) in cached {
            if rng.random() {
                continue;
            }
            durable[at..at + SECTOR].copy_from_slice(&sector);
        }
        Self::holding(durable)
    }
}

impl State {
    fn step(&mut self) -> io::Result<()> {
        self.steps_left = self.steps_left.checked_sub(1).ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(())
    }
}

impl Disk for Fragile {
    fn name(&self) -> &str {
        "v"
    }

    fn size_bytes(&self) -> u64 {
        self.0.lock().unwrap().seen.len() as u64
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        bytes.copy_from_slice(&self.0.lock().unwrap().seen[offset as usize..][..bytes.len()]);
        // Lets another writer in between a look at the lease and what follows from it.
        if LEASE.contains(&(offset as usize)) && self.1 {
            std::thread::sleep(std::time::Duration::from_micros(200));
        }
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let state = &mut *self.0.lock().unwrap();
        let offset = offset as usize;
        if !LEASE.contains(&offset) {
            state.step()?;
        }
        state.seen[offset..][..bytes.len()].copy_from_slice(bytes);
        let sectors = (offset / SECTOR * SECTOR..offset + bytes.len()).step_by(SECTOR);
        state.cached.extend(sectors.map(|at| (at, state.seen[at..at + SECTOR].to_vec())));
        Ok(())
    }

    fn flush(&self) -> io::Result<()> {
        let state = &mut *self.0.lock().unwrap();
        state.step()?;
        state.durable.clone_from(&state.seen);
        state.cached.clear();
        Ok(())
    }
}

fn blank() -> Arc<Fragile> {
    Fragile::holding(vec![0; 128 << 10])
}

fn begin(disk: &Arc<Fragile>) -> Result<Change, Error> {
    Change::begin(disk.clone(), false, || true)
}

fn add(disk: &Fragile, change: &mut Change, name: &str, bytes: &[u8]) -> Result<(), Error> {
    Ok(disk.write(change.add(name, bytes.len() as u64)?.offset, bytes)?)
}

/// Makes the catalogue hold exactly `files`, and rewrites only those that differ.
fn publish(disk: &Arc<Fragile>, files: &Files) -> Result<(), Error> {
    let mut change = begin(disk)?;
    let before = contents(disk);
    before.keys().filter(|name| !files.contains_key(*name)).try_for_each(|name| change.remove(name))?;
    for (name, bytes) in files.iter().filter(|(name, bytes)| before.get(*name) != Some(bytes)) {
        add(disk, &mut change, name, bytes)?;
    }
    change.commit()
}

fn contents(disk: &Fragile) -> Files {
    let read = |file: &forebay_catalogue::File| {
        let mut bytes = vec![0; file.size_bytes as usize];
        disk.read(file.offset, &mut bytes).unwrap();
        (file.name.clone(), bytes)
    };
    Catalogue::read(disk).unwrap().files().map(read).collect()
}

fn vary(files: &Files, rng: &mut SmallRng) -> Files {
    let mut files = files.clone();
    for name in ["a", "m/b", "m/c", "m.d"] {
        match rng.random_range(0..4) {
            0 => drop(files.remove(name)),
            1 => {}
            _ => drop(files.insert(name.into(), vec![rng.random(); rng.random_range(0..4) * 1700])),
        }
    }
    files
}

/// Runs a change that is cut after 0, 1, 2, ... steps, until it succeeds. Gives the disk after each.
fn cut_everywhere(disk: &Fragile, files: &Files) -> Vec<Arc<Fragile>> {
    let mut outcomes = Vec::new();
    loop {
        outcomes.push(disk.for_next_writer(outcomes.len()));
        match publish(&outcomes[outcomes.len() - 1], files) {
            Ok(()) => return outcomes,
            Err(error) => assert!(matches!(error, Error::Disk(_)), "{error}"),
        }
    }
}

#[test]
fn a_crash_at_any_write_leaves_the_old_or_the_new_files_whole() {
    for seed in 0..6 {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let mut disk = blank();
        let mut old = Files::new();
        for _ in 0..4 {
            let new = vary(&old, rng);
            let newer = vary(&old, rng);
            let outcomes = cut_everywhere(&disk, &new);
            for (cut, first) in outcomes.iter().enumerate() {
                for _ in 0..4 {
                    let found = contents(&first.after_power_loss(rng));
                    assert!(
                        found == new || (found == old && cut + 1 < outcomes.len()),
                        "seed {seed}, cut {cut}"
                    );
                }
                // The writer alone has died, and the power fails under the next one.
                for second in cut_everywhere(first, &newer) {
                    let found = contents(&second.after_power_loss(rng));
                    assert!(
                        [&old, &new, &newer].contains(&&found),
                        "seed {seed}, cut {cut}, and then another"
                    );
                }
            }
            (disk, old) = (outcomes[outcomes.len() - 1].clone(), new);
        }
    }
}

#[test]
fn writers_take_turns_and_lose_no_file() {
    let state = Fragile::holding(vec![0; 256 << 10]).0.lock().unwrap().clone();
    let disk = Arc::new(Fragile(Mutex::new(state), true));
    let files: Files = (0..24).map(|number| (format!("f{number}"), vec![number; 3000])).collect();
    std::thread::scope(|scope| {
        for (name, bytes) in &files {
            scope.spawn(|| {
                let mut change = begin(&disk).unwrap();
                add(&disk, &mut change, name, bytes).and_then(|()| change.commit()).unwrap();
            });
        }
    });
    assert_eq!(contents(&disk), files);
}

#[test]
fn a_live_writer_is_waited_for_and_a_dead_one_is_not() {
    let disk = blank();
    let live = begin(&disk).unwrap();
    let mut looks = 0..;
    let orphaned = Fragile::from(disk.0.lock().unwrap().clone());
    std::thread::scope(|scope| {
        scope.spawn(|| begin(&orphaned).unwrap().commit().unwrap());
        let waited = Change::begin(disk.clone(), false, || looks.next() < Some(110));
        assert!(matches!(waited, Err(Error::GaveUp(_))));
    });
    disk.write(LEASE.start as u64, &[0; 4096]).unwrap();
    assert!(matches!(live.commit(), Err(Error::LostLease(_))));
}

#[test]
fn other_data_and_damage_are_refused_and_left_alone() {
    let published = blank();
    publish(&published, &Files::from([("a".into(), vec![1; 10])])).unwrap();
    let changed = |disk: &Fragile, at: usize| {
        let mut bytes = disk.0.lock().unwrap().seen.clone();
        bytes[at] ^= 2;
        bytes
    };
    let cases = [
        (changed(&blank(), 0), "other data"),
        (changed(&blank(), 5000), "other data"),
        (changed(&blank(), 100_000), "other data"),
        (changed(&published, 8), "version 3"),
        (changed(&published, 16), "damaged"),
        (changed(&published, 8192 + 16384 + 3), "damaged"),
    ];
    for (bytes, words) in cases {
        let disk = Fragile::holding(bytes.clone());
        for error in [Catalogue::read(&*disk).err(), begin(&disk).err()] {
            assert!(error.unwrap().to_string().contains(words), "{words}");
        }
        assert!(disk.0.lock().unwrap().seen == bytes);
        Change::begin(disk.clone(), true, || true).unwrap().commit().unwrap();
        assert_eq!(contents(&disk), Files::new());
    }
}

#[test]
fn bad_names_and_lack_of_room_are_refused() {
    let disk = blank();
    let mut change = begin(&disk).unwrap();
    change.add("m/a", 1).unwrap();
    for name in ["", "/a", "a/", "a//b", "../a", "a/./b", "a\0", &"x".repeat(1025), "m", "m/a/b"] {
        assert!(matches!(change.add(name, 1), Err(Error::BadName(..))), "{name:?}");
    }
    let room = (128 - 8 - 32 - 4) << 10;
    assert!(matches!(change.add("big", room + 1), Err(Error::Full(..))));
    assert!(matches!(change.add("big", u64::MAX), Err(Error::Full(..))));
    change.add("big", room).unwrap();
    let names = (0..).map(|number| format!("{number:0>998}"));
    assert_eq!(names.take_while(|name| change.add(name, 0).is_ok()).count(), 15);
    let refusal = change.add(&"x".repeat(1024), 0).unwrap_err().to_string();
    assert!(refusal.contains("more than 17 names") && refusal.contains("16384 bytes"), "{refusal}");
    change.commit().unwrap();
    assert_eq!(contents(&disk).len(), 17);
    assert!(matches!(begin(&Fragile::holding(vec![0; 4096])), Err(Error::Full(..))));
}

#[test]
fn a_name_has_at_most_1024_bytes() {
    let mut change = begin(&blank()).unwrap();
    change.add(&"x".repeat(1024), 1).unwrap();
    assert!(change.add(&"x".repeat(1025), 1).unwrap_err().to_string().contains("1,024 bytes"));
}

#[test]
fn a_folder_of_more_than_200_000_files_is_refused() {
    let [files, links] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    (0..500).for_each(|at| std::fs::write(files.path().join(at.to_string()), "").unwrap());
    (0..400).for_each(|at| std::os::unix::fs::symlink(&files, links.path().join(at.to_string())).unwrap());
    std::fs::write(links.path().join("last"), "").unwrap();
    let refusal = Import::scan(links.path(), Some("m")).err().unwrap().to_string();
    assert!(refusal.contains("limit of 200000 files"), "{refusal}");
}

#[test]
fn a_reader_learns_that_its_file_was_replaced() {
    let disk = blank();
    let version = |byte| Files::from([("a".into(), vec![byte; 10])]);
    publish(&disk, &version(1)).unwrap();
    let first = Catalogue::read(&*disk).unwrap();
    first.confirm(first.files()).unwrap();
    [2, 3].iter().for_each(|byte| publish(&disk, &version(*byte)).unwrap());
    let last = Catalogue::read(&*disk).unwrap();
    assert_eq!(last.find("a").unwrap()[0].offset, first.find("a").unwrap()[0].offset);
    assert!(matches!(last.confirm(first.files()), Err(Error::Replaced(..))));
}

#[test]
fn the_stored_format_is_the_documented_one() {
    let table =
        [&40960u64.to_le_bytes()[..], &5u64.to_le_bytes(), &7u64.to_le_bytes(), &[3, 0], b"m/a"].concat();
    let words = |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let root = [&b"FOREBAYF"[..], &words(&[1, 16384, 9, 0, 29, crc_fast::crc32_iscsi(&table)])].concat();
    let disk = blank();
    disk.write(0, &[&root[..], &words(&[crc_fast::crc32_iscsi(&root)])].concat()).unwrap();
    disk.write(8192 + 16384, &table).and_then(|()| disk.write(40960, b"hello")).unwrap();
    assert_eq!(contents(&disk), Files::from([("m/a".into(), b"hello".into())]));
}
