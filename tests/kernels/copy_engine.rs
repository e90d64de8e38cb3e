//! The direct path without a NIC: the ring front end runs in this process, and reaches a GPU's memory by
//! its copy engine. On CPU lanes it copies with the CPU.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaStream, result, sys};
use forebay_backends::Ram;
use forebay_block::IoBuf;
use forebay_gpu_client::{Client, Options};
use forebay_host_shim::{self as shim, DmaBuf, ECHO_BYTES, Memory, Namespace, OneSided};
use forebay_queue::{DataPointer, Layout, RINGS_REGION};
use forebay_reactor::{Handle, Op, Threads, allowed_cores};
use forebay_rings::{Attachment, Link, LinkDown, LinkOp, Place};
use forebay_volume::{Export, Tenant, Volume};

use crate::rig::LENT_NSID;

pub struct Server {
    threads: Threads,
    tenant: Arc<Tenant>,
}

impl Server {
    pub fn start(size_bytes: usize) -> Self {
        let cores = allowed_cores().unwrap();
        let threads = Threads::start(&cores[..cores.len().min(2)], Duration::from_micros(200)).unwrap();
        let export = |name, read_only| {
            let volume = Volume::new(name, Default::default());
            volume.bring_online(Ram::new(size_bytes as u64).unwrap());
            Export { volume, read_only }
        };
        let tenant = Tenant::new("t", Default::default());
        tenant.set_exports(BTreeMap::from([(1, export("data", false)), (LENT_NSID, export("lent", true))]));
        Self { threads, tenant }
    }

    pub fn counter(&self, name: &str) -> u64 {
        let stats = self.tenant.exports()[&1].volume.stats();
        BTreeMap::from([("reads", stats.reads), ("read_bytes", stats.read_bytes)])[name]
    }

    pub fn attach(&self, options: &Options) -> Client {
        let describe = |(nsid, export): (&u32, &Export)| Namespace {
            volume: export.volume.name().into(),
            nsid: *nsid,
            size_bytes: export.volume.geometry().unwrap().size_bytes,
            block_size: 4096,
            ..Namespace::default()
        };
        let namespaces: Vec<_> = self.tenant.exports().iter().map(describe).collect();
        let open = |request: shim::Request| {
            let [queues, depth] = [(request.queues, 4), (request.depth, 32)]
                .map(|(asked, default)| if asked == 0 { default } else { asked });
            let layout = Layout::new(queues, depth).unwrap();
            let stream =
                request.near.map(|_| CudaContext::new(0).and_then(|context| context.new_stream()).unwrap());
            let nic = Nic {
                memory: Arc::new(Reach { stream, regions: Mutex::default() }),
                reactors: self.threads.handles().clone(),
                tenant: self.tenant.clone(),
                layout,
                attachment: Mutex::default(),
            };
            let namespaces = namespaces.clone();
            let link = shim::Link::OneSided(Arc::new(nic));
            let namespaces = Box::new(move || Ok(namespaces.clone()));
            Ok(shim::Attachment {
                reconnector: shim::Reconnector::default(),
                tenant: "t".into(),
                layout,
                link,
                namespaces,
            })
        };
        Client::attach_by("", "t", options, open).unwrap()
    }
}

/// The client's registered memory. Copies are made under the lock, so none outlasts a release.
struct Reach {
    stream: Option<Arc<CudaStream>>,
    regions: Mutex<BTreeMap<u32, Region>>,
}

struct Region {
    address: u64,
    len_bytes: usize,
    on_gpu: bool,
    allocation: Option<u64>,
}

/// A NIC pins pages, and so never reaches other memory that takes their address.
fn allocation_at(address: u64) -> Option<u64> {
    let mut id = 0u64;
    let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID;
    // SAFETY: the attribute is 64 bits wide.
    unsafe { sys::cuPointerGetAttribute((&raw mut id).cast(), attribute, address) }.result().ok().map(|()| id)
}

