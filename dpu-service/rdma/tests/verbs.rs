//! The verbs wrapper on a real device. `tests/guest/run rdma_verbs` provides one.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use forebay_block::IoBuf;
use forebay_rdma::PoolKeys;
use forebay_rdma_sys::*;

const PATIENCE: Duration = Duration::from_secs(60);

/// Runs alone, and checks at its end that nothing is left.
struct Bench {
    ip: IpAddr,
    _alone: MutexGuard<'static, ()>,
}

fn bench() -> Option<Bench> {
    static ALONE: Mutex<()> = Mutex::new(());
    let Ok(ip) = std::env::var("FOREBAY_TEST_RDMA") else {
        println!("SKIPPED: FOREBAY_TEST_RDMA does not name the address of an RDMA device");
        return None;
    };
    Some(Bench { ip: ip.parse().unwrap(), _alone: ALONE.lock().unwrap_or_else(|poison| poison.into_inner()) })
}

impl Drop for Bench {
    fn drop(&mut self) {
        assert!(std::thread::panicking() || census() == Census::default(), "{:?}", census());
    }
}

struct End {
    endpoint: Endpoint,
    completions: Arc<CompletionQueue>,
    pair: QueuePair,
}

impl End {
    fn new(endpoint: Endpoint) -> Self {
        let device = endpoint.device().unwrap();
        let (domain, completions) =
            (ProtectionDomain::new(&device).unwrap(), CompletionQueue::new(&device, 256).unwrap());
        let capacity = Capacity { sends: 128, receives: 1, inline_bytes: 8 };
        Self {
            pair: QueuePair::new(&endpoint, &domain, &completions, capacity).unwrap(),
            endpoint,
            completions,
        }
    }

    fn event(&self) -> Event {
        self.endpoint.wait_event(PATIENCE).unwrap().unwrap()
    }

    /// Runs the actions, with a completion for the last one only.
    fn run(&self, actions: &[Action<'_>]) -> Result<(), WorkError> {
        let work = actions.iter().enumerate().map(|(index, action)| {
            let inline = matches!(action, Action::Write { from, .. } if from.lkey == 0);
            Work::new(index as u64, *action).signalled(index + 1 == actions.len()).inline(inline)
        });
        // SAFETY: the callers' buffers outlive this call, which waits for the last request.
        unsafe { self.pair.post(work) }.unwrap();
        let (mut space, started) = ([Completion::default()], Instant::now());
        while self.completions.poll(&mut space).unwrap().is_empty() {
            assert!(started.elapsed() < PATIENCE);
            std::thread::yield_now();
        }
        space[0].result()
    }
}

impl Bench {
    fn request(&self, hello: &[u8]) -> (End, Request) {
        let listener = Listener::bind(SocketAddr::new(self.ip, 0)).unwrap();
        let route = Route { source: Some(SocketAddr::new(self.ip, 0)), tos: Some(104) };
        let endpoint = Endpoint::resolve(listener.local_addr(), route).unwrap();
        assert!(matches!(endpoint.wait_event(PATIENCE), Ok(Some(Event::Resolved))));
        let active = End::new(endpoint);
        active.endpoint.connect(hello).unwrap();
        (active, listener.wait_request(PATIENCE).unwrap().unwrap())
    }

