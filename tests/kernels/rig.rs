//! A service with an encrypted volume of known contents, and a client with the test kernels.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::OnceLock;

use forebay_gpu_client::{Argument, Buffer, Client, Lanes, Module, Options, Shape, Volume};
use zerocopy::IntoBytes;

use crate::harness::{Service, eventually};

pub const SOURCE: &str = include_str!("kernels.cu");
const KERNELS: [&str; 8] =
    ["read_each", "one_call", "diverge", "overtake", "fill_slots", "batch", "read_until_failure", "echo"];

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
pub enum Build {
    Cpu,
    CpuWarps,
    Gpu,
}

impl Build {
    pub fn source(self, text: &str) -> String {
        if self == Self::CpuWarps { format!("#define FOREBAY_CPU_WARPS\n{text}") } else { text.into() }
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

pub struct Rig {
    pub client: Client,
    pub volume: Volume,
    pub service: Service,
    /// What the volume should hold.
    pub model: Vec<u8>,
    build: Build,
    module: &'static Module,
}

impl Rig {
    pub fn new(build: Build, size_bytes: usize, options: Options) -> Self {
        let service = Service::with(&document(size_bytes, ""));
        let model = noise(1, size_bytes);
        service.write("contents", &model);
        service.run(&["put", "data", "contents"]).ok();
        let client = attach(&service, build, options);
        let (volume, module) = (client.volume("data").unwrap(), module(&client, build));
        Self { client, volume, service, model, build, module }
    }

    pub fn second_client(&self, options: Options) -> Client {
        attach(&self.service, self.build, options)
    }

    /// Sets further fields of the tenant.
    pub fn reconfigure(&self, tenant: &str) {
        self.service.apply(&document(self.model.len(), tenant)).ok();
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
        self.service.volume("data")["counters"][name].as_u64().unwrap()
    }

    pub fn wait_for(&self, counter: &str, least: u64) {
        eventually(&format!("{counter} reaches {least}"), || (self.counter(counter) >= least).then_some(()));
    }

    /// Reads the volume through another process, and compares it with the model.
    #[track_caller]
    pub fn assert_stored(&self) {
        self.service.run(&["get", "data", "stored"]).ok();
        assert_same(&std::fs::read(self.service.path("stored")).unwrap(), &self.model, "the volume");
    }
}

pub fn launch(module: &Module, client: &Client, kernel: &str, shape: Shape, args: &[&dyn Argument]) {
    // SAFETY: each case passes what its kernel declares, and buffers that are large enough.
    unsafe { module.launch(kernel, shape, &[&[&client.address() as _], args].concat()) }.unwrap();
}

pub fn module(client: &Client, build: Build) -> &'static Module {
    static MODULES: [OnceLock<Module>; 3] = [const { OnceLock::new() }; 3];
    MODULES[build as usize].get_or_init(|| {
        client.compile(&build.source(SOURCE), &KERNELS).unwrap_or_else(|error| panic!("{error}"))
    })
}

fn attach(service: &Service, build: Build, options: Options) -> Client {
    let lanes = if build == Build::Gpu { Lanes::Gpu(0) } else { Lanes::Cpu };
    Client::attach(service.socket().to_str().unwrap(), "t", options.lanes(lanes)).unwrap()
}

fn document(size_bytes: usize, tenant: &str) -> String {
    let volume = |name, owner, nsid, size| {
        format!(
            "[volumes.{name}]\ntenant = '{owner}'\nnsid = {nsid}\nsize = {size}\nbackend = 'ram:'\nkey = 'file:k.key'\n"
        )
    };
    let (data, lent, foreign) = (
        volume("data", "t", 1, size_bytes),
        volume("lent", "other", LENT_NSID, 1 << 20),
        volume("foreign", "other", FOREIGN_NSID, 1 << 20),
    );
    format!("[tenants.t]\n{tenant}\n[tenants.other]\n{data}{foreign}{lent}readers = ['t']\n")
}
