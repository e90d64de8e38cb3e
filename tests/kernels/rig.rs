//! A service with an encrypted volume of known contents, and a client with the test kernels.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{OnceLock, RwLock, RwLockReadGuard};

use forebay_gpu_client::{
    Argument, Buffer, Client, DataPath, Lanes, Link, Module, Options, RingMemory, Shape, Volume,
};
use rustix::process::Signal;
use zerocopy::IntoBytes;

use crate::harness::{Service, eventually, shared_cache};
use crate::{copy_engine, rdma};

pub const SOURCE: &str = include_str!("kernels.cu");
const KERNELS: [&str; 13] = [
    "read_each",
    "one_call",
    "diverge",
    "overtake",
    "fill_slots",
    "batch",
    "read_until_failure",
    "churn",
    "echo",
    "scribble",
    "store_each",
    "retrieve_next",
    "misuse_keys",
];

// The statuses of forebay.cuh.
pub const INVALID_OPCODE: u32 = 0x4001;
pub const INVALID_FIELD: u32 = 0x4002;
pub const INVALID_NAMESPACE: u32 = 0x400b;
pub const UNREGISTERED_BUFFER: u32 = 0x4016;
pub const WRITE_PROTECTED: u32 = 0x4020;
pub const OUT_OF_RANGE: u32 = 0x4080;
pub const TIMED_OUT: u32 = 0x4370;
pub const ABORTED: u32 = 0x4371;
pub const BUSY: u32 = 0x8000;
/// What a result holds until a kernel sets it.
pub const UNSET: u32 = u32::MAX;

/// Tenant `t` may only read the first, and may not see the second.
pub const LENT_NSID: u32 = 2;
pub const FOREIGN_NSID: u32 = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Threads {
    Cpu,
    CpuWarps,
    Gpu,
}

impl Threads {
    pub fn source(self, text: &str) -> String {
        if self == Self::CpuWarps { format!("#define FOREBAY_CPU_WARPS\n{text}") } else { text.into() }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Shared,
    /// The RDMA link, and NVMe/RDMA behind the service.
    Rdma(DataPath),
    /// The direct path, with copies in place of a NIC.
    CopyEngine(RingMemory),
}

#[derive(Clone, Copy)]
pub struct Build {
    pub threads: Threads,
    pub route: Route,
}

impl Build {
    pub fn is_gpu(self) -> bool {
        self.threads == Threads::Gpu
    }
}

pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let words: Vec<_> = (0..len.div_ceil(8) as u64)
        .map(|index| (seed << 40 | index).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15))
        .collect();
    words.as_bytes()[..len].to_vec()
}

#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8], what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    if found != expected {
        panic!("{what} differs from byte {:?}", found.iter().zip(expected).position(|(a, b)| a != b));
    }
}

pub fn download(buffer: &Buffer) -> Vec<u8> {
    let mut bytes = vec![0; buffer.len_bytes()];
    buffer.download(0, &mut bytes).unwrap();
    bytes
}

pub fn words(buffer: &Buffer) -> Vec<u32> {
    download(buffer).as_chunks().0.iter().map(|word| u32::from_ne_bytes(*word)).collect()
}

enum Server {
    Process { service: RwLock<Service>, backend: String, _storage: Option<Service> },
    InProcess(copy_engine::Server),
}

impl Server {
    fn start(route: Route, size_bytes: usize, local_backend: &str) -> Self {
        let mut service = Service::new();
        let mut backend = local_backend.to_owned();
        let mut storage = None;
        match route {
            Route::CopyEngine(_) => return Self::InProcess(copy_engine::Server::start(size_bytes)),
            Route::Shared => service.start(),
            Route::Rdma(_) => backend = storage.insert(rdma::start_pair(&mut service, size_bytes)).1.clone(),
        }
        service.apply(&document(size_bytes, &backend, "")).ok();
        if storage.is_some() {
            service.run(&["format", "data", "--yes"]).ok();
        }
        Self::Process { service: service.into(), backend, _storage: storage.map(|(storage, _)| storage) }
    }

    fn attach(&self, build: Build, options: Options) -> Client {
        let options = options.lanes(if build.is_gpu() { Lanes::Gpu(0) } else { Lanes::Cpu });
        let options = match build.route {
            Route::Shared => options.link(Link::SharedMemory),
            Route::Rdma(path) => options.link(Link::Rdma).path(path),
            Route::CopyEngine(rings) => options.path(DataPath::Direct).rings(rings),
        };
        match self {
            Self::Process { service, .. } => {
                let socket = service.read().unwrap().socket();
                Client::attach(socket.to_str().unwrap(), "t", options).unwrap()
            }
            Self::InProcess(server) => server.attach(&options),
        }
    }

    /// A client that shares no fault with the one under test: CPU lanes, and shared memory if there is any.
    fn witness(&self) -> (Client, Volume) {
        let route =
            if let Self::Process { .. } = self { Route::Shared } else { Route::CopyEngine(RingMemory::Host) };
        let client = self.attach(Build { threads: Threads::Cpu, route }, Options::default());
        let volume = client.volume("data").unwrap();
        (client, volume)
    }
}

pub struct Rig {
    pub client: Client,
    pub volume: Volume,
    /// What the volume should hold.
    pub model: Vec<u8>,
    server: Server,
    build: Build,
    module: &'static Module,
}

impl Rig {
    pub fn new(build: Build, size_bytes: usize, options: Options) -> Self {
        Self::on("ram:", build, size_bytes, options)
    }

    /// On the RDMA link, the back end is another service whatever `local_backend` says.
    pub fn on(local_backend: &str, build: Build, size_bytes: usize, options: Options) -> Self {
        Self::holding(noise(1, size_bytes), local_backend, build, options)
    }

