//! Both ends of a connection in one process, driven by blocking calls.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use forebay_rdma_sys::*;

use crate::fabric;

const PATIENCE: Duration = Duration::from_secs(60);

/// Runs alone, and checks at its end that nothing is left.
pub struct Bench {
    ip: IpAddr,
    /// The active side's address.
    pub source: IpAddr,
    _alone: MutexGuard<'static, ()>,
}

pub fn bench() -> Option<Bench> {
    static ALONE: Mutex<()> = Mutex::new(());
    let ip = fabric::address_for("the tests of the verbs")?;
    Some(Bench { ip, source: ip, _alone: ALONE.lock().unwrap_or_else(|poison| poison.into_inner()) })
}

impl Drop for Bench {
    fn drop(&mut self) {
        assert!(std::thread::panicking() || census() == Census::default(), "{:?}", census());
    }
}

pub const SENDS: u32 = 128;

pub struct End {
    pub endpoint: Endpoint,
    pub completions: Arc<CompletionQueue>,
    pub pair: QueuePair,
}

impl End {
    pub fn new(endpoint: Endpoint) -> Self {
        let device = endpoint.device().unwrap();
        let domain = ProtectionDomain::new(&device).unwrap();
        let completions = CompletionQueue::new(&device, 256).unwrap();
        let capacity = Capacity { sends: SENDS, receives: 1, inline_bytes: 8 };
        Self {
            pair: QueuePair::new(&endpoint, &domain, &completions, capacity).unwrap(),
            endpoint,
            completions,
        }
    }

    pub fn event(&self) -> Event {
        self.endpoint.wait_event(PATIENCE).unwrap().unwrap()
    }

    /// Runs the actions, with a completion for the last one only.
    pub fn run(&self, actions: &[Action<'_>]) -> Result<(), WorkError> {
        let work = actions.iter().enumerate().map(|(index, action)| {
            let inline = matches!(action, Action::Write { from, .. } if from.lkey == 0);
            Work::new(index as u64, *action).signalled(index + 1 == actions.len()).inline(inline)
        });
        // SAFETY: the callers' buffers outlive this call, which waits for the last request.
        unsafe { self.pair.post(work) }.unwrap();
        self.completion().result()
    }

    pub fn completion(&self) -> Completion {
        let mut space = [Completion::default()];
        let started = Instant::now();
        while self.completions.poll(&mut space).unwrap().is_empty() {
            assert!(started.elapsed() < PATIENCE);
            std::thread::yield_now();
        }
        space[0]
    }
}

impl Bench {
    pub fn request(&self, hello: &[u8]) -> (End, Request) {
        let listener = Listener::bind(SocketAddr::new(self.ip, 0)).unwrap();
        let route = Route { source: Some(SocketAddr::new(self.source, 0)), tos: Some(104) };
        let endpoint = Endpoint::resolve(listener.local_addr(), route).unwrap();
        assert!(matches!(endpoint.wait_event(PATIENCE), Ok(Some(Event::Resolved))));
        let active = End::new(endpoint);
        active.endpoint.connect(hello).unwrap();
        (active, listener.wait_request(PATIENCE).unwrap().unwrap())
    }

    pub fn connect(&self) -> (End, End) {
        let (active, request) = self.request(b"hello");
        assert!(request.private_data.starts_with(b"hello"));
        assert_eq!(request.endpoint.peer_addr(), active.endpoint.local_addr());
        let passive = End::new(request.endpoint);
        passive.endpoint.accept(b"welcome").unwrap();
        assert!(matches!(active.event(), Event::Established(data) if data.starts_with(b"welcome")));
        assert!(matches!(passive.event(), Event::Established(_)));
        (active, passive)
    }
}