impl Reach {
    fn copy(&self, region: u32, offset: u64, ours: &mut [u8], to_client: bool) -> Result<(), LinkDown> {
        let regions = self.regions.lock().unwrap();
        let region = regions.get(&region).ok_or(LinkDown)?;
        assert!(offset as usize + ours.len() <= region.len_bytes);
        let address = region.address + offset;
        // SAFETY: the range is registered, and each copy has finished before the lock is given back.
        unsafe {
            if let Some(stream) = &self.stream
                && region.on_gpu
            {
                stream.context().bind_to_thread().unwrap();
                if allocation_at(region.address) != region.allocation {
                    return Err(LinkDown);
                }
                match to_client {
                    true => result::memcpy_htod_async(address, ours, stream.cu_stream()).unwrap(),
                    false => result::memcpy_dtoh_async(ours, address, stream.cu_stream()).unwrap(),
                }
                stream.synchronize().unwrap();
            } else {
                let theirs = std::ptr::with_exposed_provenance_mut::<u8>(address as usize);
                std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
                if to_client {
                    theirs.copy_from(ours.as_ptr(), ours.len())
                } else {
                    theirs.copy_to(ours.as_mut_ptr(), ours.len())
                }
            }
        }
        Ok(())
    }
}

struct Nic {
    memory: Arc<Reach>,
    reactors: Arc<[Handle]>,
    tenant: Arc<Tenant>,
    layout: Layout,
    attachment: Mutex<Option<Attachment>>,
}

impl OneSided for Nic {
    fn name(&self) -> String {
        "a copy engine".into()
    }

    unsafe fn echo(&self, memory: Memory) -> Result<(), shim::Error> {
        // SAFETY: the caller's promise, and the region is released below.
        unsafe { self.register(RINGS_REGION, memory)? };
        let mut bytes = vec![0; ECHO_BYTES];
        self.memory.copy(RINGS_REGION, 0, &mut bytes, false).unwrap();
        self.memory.copy(RINGS_REGION, ECHO_BYTES as u64, &mut bytes, true).unwrap();
        self.release(RINGS_REGION);
        Ok(())
    }

    unsafe fn register(
        &self,
        region: u32,
        Memory { address, len_bytes, dma_buf }: Memory,
    ) -> Result<(), shim::Error> {
        // Only rings may be host memory: every buffer of a GPU must come with its dma-buf.
        assert!(dma_buf.is_some() || region == RINGS_REGION || self.memory.stream.is_none());
        if let Some(DmaBuf { fd, offset }) = dma_buf.as_ref().map(|exported| exported.as_ref().unwrap()) {
            let size = rustix::fs::seek(fd, rustix::fs::SeekFrom::End(0)).unwrap();
            assert!(offset + len_bytes as u64 <= size && offset % 4096 == address % 4096);
        }
        let on_gpu = dma_buf.is_some();
        if let Some(stream) = &self.memory.stream {
            stream.context().bind_to_thread().unwrap();
        }
        let allocation = on_gpu.then(|| allocation_at(address).unwrap());
        self.memory.regions.lock().unwrap().insert(region, Region { address, len_bytes, on_gpu, allocation });
        Ok(())
    }

    fn release(&self, region: u32) {
        self.memory.regions.lock().unwrap().remove(&region);
    }

    fn start(&self) -> Result<(), shim::Error> {
        let memory = self.memory.clone();
        let link = move |_: &_| Rc::new(Copies { memory: memory.clone() }) as _;
        *self.attachment.lock().unwrap() =
            Some(Attachment::start(&self.reactors, &self.tenant, None, self.layout, [1; 16], None, link));
        Ok(())
    }

    fn sever(&self) {
        self.memory.regions.lock().unwrap().clear();
    }
}

impl Drop for Nic {
    fn drop(&mut self) {
        self.sever();
    }
}

struct Copies {
    memory: Arc<Reach>,
}

impl Link for Copies {
    fn contains(&self, data: DataPointer, len_bytes: usize) -> bool {
        let regions = self.memory.regions.lock().unwrap();
        regions
            .get(&data.region)
            .is_some_and(|region| data.offset.saturating_add(len_bytes as u64) <= region.len_bytes as u64)
    }

    fn read<'a>(&'a self, from: Place, buf: &'a mut IoBuf) -> LinkOp<'a> {
        Op::ready(match from {
            Place::Rings(offset) => self.memory.copy(RINGS_REGION, offset, buf, false),
            Place::Data(data) => self.memory.copy(data.region, data.offset, buf, false),
        })
    }

    fn write<'a>(&'a self, to: DataPointer, buf: &'a mut IoBuf) -> LinkOp<'a> {
        Op::ready(self.memory.copy(to.region, to.offset, buf, true))
    }

    fn post(&self, offset: u64, word: u64) {
        let _ = self.memory.copy(RINGS_REGION, offset, &mut word.to_le_bytes(), true);
    }

    fn orders_writes(&self) -> bool {
        false
    }
}