    fn connect(&self) -> (End, End) {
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

#[test]
fn a_machine_without_a_device_says_what_it_lacks() {
    if devices().is_ok_and(|devices| !devices.is_empty()) {
        return println!("SKIPPED: this machine has an RDMA device");
    }
    let error = Listener::bind("127.0.0.1:0".parse().unwrap()).err().unwrap();
    assert!(matches!(error, Error::NoDevice | Error::NoLibrary(_)), "{error}");
}

#[test]
fn the_device_is_listed_with_an_active_port() {
    let Some(bench) = bench() else { return };
    let name = bench.request(&[]).0.endpoint.device().unwrap().name().to_owned();
    let listed = devices().unwrap().into_iter().find(|device| device.name == name).unwrap();
    assert!(listed.sysfs_path.join("ports").is_dir());
    assert!(listed.ports.unwrap().iter().any(|port| port.state == PortState::Active));
}

#[test]
fn a_rejection_carries_its_reason() {
    let Some(bench) = bench() else { return };
    let (active, request) = bench.request(&[]);
    assert!(request.endpoint.reject(&[0; 149]).unwrap_err().to_string().contains("most allowed is 148"));
    request.endpoint.reject(b"no").unwrap();
    assert!(
        matches!(active.event(), Event::Rejected { by_peer: true, private_data } if private_data.starts_with(b"no"))
    );
}

#[test]
fn a_peer_that_leaves_before_the_handshake_is_over_has_disconnected() {
    let Some(bench) = bench() else { return };
    let (active, request) = bench.request(&[]);
    let passive = End::new(request.endpoint);
    passive.endpoint.accept(&[]).unwrap();
    // It would send the handshake's last message on taking its next event.
    drop(active);
    let event = passive.event();
    assert!(matches!(event, Event::Disconnected), "{event:?}");
}

#[test]
fn a_long_batch_writes_and_reads_back_from_another_thread() {
    let Some(bench) = bench() else { return };
    let (client, service) = bench.connect();
    let mut memory = vec![0u8; 4096];
    let (address, access) = (memory.as_mut_ptr() as u64, Access::REMOTE_READ | Access::REMOTE_WRITE);
    // SAFETY: the memory is not used until the region has been dropped.
    let region = unsafe {
        MemoryRegion::register(client.pair.domain(), address, 4096, access | Access::RELAXED_ORDERING)
    }
    .unwrap();
    let rkey = region.rkey();
    let words: Vec<[u8; 8]> = (0..100u64).map(u64::to_le_bytes).collect();
    let expected = words.concat();
    let thread = std::thread::spawn(move || {
        let (keys, back) = (PoolKeys::of(service.pair.domain()), IoBuf::zeroed(800));
        let write = |(word, offset): (&[u8; 8], u64)| Action::Write {
            from: Local::unregistered(word),
            to: Remote { address: address + offset, rkey },
        };
        let mut actions: Vec<_> = words.iter().zip((0..).step_by(8)).map(write).collect();
        let into = keys.local(&back).unwrap();
        actions.push(Action::Read { from: Remote { address, rkey }, into });
        service.run(&actions).unwrap();
        assert!(
            service.run(&[Action::Read { from: Remote { address: address + 4000, rkey }, into }]).is_err()
        );
        back
    });
    assert_eq!(*thread.join().unwrap(), expected);
    assert!(matches!(client.event(), Event::Disconnected));
    drop(region);
    assert_eq!(memory[..800], expected);
}

#[test]
fn a_peer_reaches_pooled_memory_only_through_an_open_window() {
    let Some(bench) = bench() else { return };
    for mistake in ["the slab's key", "beyond the window", "a closed window", "a write"] {
        let (owner, peer) = bench.connect();
        let limits = owner.pair.domain().device().limits();
        if !limits.windows || mistake == "beyond the window" && !limits.windows_are_bounded {
            println!("SKIPPED: {mistake}: the device has no windows, or is known not to bound them");
            continue;
        }
        let (secret, copy) = (IoBuf::copy_of(&[7; 1024]), IoBuf::zeroed(512));
        let (keys, peer_keys) = (PoolKeys::of(owner.pair.domain()), PoolKeys::of(peer.pair.domain()));
        let (region, into) = (keys.region(&secret).unwrap(), peer_keys.local(&copy).unwrap());
        let window = MemoryWindow::new(owner.pair.domain()).unwrap();
        window.advance_key();
        let from = Remote { address: secret.as_ptr() as u64, rkey: window.rkey() };
        let (address, access) = (from.address, Access::REMOTE_READ);
        owner
            .run(&[Action::Bind { window: &window, region: &region, address, len_bytes: 512, access }])
            .unwrap();
        peer.run(&[Action::Read { from, into }]).unwrap();
        assert_eq!(*copy, [7; 512]);
        let action = match mistake {
            "the slab's key" => Action::Read { from: Remote { rkey: region.rkey(), ..from }, into },
            "beyond the window" => Action::Read { from: Remote { address: address + 1, ..from }, into },
            "a write" => Action::Write { from: into, to: from },
            _ => {
                owner.run(&[Action::Invalidate { rkey: from.rkey }]).unwrap();
                Action::Read { from, into }
            }
        };
        assert!(peer.run(&[action]).is_err(), "{mistake} worked");
    }
}

#[test]
fn a_failed_queue_pair_flushes_its_work() {
    let Some(bench) = bench() else { return };
    let (end, _peer) = bench.connect();
    end.pair.fail();
    let nothing = Action::Write { from: Local::default(), to: Remote::default() };
    assert!(end.run(&[nothing]).unwrap_err().is_flushed());
}
