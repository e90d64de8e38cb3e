//! What is particular to the RDMA link.

use std::process::Stdio;
use std::time::{Duration, Instant};

use forebay_control::v1::attach_service_client::AttachServiceClient;
use forebay_control::v1::control_service_client::ControlServiceClient;
use forebay_control::v1::*;
use forebay_gpu_client::{Client, DataPath, Error, Lanes, Link, Options};
use forebay_host_shim::Mapping;
use forebay_queue::{DataPointer, Layout, RINGS_REGION};
use forebay_rdma_sys::{
    AccessFlags, Capacity, CompletionQueue, Endpoint, Event, MemoryRegion, ProtectionDomain, QueuePair,
    Route, census,
};
use tonic::transport::Channel;
use zerocopy::IntoBytes;

use crate::fabric::{self, Fabric, Port, address};
use crate::harness::{Service, document, eventually};
use crate::rig::{Build, Rig, assert_same, download};

const HOST_NQN: &str = "nqn.2026-12.io.forebay:test-dpu";
const PATIENCE: Duration = Duration::from_secs(60);

pub fn start(service: &mut Service) {
    let link = std::net::SocketAddr::new(address().unwrap(), 0).to_string();
    service.start_with(&["--rdma-link", &link, "--host-nqn", HOST_NQN]);
}

/// Starts `service`, and a storage target for it. Gives the target and its back end's address.
pub fn start_pair(service: &mut Service, size_bytes: usize) -> (Service, String) {
    start(service);
    let size = (size_bytes + size_bytes / 32 + (4 << 20)).next_multiple_of(4096);
    let listener = std::net::SocketAddr::new(address().unwrap(), 0);
    let volumes = document(&[("raw", &format!("backend = 'ram:'; size = {size}; cipher = 'none'"))]);
    let storage = Service::with(&format!(
        "listeners = ['nvme+rdma://{listener}']\n{}",
        volumes.replacen('\n', &format!("\nhosts = ['{HOST_NQN}']\n"), 1)
    ));
    let backend = format!(
        "nvme+rdma://{}/nqn.2026-12.io.forebay:t/1",
        storage.status()["listeners"][0]["bound"].as_str().unwrap()
    );
    (storage, backend)
}

fn call<T>(
    service: &Service,
    rpc: impl AsyncFnOnce(Channel) -> tonic::Result<tonic::Response<T>>,
) -> tonic::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let address = forebay_control::Address::unix(service.socket()).unwrap();
    runtime.block_on(async { rpc(address.connect().await.unwrap()).await }).map(tonic::Response::into_inner)
}

fn status(service: &Service) -> StatusResponse {
    call(service, async |channel| ControlServiceClient::new(channel).status(StatusRequest {}).await).unwrap()
}

fn attachments(service: &Service) -> Vec<AttachmentStatus> {
    status(service).attachments
}

/// A client of one queue that speaks the protocol by hand.
struct Bare {
    _queue_pair: QueuePair,
    rings: MemoryRegion,
    memory: Mapping,
}

fn offer(service: &Service) -> (u64, RdmaLink) {
    let request = AttachRequest {
        tenant: "t".into(),
        ring_versions: vec![1],
        queues: 1,
        depth: 1,
        links: vec![LinkKind::Rdma.into()],
        ..AttachRequest::default()
    };
    let offer =
        call(service, async |channel| AttachServiceClient::new(channel).attach(request).await).unwrap();
    let Some(attach_response::Link::Rdma(link)) = offer.link else { panic!("{offer:?}") };
    (offer.id, link)
}

impl Bare {
    fn connect(link: &RdmaLink, token: &[u8]) -> Option<Self> {
        let endpoint = Endpoint::resolve(link.address.parse().unwrap(), Route::default()).unwrap();
        assert!(matches!(endpoint.wait_event(PATIENCE).unwrap(), Some(Event::Resolved)));
        let device = endpoint.device().unwrap();
        let domain = ProtectionDomain::new(&device).unwrap();
        let completions = CompletionQueue::new(&device, 4).unwrap();
        let queue_pair = QueuePair::new(&endpoint, &domain, &completions, Capacity::default()).unwrap();
        let memory = Mapping::new(Layout::new(1, 1).unwrap().ring_bytes()).unwrap();
        let start = memory.memory().as_ptr().expose_provenance() as u64;
        let access = AccessFlags::REMOTE_READ | AccessFlags::REMOTE_WRITE;
        // SAFETY: the mapping is dropped after the region.
        let rings = unsafe { MemoryRegion::register(&domain, start, memory.memory().len(), access) }.unwrap();
        endpoint.connect(token).unwrap();
        match endpoint.wait_event(PATIENCE).unwrap() {
            Some(Event::Established(_)) => Some(Self { _queue_pair: queue_pair, rings, memory }),
            Some(Event::Rejected { by_peer: true, .. }) => None,
            _ => panic!("neither accepted nor rejected"),
        }
    }

