//! One end of a connection that does exactly what a test tells it to, blocking.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use forebay_rdma_sys::*;

use crate::node::PATIENCE;

/// The ID of any work but a receive, whose ID is its place in the memory.
const SENT: u64 = 0;
const MOST_RECEIVES: usize = 256;
const RECEIVE_BYTES: usize = 128;
/// Where the memory that the peer may use starts.
const DATA: usize = 16 << 10;
const RECEIVES: usize = 2 * DATA;

pub struct Raw {
    pair: QueuePair,
    region: MemoryRegion,
    memory: Box<[u8]>,
    completions: Arc<CompletionQueue>,
    received: VecDeque<Vec<u8>>,
    has_ended: bool,
    /// Whether it posts a receive after each message.
    keeps_receiving: bool,
    pub endpoint: Endpoint,
}

impl Raw {
    pub fn new(endpoint: Endpoint) -> Self {
        let device = endpoint.device().unwrap();
        let domain = ProtectionDomain::new(&device).unwrap();
        let completions = CompletionQueue::new(&device, 2 * MOST_RECEIVES as u32).unwrap();
        let pair = QueuePair::new(
            &endpoint,
            &domain,
            &completions,
            Capacity { sends: 4, receives: MOST_RECEIVES as u32, inline_bytes: 0 },
        );
        let mut memory = vec![0; RECEIVES + MOST_RECEIVES * RECEIVE_BYTES].into_boxed_slice();
        let access = AccessFlags::REMOTE_READ | AccessFlags::REMOTE_WRITE;
        // SAFETY: the region is dropped first, and the tests use the memory only between transfers.
        let region =
            unsafe { MemoryRegion::register(&domain, memory.as_mut_ptr() as u64, memory.len(), access) };
        let this = Self {
            pair: pair.unwrap(),
            region: region.unwrap(),
            memory,
            completions,
            received: VecDeque::new(),
            has_ended: false,
            keeps_receiving: true,
            endpoint,
        };
        this.post_receives(1);
        this
    }

    /// None may be posted yet.
    pub fn post_receives(&self, count: usize) {
        let places = (RECEIVES..).step_by(RECEIVE_BYTES).take(count);
        let receives = places.map(|at| (at as u64, self.region.part(at, RECEIVE_BYTES as u32)));
        // SAFETY: as in `new`.
        unsafe { self.pair.post_receives(receives) }.unwrap();
    }

    pub fn event(&self) -> Event {
        if self.has_ended {
            Event::Disconnected
        } else {
            self.endpoint.wait_event(PATIENCE).unwrap().unwrap()
        }
    }

    /// Answers no more packets, and does not tell the peer.
    pub fn fall_silent(&self) {
        self.pair.fail();
    }

    /// Takes one more message, and then only those of [`Self::post_receives`].
    pub fn stop_receiving(&mut self) {
        self.keeps_receiving = false;
    }

    /// Puts `bytes` where the peer can reach them.
    pub fn expose(&mut self, bytes: &[u8]) -> Remote {
        self.memory[DATA..][..bytes.len()].copy_from_slice(bytes);
        Remote { address: self.region.address() + DATA as u64, rkey: self.region.rkey() }
    }

    fn next_completion(&mut self) -> Result<u64, WorkError> {
        let mut space = [Completion::default()];
        let started = Instant::now();
        while self.completions.poll(&mut space).unwrap().is_empty() {
            assert!(started.elapsed() < PATIENCE);
            // A peer may leave without acknowledging our last message, which soft-RoCE then repeats for ever.
            if matches!(self.endpoint.try_event().unwrap(), Some(Event::Disconnected)) {
                self.has_ended = true;
                self.pair.fail();
            }
            std::thread::yield_now();
        }
        space[0].result()?;
        if let Some(len) = space[0].received_bytes() {
            self.received.push_back(self.memory[space[0].id() as usize..][..len].into());
            if self.keeps_receiving {
                self.post_receives(1);
            }
        }
        Ok(space[0].id())
    }

    fn run(&mut self, action: Action<'_>) -> Result<(), WorkError> {
        // SAFETY: as in `new`.
        unsafe { self.pair.post([Work::new(SENT, action).signalled(true)]) }.unwrap();
        while self.next_completion()? != SENT {}
        Ok(())
    }

    pub fn send(&mut self, capsule: &[u8]) -> Result<(), WorkError> {
        self.memory[..capsule.len()].copy_from_slice(capsule);
        let head = self.region.part(0, capsule.len() as u32);
        self.run(Action::Send { head, tail: Local::default(), invalidate: None })
    }

    pub fn receive(&mut self) -> Vec<u8> {
        while self.received.is_empty() {
            self.next_completion().unwrap();
        }
        self.received.pop_front().unwrap()
    }

    pub fn read(&mut self, from: Remote, len_bytes: u32) -> Result<(), WorkError> {
        self.run(Action::Read { from, into: self.region.part(DATA, len_bytes) })
    }

    pub fn write(&mut self, to: Remote, len_bytes: u32) -> Result<(), WorkError> {
        self.run(Action::Write { from: self.region.part(DATA, len_bytes), to })
    }
}