    pub fn blank(build: Build, size_bytes: usize, options: Options) -> Self {
        Self::holding(vec![0; size_bytes], "ram:", build, options)
    }

    /// Its volume is another service's cache.
    pub fn on_shared_cache(build: Build, options: Options) -> Self {
        let node = shared_cache::node("backend = 'ram:'; size = '4MiB'");
        let service = shared_cache::sharer(&node).into();
        let server = Server::Process { service, backend: String::new(), _storage: Some(node) };
        let client = server.attach(build, options);
        let module = module(&client, build.threads);
        Self { volume: client.volume("data").unwrap(), client, model: Vec::new(), server, build, module }
    }

    fn holding(model: Vec<u8>, local_backend: &str, build: Build, options: Options) -> Self {
        let server = Server::start(build.route, model.len(), local_backend);
        let (witness, volume) = server.witness();
        let mut contents = witness.alloc(model.len()).unwrap();
        contents.upload(0, &model).unwrap();
        witness.write(&volume, 0, &contents, ..).and_then(|()| witness.flush(&volume)).unwrap();
        let client = server.attach(build, options);
        let module = module(&client, build.threads);
        Self { client, volume, model, server, build, module }
    }

    fn process(&self) -> &RwLock<Service> {
        let Server::Process { service, .. } = &self.server else {
            panic!("the case needs a service process")
        };
        service
    }

    pub fn service(&self) -> RwLockReadGuard<'_, Service> {
        self.process().read().unwrap()
    }

    /// Ends the service by `signal`, calls `meanwhile`, and starts it again.
    pub fn restart(&self, signal: Signal, meanwhile: impl FnOnce(&Service)) {
        let mut service = self.process().write().unwrap();
        assert_eq!(service.end_by(signal).success(), signal == Signal::TERM);
        meanwhile(&service);
        match self.build.route {
            Route::Rdma(_) => rdma::start(&mut service),
            _ => service.start(),
        }
    }

    pub fn second_client(&self, options: Options) -> Client {
        self.server.attach(self.build, options)
    }

    /// Sets further fields of the tenant.
    pub fn reconfigure(&self, tenant: &str) {
        let Server::Process { backend, .. } = &self.server else {
            panic!("the case needs a service process")
        };
        self.service().apply(&document(self.model.len(), backend, tenant)).ok();
    }

    pub fn buffer(&self, contents: &[u8]) -> Buffer {
        let mut buffer = self.client.alloc(contents.len()).unwrap();
        buffer.upload(0, contents).unwrap();
        buffer
    }

    pub fn results(&self, count: usize) -> Buffer {
        self.buffer(vec![UNSET; count].as_bytes())
    }

    /// Runs a kernel that takes the client and then `args`.
    pub fn launch(&self, kernel: &str, shape: Shape, args: &[&dyn Argument]) {
        launch(self.module, &self.client, kernel, shape, args);
    }

    /// Launches while `action` runs on another thread. If that fails, the kernel is aborted.
    pub fn launch_beside<T: Send>(
        &self,
        kernel: &str,
        shape: Shape,
        args: &[&dyn Argument],
        action: impl FnOnce() -> T + Send,
    ) -> T {
        std::thread::scope(|scope| {
            let beside =
                scope.spawn(|| catch_unwind(AssertUnwindSafe(action)).inspect_err(|_| self.client.abort()));
            self.launch(kernel, shape, args);
            beside.join().unwrap().unwrap_or_else(|panic| resume_unwind(panic))
        })
    }

    pub fn counter(&self, name: &str) -> u64 {
        match &self.server {
            Server::Process { .. } => self.service().volume("data")["counters"][name].as_u64().unwrap(),
            Server::InProcess(server) => server.counter(name),
        }
    }

    pub fn wait_for(&self, counter: &str, least: u64) {
        eventually(&format!("{counter} reaches {least}"), || (self.counter(counter) >= least).then_some(()));
    }

    #[track_caller]
    pub fn assert_stored(&self) {
        let (witness, volume) = self.server.witness();
        let mut stored = witness.alloc(self.model.len()).unwrap();
        witness.read(&volume, 0, &mut stored, ..).unwrap();
        assert_same(&download(&stored), &self.model, "the volume");
    }
}

pub fn launch(module: &Module, client: &Client, kernel: &str, shape: Shape, args: &[&dyn Argument]) {
    // SAFETY: each case passes what its kernel declares, and buffers that are large enough.
    unsafe { module.launch(kernel, shape, &[&[&client.address() as _], args].concat()) }.unwrap();
}

pub fn module(client: &Client, threads: Threads) -> &'static Module {
    static MODULES: [OnceLock<Module>; 3] = [const { OnceLock::new() }; 3];
    let compile =
        || client.compile(&threads.source(SOURCE), &KERNELS).unwrap_or_else(|error| panic!("{error}"));
    MODULES[threads as usize].get_or_init(compile)
}

fn document(size_bytes: usize, backend: &str, tenant: &str) -> String {
    let volume = |name, owner, nsid, size, backend| {
        format!(
            "[volumes.{name}]\ntenant = '{owner}'\nnsid = {nsid}\nsize = {size}\nbackend = '{backend}'\nkey = 'file:k.key'\n"
        )
    };
    let data = volume("data", "t", 1, size_bytes, backend);
    let lent = volume("lent", "other", LENT_NSID, 1 << 20, "ram:");
    let foreign = volume("foreign", "other", FOREIGN_NSID, 1 << 20, "ram:");
    // Unless a case sets its own, a limit that accounts for every command and delays none.
    let tenant = if tenant.is_empty() { "limit = { iops = 100000000 }" } else { tenant };
    format!("[tenants.t]\n{tenant}\n[tenants.other]\n{data}{foreign}{lent}readers = ['t']\n")
}
