//! Where one reactor has last found an object. Small reads of it then write to nothing that reactors share.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use forebay_calls::Key;

use crate::state::space::Epoch;

/// An extent of an object whose bytes need no further check.
pub(super) struct Found {
    /// The store's count of changes at that time.
    pub changes: u64,
    /// The key and the version, as the read has named them.
    pub asked: (Key, u32),
    pub version: u32,
    /// In the object, and where the first of them is in the volume.
    pub bytes: Range<u64>,
    pub start: u64,
    /// Its clones are counted on this reactor alone.
    #[allow(clippy::redundant_allocation)]
    pub epoch: Rc<Epoch>,
}

/// It keeps freed blocks from being used again, so it must be closed within moments.
#[derive(Default)]
pub struct Recent {
    pub(super) found: RefCell<Option<Found>>,
    is_closed: Cell<bool>,
}

impl Recent {
    /// From now on it remembers nothing.
    pub fn close(&self) {
        self.is_closed.set(true);
        self.found.take();
    }

    pub(super) fn keep(&self, found: Found) {
        if !self.is_closed.get() {
            self.found.replace(Some(found));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::task::{Context, Poll, Waker};

    use forebay_block::IoBuf;
    use forebay_calls::{Error, Kind};
    use forebay_reactor::Op;

    use super::*;
    use crate::{BLOCK, Condition, Disk, DiskOp, Store, StoreOptions};

    const BLOCKS: u64 = 64;

    struct Image(RefCell<Vec<u8>>);

    impl Image {
        fn with(&self, offset: u64, len_bytes: usize, work: impl FnOnce(&mut [u8])) -> DiskOp<'static> {
            work(&mut self.0.borrow_mut()[offset as usize..][..len_bytes]);
            Op::ready(Ok(()))
        }
    }

    impl Disk for Image {
        fn size_bytes(&self) -> u64 {
            BLOCKS * BLOCK
        }

        fn losses(&self) -> u64 {
            0
        }

        fn read<'a>(&'a self, offset: u64, buf: &'a mut IoBuf) -> DiskOp<'a> {
            self.with(offset, buf.len(), |bytes| buf.copy_from_slice(bytes))
        }

        fn write<'a>(&'a self, offset: u64, buf: &'a mut IoBuf) -> DiskOp<'a> {
            self.with(offset, buf.len(), |bytes| bytes.copy_from_slice(buf))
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
            Op::new(std::future::pending())
        }
    }

    fn now<T>(work: impl Future<Output = T>) -> Poll<T> {
        pin!(work).poll(&mut Context::from_waker(Waker::noop()))
    }

    async fn put(store: &Store, image: &Image, key: Key, byte: u8, blocks: u64) -> Result<(), Error> {
        let draft = Key::from([byte; 16]);
        store.create(image, None, &[(draft, blocks * BLOCK)]).await?;
        let write = async |bytes: Range<u64>, mut buf: IoBuf, _| image.write(bytes.start, &mut buf).await;
        store.write(image, (draft, 0), IoBuf::copy_of(&vec![byte; (blocks * BLOCK) as usize]), write).await?;
        store.commit(image, None, (draft, key), Condition::Always).await
    }

    #[test]
    fn a_read_sees_each_change_and_closing_frees_the_blocks() {
        let image = Image(vec![0; (BLOCKS * BLOCK) as usize].into());
        let options = StoreOptions { volume: [1; 16], read_only: false, seed: 1, memory: Default::default() };
        let Poll::Ready(Ok(store)) = now(Store::format(&image, Kind::Objects, true, options)) else {
            panic!("no store")
        };
        let (key, recent) = (Key::from([9; 16]), Recent::default());
        let byte_at = |offset: u64| {
            let mut found = 0;
            let read = async |bytes: Range<u64>| image.with(bytes.start, 1, |stored| found = stored[0]).await;
            now(store.read(&image, &recent, (key, 0), offset..offset + 1, read)).map_ok(|()| found)
        };
        for byte in [1, 2] {
            assert_eq!(now(put(&store, &image, key, byte, 20)), Poll::Ready(Ok(())));
            assert_eq!([0, 20 * BLOCK - 1].map(byte_at), [Poll::Ready(Ok(byte)), Poll::Ready(Ok(byte))]);
            assert_eq!(byte_at(20 * BLOCK), Poll::Ready(Err(Error::OutOfRange)));
        }
        assert_eq!(now(store.delete(&image, None, key)), Poll::Ready(Ok(())));
        assert_eq!(byte_at(0), Poll::Ready(Err(Error::NoSuchKey)));
        assert!(now(put(&store, &image, key, 3, 40)).is_pending());
        recent.close();
        assert_eq!(now(put(&store, &image, key, 3, 40)), Poll::Ready(Ok(())));
        assert_eq!((byte_at(0), recent.found.borrow().is_none()), (Poll::Ready(Ok(3)), true));
    }
}