    fn rings(&self) -> RemoteMemory {
        RemoteMemory {
            address: self.rings.address(),
            length_bytes: self.rings.len_bytes() as u64,
            rkey: self.rings.rkey(),
        }
    }
}

fn start_bare(service: &Service, id: u64, key: &[u8], rings: RemoteMemory) -> tonic::Result<()> {
    let request = SetRegionRequest { id, key: key.into(), region: RINGS_REGION, memory: Some(rings) };
    call(service, async |channel| AttachServiceClient::new(channel).set_region(request).await)?;
    call(service, async |channel| {
        AttachServiceClient::new(channel)
            .start(StartRequest { id, key: key.into(), orders_writes: true })
            .await
    })
    .map(drop)
}

fn assert_reads(rig: &Rig) {
    let mut buffer = rig.client.alloc(10_000).unwrap();
    rig.client.read(&rig.volume, 1, &mut buffer, ..).unwrap();
    assert_same(&download(&buffer), &rig.model[1..10_001], "what was read");
}

pub fn only_the_holder_of_an_offer_can_use_it(build: Build) {
    let rig = Rig::new(build, 1 << 16, Options::default());
    let (id, link) = offer(&rig.service());
    assert!(Bare::connect(&link, &[]).is_none() && Bare::connect(&link, &link.key).is_none());
    let bare = Bare::connect(&link, &link.token).unwrap();
    assert!(Bare::connect(&link, &link.token).is_none());
    assert_eq!(
        start_bare(&rig.service(), id, &link.token, bare.rings()).unwrap_err().code(),
        tonic::Code::NotFound
    );
    start_bare(&rig.service(), id, &link.key, bare.rings()).unwrap();
    assert_eq!(attachments(&rig.service()).len(), 2);
    assert_reads(&rig);
}

pub fn a_bad_key_or_address_ends_only_that_attachment(build: Build) {
    let rig = Rig::new(build, 1 << 16, Options::default());
    let faults: [fn(&mut RemoteMemory); 2] = [|rings| rings.rkey ^= 0x5500, |rings| rings.address += 1 << 30];
    for fault in faults {
        let (id, link) = offer(&rig.service());
        let bare = Bare::connect(&link, &link.token).unwrap();
        let mut rings = bare.rings();
        fault(&mut rings);
        start_bare(&rig.service(), id, &link.key, rings).unwrap();
        eventually("that attachment ends", || (attachments(&rig.service()).len() == 1).then_some(()));
        assert_reads(&rig);
    }
    let (id, link) = offer(&rig.service());
    let bare = Bare::connect(&link, &link.token).unwrap();
    let layout = Layout::new(1, 1).unwrap();
    let read = forebay_queue::Command {
        sequence: 1.into(),
        ..forebay_queue::Command::read(1, 0, 1, DataPointer { region: 1, offset: 0 })
    };
    for (offset, bytes) in [(layout.entry(0, 0), read.as_bytes()), (layout.doorbell(0), &[1])] {
        // SAFETY: within the rings, which the service does not read yet.
        unsafe {
            bare.memory
                .memory()
                .cast::<u8>()
                .add(offset as usize)
                .as_ptr()
                .copy_from(bytes.as_ptr(), bytes.len())
        };
    }
    let memory = Some(RemoteMemory { rkey: bare.rings.rkey() ^ 0x5500, ..bare.rings() });
    let buffer = SetRegionRequest { id, key: link.key.clone(), region: 1, memory };
    call(&rig.service(), async |channel| AttachServiceClient::new(channel).set_region(buffer).await).unwrap();
    let reads = rig.counter("reads");
    start_bare(&rig.service(), id, &link.key, bare.rings()).unwrap();
    eventually("that attachment ends", || (attachments(&rig.service()).len() == 1).then_some(()));
    assert_eq!(rig.counter("reads"), reads + 1);

    let listed = &attachments(&rig.service())[0];
    assert_eq!((listed.path.as_str(), listed.direct_bytes, listed.staged_bytes), ("direct", 20_000, 0));
}

pub fn an_abort_takes_the_commands_in_the_service_with_it(build: Build) {
    let rig = Rig::new(build, 1 << 20, Options::default());
    rig.reconfigure("limit = { write_bandwidth = 4096 }");
    let buffer = rig.buffer(&[1; 1 << 17]);
    std::thread::scope(|scope| {
        let write = scope.spawn(|| rig.client.write(&rig.volume, 0, &buffer, ..));
        assert_reads(&rig);
        rig.client.abort();
        assert!(matches!(write.join().unwrap(), Err(Error::Aborted)));
    });
    assert!(rig.client.alloc(1 << 17).is_err());
    eventually("the attachment ends", || attachments(&rig.service()).is_empty().then_some(()));
    rig.reconfigure("");
    rig.assert_stored();
}

