//! A link that gives the service no mapping of the client's memory, and reorders what RDMA verbs permit.
//!
//! Reads start late and tear between words. A write completes before it is visible, and trickles into
//! its memory afterwards: in order within one memory, in any order between memories. Only a read of the
//! same memory hurries it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use forebay_block::IoBuf;
use forebay_queue::DataPointer;
use forebay_reactor::{Op, Reactor};
use forebay_rings::{Link, LinkDown, LinkOp, Place};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

/// One memory of a client, which the test or its kernels use meanwhile.
pub struct Memory {
    words: Box<[AtomicU64]>,
    /// Where the aligned part starts.
    first: usize,
    len_bytes: usize,
}

impl Memory {
    /// Zeroed, and aligned to 256 bytes.
    pub fn new(len_bytes: usize) -> Self {
        let words: Box<[_]> = (0..len_bytes / 8 + 33).map(|_| AtomicU64::new(0)).collect();
        Self { first: words.as_ptr().align_offset(256), words, len_bytes }
    }

    pub fn address(&self) -> u64 {
        self.words[self.first..].as_ptr().expose_provenance() as u64
    }

    pub fn load(&self, offset: u64, len_bytes: usize) -> Vec<u8> {
        let start = offset as usize;
        let end = offset as usize + len_bytes;
        assert!(end <= self.len_bytes, "a read beyond the client's memory");
        let words = &self.words[self.first..][start / 8..end.div_ceil(8)];
        let words: Vec<_> = words.iter().map(|word| word.load(Ordering::SeqCst).to_ne_bytes()).collect();
        words.as_flattened()[start % 8..][..len_bytes].to_vec()
    }

    /// Each aligned word changes at once, and they change in ascending order.
    pub fn store(&self, offset: u64, mut bytes: &[u8]) {
        let mut at = offset as usize;
        assert!(at + bytes.len() <= self.len_bytes, "a write beyond the client's memory");
        while !bytes.is_empty() {
            let (piece, rest) = bytes.split_at(bytes.len().min(8 - at % 8));
            let patch = |word: u64| {
                let mut word = word.to_ne_bytes();
                word[at % 8..][..piece.len()].copy_from_slice(piece);
                Some(u64::from_ne_bytes(word))
            };
            let _ = self.words[self.first + at / 8].fetch_update(Ordering::SeqCst, Ordering::SeqCst, patch);
            (at, bytes) = (at + piece.len(), rest);
        }
    }
}

/// The client's end.
pub struct Client {
    /// The rings, and then the buffers by region.
    pub memories: Vec<Memory>,
    /// Set it to break the link.
    pub down: AtomicBool,
    /// Multiplies every delay, and starts at 1.
    pub slowness: AtomicU64,
    seed: u64,
    claims_order: bool,
}

impl Client {
    /// With `claims_order` the link lies about its writes, which lets a test show that order matters.
    pub fn new(seed: u64, sizes: &[usize], claims_order: bool) -> Arc<Self> {
        let memories = sizes.iter().map(|size| Memory::new(*size)).collect();
        Arc::new(Self { memories, down: false.into(), slowness: 1.into(), seed, claims_order })
    }

    pub fn link(self: &Arc<Self>, reactor: &Reactor) -> Rc<dyn Link> {
        Rc::new(Reordering(Rc::new(Wire {
            client: self.clone(),
            reactor: reactor.clone(),
            random: SmallRng::seed_from_u64(self.seed ^ (reactor.index() as u64) << 32).into(),
            posted: self.memories.iter().map(|_| Posted::default()).collect(),
        })))
    }
}

/// Writes on their way into one memory.
#[derive(Default)]
struct Posted {
    pieces: RefCell<VecDeque<(u64, Vec<u8>)>>,
    trickling: Cell<bool>,
}

struct Wire {
    client: Arc<Client>,
    reactor: Reactor,
    random: RefCell<SmallRng>,
    posted: Vec<Posted>,
}

impl Wire {
    async fn delay(&self, most_micros: u64) -> Result<(), LinkDown> {
        let nanos = self.random.borrow_mut().random_range(0..=1000 * most_micros);
        self.reactor.sleep(Duration::from_nanos(nanos * self.client.slowness.load(Ordering::Relaxed))).await;
        if self.client.down.load(Ordering::Relaxed) { Err(LinkDown) } else { Ok(()) }
    }

    fn send(self: &Rc<Self>, memory: usize, offset: u64, bytes: &[u8]) {
        let pieces = bytes.chunks(1024).zip((offset..).step_by(1024)).map(|(piece, at)| (at, piece.to_vec()));
        self.posted[memory].pieces.borrow_mut().extend(pieces);
        if !self.posted[memory].trickling.replace(true) {
            let wire = self.clone();
            self.reactor.spawn(async move {
                while wire.delay(100).await.is_ok() && wire.deliver(memory, 4) {}
                wire.posted[memory].trickling.set(false);
            });
        }
    }

    /// Says whether any pieces are left.
    fn deliver(&self, memory: usize, most: usize) -> bool {
        let mut pieces = self.posted[memory].pieces.borrow_mut();
        let count = most.min(pieces.len());
        pieces.drain(..count).for_each(|(offset, bytes)| self.client.memories[memory].store(offset, &bytes));
        !pieces.is_empty()
    }
}

struct Reordering(Rc<Wire>);

impl Link for Reordering {
    fn contains(&self, data: DataPointer, len_bytes: usize) -> bool {
        let memory = self.0.client.memories.get(data.region as usize);
        data.region > 0
            && memory
                .is_some_and(|memory| data.offset.saturating_add(len_bytes as u64) <= memory.len_bytes as u64)
    }

    fn read<'a>(&'a self, from: Place, buf: &'a mut IoBuf) -> LinkOp<'a> {
        let (memory, offset) = match from {
            Place::Rings(offset) => (0, offset),
            Place::Data(data) => (data.region as usize, data.offset),
        };
        Op::new(async move {
            self.0.delay(5).await?;
            self.0.deliver(memory, usize::MAX);
            // Up to four pieces, cut between words, arrive in any order and at different times.
            let step = (buf.len() / 4).next_multiple_of(8).max(8);
            let head_len = (offset.next_multiple_of(8) - offset).min(buf.len() as u64) as usize;
            let (head, rest) = buf.split_at_mut(head_len);
            let rest = rest.chunks_mut(step).zip((offset + head.len() as u64..).step_by(step));
            let mut pieces: Vec<_> = rest.chain([(head, offset)]).collect();
            pieces.shuffle(&mut *self.0.random.borrow_mut());
            for (piece, at) in pieces {
                piece.copy_from_slice(&self.0.client.memories[memory].load(at, piece.len()));
                self.0.delay(2).await?;
            }
            Ok(())
        })
    }

    fn write<'a>(&'a self, to: DataPointer, buf: &'a mut IoBuf) -> LinkOp<'a> {
        Op::new(async move {
            self.0.delay(5).await?;
            self.0.send(to.region as usize, to.offset, buf);
            self.0.delay(5).await
        })
    }

    fn post(&self, offset: u64, word: u64) {
        self.0.send(0, offset, &word.to_le_bytes());
    }

    fn orders_writes(&self) -> bool {
        self.0.client.claims_order
    }
}
