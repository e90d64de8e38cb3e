//! Reads files of this machine in batches, each while the one before it is being stored.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::{io, thread};

use memmap2::{Advice, MmapMut};

use crate::{Error, Object};

/// There are two batches, of up to so many bytes and files.
const BATCH_BYTES: usize = 128 << 20;
const BATCH_FILES: usize = 4096;
/// A thread reads so much of a long file. One alone copies only a few GB/s from the page cache.
const SHARE_BYTES: usize = 32 << 20;

/// Bytes of several drafts, which follow each other.
struct Batch {
    bytes: MmapMut,
    len_bytes: usize,
    /// The draft, the offset and the length of each.
    parts: Vec<(Object, u64, usize)>,
}

impl Batch {
    fn new() -> io::Result<Self> {
        let bytes = MmapMut::map_anon(BATCH_BYTES)?;
        // Linux may have no huge pages, which costs only speed.
        let _ = bytes.advise(Advice::HugePage);
        Ok(Self { bytes, len_bytes: 0, parts: Vec::new() })
    }
}

/// Each file must have the size of its draft. `store` gets a draft, an offset and the bytes of each part, in order.
pub(crate) fn read_ahead<'a>(
    files: impl Iterator<Item = (&'a Path, Object)> + Send,
    mut store: impl FnMut(&[(Object, u64, &[u8])]) -> Result<(), Error>,
) -> Result<(), Error> {
    thread::scope(|scope| {
        let (give_full, full) = mpsc::sync_channel(0);
        let (give_empty, empty) = mpsc::channel();
        give_empty.send(Batch::new()?).expect("its receiver is here");
        let read = move || read_all(files, &give_full, &empty);
        let reader = thread::Builder::new().name("forebay-read".into()).spawn_scoped(scope, read)?;
        for mut batch in full {
            let mut rest = &batch.bytes[..];
            let part = |(draft, offset, len)| (draft, offset, rest.split_off(..len).expect("it has them"));
            store(&batch.parts.drain(..).map(part).collect::<Vec<_>>())?;
            // The reader may have finished.
            let _ = give_empty.send(Batch { len_bytes: 0, ..batch });
        }
        reader.join().expect("the reader does not panic")
    })
}

/// It stops once its batches are no longer taken.
fn read_all<'a>(
    files: impl Iterator<Item = (&'a Path, Object)>,
    full: &SyncSender<Batch>,
    empty: &Receiver<Batch>,
) -> Result<(), Error> {
    let mut batch = Batch::new()?;
    for (path, draft) in files {
        let unreadable = |cause| Error::Source(path.into(), cause);
        let file = File::open(path).map_err(unreadable)?;
        let modified = || file.metadata().and_then(|found| found.modified()).map_err(unreadable);
        let (opened, mut done) = (modified()?, 0);
        while done < draft.size_bytes {
            let len = (draft.size_bytes - done).min((BATCH_BYTES - batch.len_bytes) as u64) as usize;
            read_shares(&file, done, &mut batch.bytes[batch.len_bytes..][..len]).map_err(unreadable)?;
            batch.parts.push((draft, done, len));
            batch.len_bytes += len;
            done += len as u64;
            if batch.len_bytes == BATCH_BYTES || batch.parts.len() == BATCH_FILES {
                let Some(next) = full.send(batch).ok().and_then(|()| empty.recv().ok()) else {
                    return Ok(());
                };
                batch = next;
            }
        }
        if file.read_at(&mut [0], done).map_err(unreadable)? > 0 {
            return Err(unreadable(changed_size()));
        } else if modified()? != opened {
            return Err(unreadable(io::Error::other("it was written to while it was being read")));
        }
    }
    let _ = full.send(batch);
    Ok(())
}

fn read_shares(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    let read = |(share, offset): (&mut [u8], u64)| match file.read_exact_at(share, offset) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(changed_size()),
        result => result,
    };
    let mut shares = bytes.chunks_mut(SHARE_BYTES).zip((offset..).step_by(SHARE_BYTES));
    thread::scope(|scope| {
        let own = shares.next();
        let start = |share| thread::Builder::new().spawn_scoped(scope, move || read(share));
        let others = shares.map(start).collect::<io::Result<Vec<_>>>()?;
        own.map_or(Ok(()), read)?;
        others.into_iter().try_for_each(|other| other.join().expect("a read does not panic"))
    })
}

fn changed_size() -> io::Error {
    io::Error::other("its size has changed meanwhile")
}

#[cfg(test)]
mod tests {
    use forebay_calls::Key;

    use super::*;

    fn draft(number: u8, size_bytes: usize) -> Object {
        Object { key: Key::from([number; 16]), version: 0, size_bytes: size_bytes as u64 }
    }

    #[test]
    fn files_arrive_whole_across_shares_and_batches() {
        let folder = tempfile::tempdir().unwrap();
        let pattern = Vec::from_iter((0..65_521u32).map(|at| (at % 251) as u8 ^ (at >> 8) as u8));
        let long = pattern.repeat((2 * BATCH_BYTES + SHARE_BYTES).div_ceil(pattern.len()));
        let contents = [&pattern[..5], &[], &long, &pattern[7..]];
        let paths = [0, 1, 2, 3].map(|number| folder.path().join(number.to_string()));
        paths.iter().zip(contents).for_each(|(path, bytes)| std::fs::write(path, bytes).unwrap());
        let files = (0..4).map(|at| (&*paths[at], draft(at as u8, contents[at].len())));
        let mut left = contents;
        let store = |parts: &[(Object, u64, &[u8])]| {
            for (draft, offset, bytes) in parts {
                let rest = &mut left[usize::from(draft.key.as_bytes()[0])];
                assert_eq!(offset + rest.len() as u64, draft.size_bytes);
                assert!(rest.split_off(..bytes.len()) == Some(bytes));
            }
            Ok(())
        };
        read_ahead(files, store).unwrap();
        assert!(left.iter().all(|rest| rest.is_empty()));
    }

    #[test]
    fn a_file_that_changes_is_refused_and_a_failure_to_store_ends_the_reading() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let size_bytes = 3 * BATCH_BYTES + SHARE_BYTES + 9;
        file.as_file().set_len(size_bytes as u64).unwrap();
        let files = |size_bytes| std::iter::once((file.path(), draft(1, size_bytes)));
        for expected in [0, size_bytes - 1, size_bytes + 1] {
            let refusal = read_ahead(files(expected), |_| Ok(())).unwrap_err();
            assert!(refusal.to_string().contains("its size has changed"), "{refusal}");
        }
        let touch = |_: &[(Object, u64, &[u8])]| Ok(file.as_file().set_modified(std::time::UNIX_EPOCH)?);
        assert!(read_ahead(files(size_bytes), touch).unwrap_err().to_string().contains("it was written to"));
        assert!(matches!(read_ahead(files(size_bytes), |_| Err(Error::Missing(7))), Err(Error::Missing(7))));
    }
}