pub fn a_tenant_that_requires_a_direct_path_gets_no_other(build: Build) {
    let rig = Rig::new(build, 1 << 16, Options::default());
    let attach = |options: Options| {
        Client::attach(rig.service().socket().to_str().unwrap(), "t", options.lanes(Lanes::Cpu))
    };
    let staged = attach(Options::default().path(DataPath::Staged)).unwrap();
    rig.reconfigure("require = ['direct']");
    eventually("the staged attachment ends", || (attachments(&rig.service()).len() == 1).then_some(()));
    // No kernel runs that could find the abort word, so it is the shim that learns of the end.
    let refusal = eventually("the client is refused", || staged.check().err());
    assert!(matches!(refusal, Error::NotResumed(_)), "{refusal}");
    assert!(matches!(staged.flush(&rig.volume), Err(Error::NotResumed(_))));
    for options in [Options::default().path(DataPath::Staged), Options::default().link(Link::SharedMemory)] {
        assert!(attach(options).err().unwrap().to_string().contains("requires a direct path"));
    }
    assert_eq!(attach(Options::default()).unwrap().data_path(), DataPath::Direct);
    assert_reads(&rig);
}

/// The service's queue pairs, completion queues, regions, endpoints and descriptors.
fn holdings(pid: u64) -> [usize; 5] {
    let [queue_pairs, completion_queues, regions, endpoints] = fabric::resources(pid);
    let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
    [queue_pairs, completion_queues, regions, endpoints, descriptors]
}

pub fn fabric_to_cut() -> Option<Fabric> {
    let fabric = Fabric::find();
    if fabric.is_none() {
        fabric::skip("cutting the RDMA link, which takes the verbs double or the guest's soft-RoCE");
    }
    fabric
}

/// In each round a client is reading when it is killed, or its link is cut. In the last ones the service is.
pub fn deaths_and_cuts_leak_nothing(_: Build) {
    let mut service = Service::new();
    start(&mut service);
    service.apply(&document(&[("data", "backend = 'ram:'; size = '64KiB'; cipher = 'none'")])).ok();
    service.put_text("data", 0, &"x".repeat(1 << 16)).ok();
    let pid = service.status()["pid"].as_u64().unwrap();
    let ours = census();
    let control = service.socket();
    let attach = |options: Options| {
        let options =
            options.lanes(Lanes::Cpu).link(Link::Rdma).queues(1).depth(8).deadline(Duration::from_secs(2));
        let client = Client::attach(control.to_str().unwrap(), "t", options).unwrap();
        (client.volume("data").unwrap(), client.alloc(1 << 16).unwrap(), client)
    };
    let read_until = |options, fault: &mut (dyn FnMut() + Send)| {
        let (volume, mut buffer, client) = attach(options);
        client.read(&volume, 0, &mut buffer, ..).unwrap();
        let error = std::thread::scope(|scope| {
            scope.spawn(fault);
            let started = Instant::now();
            std::iter::repeat_with(|| client.read(&volume, 0, &mut buffer, ..))
                .take_while(|read| read.is_err() || started.elapsed() < Duration::from_secs(120))
                .find_map(Result::err)
                .expect("reads went on after the fault")
        });
        assert!(matches!(error, Error::TimedOut), "{error}");
    };
    let fabric = fabric_to_cut();
    let mut settled = None;
    for round in 0..fabric::rounds() {
        if let Some(fabric) = &fabric
            && round % 50 == 2
        {
            let mut cut = None;
            read_until(Options::default().nic(&fabric.device(Port::Far)), &mut || cut = Some(fabric.cut()));
            eventually("the service gives the client up", || attachments(&service).is_empty().then_some(()));
            drop(cut);
        } else {
            let mut reader = service.command(&[
                "bench",
                "data",
                "--tenant",
                "t",
                "--cpu",
                "--link",
                "rdma",
                "--depth",
                "2",
                "--threads",
                "2",
                "--time",
                "1h",
            ]);
            let reads = |service: &Service| status(service).volumes[0].counters.unwrap().reads;
            let before = reads(&service);
            let mut reader = reader.stdout(Stdio::null()).spawn().unwrap();
            eventually("the client reads", || (reads(&service) > before).then_some(()));
            reader.kill().and_then(|()| reader.wait()).unwrap();
        }
        eventually("the attachment is gone", || status(&service).attachments.is_empty().then_some(()));
        eventually("its buffers are back", || (status(&service).buffers_in_use == 0).then_some(()));
        settled.get_or_insert_with(|| {
            eventually("its queue pair is gone", || Some(holdings(pid)).filter(|held| held[..3] == [0; 3]))
        });
    }
    let held = settled.unwrap();
    assert_eq!(held[3], 1, "the listener is counted");
    eventually("the service holds no more than it did", || {
        holdings(pid).iter().zip(held).all(|(now, then)| *now <= then).then_some(())
    });
    for _ in 0..3 {
        read_until(Options::default(), &mut || service.kill());
        start(&mut service);
    }
    assert_eq!(census(), ours);
}
