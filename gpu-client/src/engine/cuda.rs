//! A GPU, through the CUDA driver, which is loaded at run time.
//!
//! It uses the device's primary context, as the CUDA runtime does, and each thread's own default stream.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::{CString, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, DriverError, sys};
use parking_lot::Mutex;

use super::{Allocation, Engine, Kernels, Mark, Order, mark, nvrtc};
use crate::{Error, Shape, Stream};

const STREAM_PER_THREAD: sys::CUstream = ptr::without_provenance_mut(2);

/// What a GPU and its driver can do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GpuInfo {
    pub name: String,
    /// Such as 90, and 13000 for a driver of CUDA 13.0.
    pub capability: u32,
    pub driver_version: u32,
    /// Such as `0000:3b:00.0`.
    pub pci_address: String,
    pub gpudirect_rdma: bool,
    /// Whether its own kernels see another device's writes to its memory in the order of their arrival.
    pub orders_writes: bool,
}

impl GpuInfo {
    /// Describes a GPU that can be used, and says whether a trial export of its memory as a dma-buf works.
    pub fn probe(ordinal: u32) -> Result<(Self, bool), Error> {
        let gpu = Gpu::open(ordinal).map_err(Error::NoGpu)?;
        let trial = Allocation::new(&(Arc::new(gpu.clone()) as _), 1 << 16)?;
        Ok((gpu.info.clone(), gpu.export(trial.address(), 1 << 16).is_some()))
    }
}

#[derive(Clone)]
pub(super) struct Gpu(Arc<Device>);

pub(super) struct Device {
    context: Arc<CudaContext>,
    /// Waits for no other stream.
    aside: Arc<CudaStream>,
    /// Nor does this one, which is for kernels: the copy that aborts one must not queue behind it.
    express: Arc<CudaStream>,
    info: GpuInfo,
    /// Dropping the others makes their context current. This comes last, to undo that.
    leaving: Option<Visit>,
}

impl std::ops::Deref for Gpu {
    type Target = Device;

    fn deref(&self) -> &Device {
        &self.0
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.leaving = Some(Visit::begin());
    }
}

/// Gives the thread its context back, since that decides which device is the application's current one.
struct Visit(usize);

impl Visit {
    fn begin() -> Self {
        let mut context = ptr::null_mut();
        // SAFETY: writes only its argument. If it fails, so does the call that follows.
        unsafe { sys::cuCtxGetCurrent(&mut context) };
        Self(context.expose_provenance())
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        if self.0 != 0 {
            // SAFETY: it was this thread's a moment ago.
            unsafe { sys::cuCtxSetCurrent(ptr::with_exposed_provenance_mut(self.0)) };
        }
    }
}

fn describe(error: DriverError) -> String {
    format!(
        "{} ({:?})",
        error.error_string().map_or("CUDA failed".into(), |text| text.to_string_lossy()),
        error.0
    )
}

impl Gpu {
    pub fn open(ordinal: u32) -> Result<Self, String> {
        // SAFETY: loads NVIDIA's library. cudarc would panic later if it were missing.
        if !unsafe { sys::is_culib_present() } {
            return Err("the NVIDIA driver (libcuda.so) is not installed".into());
        }
        let unusable = |error| format!("GPU {ordinal}: {}", describe(error));
        cudarc::driver::result::init().map_err(unusable)?;
        let _visit = Visit::begin();
        let context = CudaContext::new(ordinal as usize).map_err(unusable)?;
        let name = context.name().map_err(describe)?;
        let (major, minor) = context.compute_capability().map_err(describe)?;
        if major < 7 {
            return Err(format!("{name} has compute capability {major}.{minor}, and 7.0 is needed"));
        }
        nvrtc::load()?;
        use sys::CUdevice_attribute::*;
        let attribute = |which| context.attribute(which).unwrap_or(0);
        let [domain, bus, device] = [
            CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID,
            CU_DEVICE_ATTRIBUTE_PCI_BUS_ID,
            CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID,
        ]
        .map(attribute);
        let mut driver_version = 0;
        // SAFETY: writes only the number.
        unsafe { sys::cuDriverGetVersion(&mut driver_version) }.result().map_err(describe)?;
        let info = GpuInfo {
            name,
            capability: (10 * major + minor) as u32,
            driver_version: driver_version as u32,
            pci_address: format!("{domain:04x}:{bus:02x}:{device:02x}.0"),
            gpudirect_rdma: attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) != 0,
            // CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER or better.
            orders_writes: attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) >= 100,
        };
        // SAFETY: it concerns only cudarc's own slices, of which we make none. With it, making a stream
        // would wait for running kernels.
        unsafe { context.disable_event_tracking() };
        let aside = context.new_stream().map_err(describe)?;
        let express = context.new_stream().map_err(describe)?;
        Ok(Self(Arc::new(Device { context, aside, express, info, leaving: None })))
    }

    /// Makes driver calls with the context current, and so that they spoil no capture of another stream.
    pub fn call(&self, action: &'static str, calls: impl FnOnce() -> sys::CUresult) -> Result<(), Error> {
        let _visit = Visit::begin();
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: swaps the thread's mode with ours.
        let mut swap_mode = || unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result();
        let result = self
            .context
            .bind_to_thread()
            .and_then(|()| swap_mode())
            .and_then(|()| calls().result().and(swap_mode()));
        result.map_err(|error| Error::Lanes { action, cause: describe(error) })
    }

    /// Enqueues work on a stream, and waits for it.
    fn run(
        &self,
        action: &'static str,
        order: Order,
        enqueue: impl FnOnce(sys::CUstream) -> sys::CUresult,
    ) -> Result<(), Error> {
        let stream = match order {
            Order::InTurn => STREAM_PER_THREAD,
            Order::AtOnce => self.aside.cu_stream(),
        };
        self.call(action, || enqueue(stream))?;
        // SAFETY: both streams live as long as `self`.
        self.call(action, || unsafe { sys::cuStreamSynchronize(stream) })
    }
}

impl Engine for Gpu {
    fn gpu(&self) -> Option<&GpuInfo> {
        Some(&self.info)
    }

    fn allocate(&self, len_bytes: usize) -> Result<u64, Error> {
        let mut address = 0;
        // SAFETY: writes only `address`.
        self.call("allocate GPU memory", || unsafe { sys::cuMemAlloc_v2(&mut address, len_bytes) })?;
        // SAFETY: the range was just allocated.
        self.run("clear GPU memory", Order::AtOnce, |stream| unsafe {
            sys::cuMemsetD8Async(address, 0, len_bytes, stream)
        })?;
        Ok(address)
    }

    unsafe fn free(&self, address: u64, _len_bytes: usize) {
        // SAFETY: the caller's promise.
        let _ = self.call("free GPU memory", || unsafe { sys::cuMemFree_v2(address) });
    }

    unsafe fn upload(&self, address: u64, bytes: &[u8], order: Order) -> Result<(), Error> {
        // SAFETY: the caller's promise; `run` waits for the copy.
        self.run("copy to the GPU", order, |stream| unsafe {
            sys::cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), stream)
        })
    }

    unsafe fn download(&self, address: u64, bytes: &mut [u8], order: Order) -> Result<(), Error> {
        // SAFETY: the caller's promise; `run` waits for the copy.
        self.run("copy from the GPU", order, |stream| unsafe {
            sys::cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), address, bytes.len(), stream)
        })
    }

    unsafe fn pin(&self, memory: NonNull<[u8]>) -> Result<u64, Error> {
        let (start, flags, mut address) = (memory.as_ptr().cast(), sys::CU_MEMHOSTREGISTER_DEVICEMAP, 0);
        // SAFETY: the caller's promise.
        self.call("pin host memory", || unsafe { sys::cuMemHostRegister_v2(start, memory.len(), flags) })?;
        // SAFETY: the memory is registered now.
        self.call("map host memory", || unsafe {
            sys::cuMemHostGetDevicePointer_v2(&mut address, start, 0)
        })?;
        Ok(address)
    }

    fn export(&self, address: u64, len_bytes: usize) -> Option<(OwnedFd, u64)> {
        // Without this, a copy that the driver has reported as done may not be visible to another device.
        let (synchronous, attribute) = (1u32, sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
        // SAFETY: reads only the flag. It fails harmlessly on memory that has no such attribute.
        let _ = self.call("set an attribute", || unsafe {
            sys::cuPointerSetAttribute((&raw const synchronous).cast(), attribute, address)
        });
        let page = rustix::param::page_size() as u64;
        let (start, end, mut fd) =
            (address / page * page, (address + len_bytes as u64).next_multiple_of(page), -1);
        let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        // SAFETY: writes only the descriptor, which is then ours.
        unsafe {
            self.call("export a dma-buf", || {
                sys::cuMemGetHandleForAddressRange(
                    (&raw mut fd).cast(),
                    start,
                    (end - start) as usize,
                    kind,
                    0,
                )
            })
            .ok()?;
            Some((OwnedFd::from_raw_fd(fd), address - start))
        }
    }

    fn owns(&self, address: u64) -> bool {
        use sys::CUpointer_attribute::*;
        let attribute = |which| {
            let mut value = 0u32;
            // SAFETY: both attributes are 32 bits wide.
            let query = || unsafe { sys::cuPointerGetAttribute((&raw mut value).cast(), which, address) };
            self.call("look a pointer up", query).ok().map(|()| value)
        };
        attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE) == Some(sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32)
            && attribute(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) == Some(self.context.ordinal() as u32)
    }

    fn allocation_id(&self, address: u64) -> Option<u64> {
        let mut id = 0u64;
        let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID;
        // SAFETY: the attribute is 64 bits wide.
        let query = || unsafe { sys::cuPointerGetAttribute((&raw mut id).cast(), attribute, address) };
        self.call("look a pointer up", query).ok().map(|()| id)
    }

    fn quiesce(&self) {
        // SAFETY: waiting has no precondition.
        let _ = self.call("wait for kernels", || unsafe { sys::cuCtxSynchronize() });
    }

    fn run_at_once(&self, launch: &dyn Fn(Stream) -> Result<(), Error>) -> Result<(), Error> {
        let stream = self.express.cu_stream();
        // SAFETY: the stream lives as long as `self`.
        launch(unsafe { Stream::from_raw(stream.expose_provenance()) })?;
        // SAFETY: as above.
        self.call("run a kernel", || unsafe { sys::cuStreamSynchronize(stream) })
    }

    fn is_capturing(&self, stream: Stream) -> Result<bool, Error> {
        Ok(mark::capturing_graph(self, stream)?.is_some())
    }

    fn mark(&self, stream: Stream) -> Result<Option<Box<dyn Mark>>, Error> {
        mark::mark(self, stream).map(Some)
    }

    unsafe fn unpin(&self, memory: NonNull<[u8]>) {
        // SAFETY: the caller's promise.
        let _ =
            self.call("unpin host memory", || unsafe { sys::cuMemHostUnregister(memory.as_ptr().cast()) });
    }

    fn builtin(&self) -> Result<Box<dyn Kernels>, Error> {
        static CUBINS: Mutex<BTreeMap<u32, Vec<u8>>> = Mutex::new(BTreeMap::new());
        let mut cubins = CUBINS.lock();
        let cubin = match cubins.entry(self.info.capability) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                place.insert(nvrtc::compile_cubin(forebay_kernels::BUILTIN_SOURCE, self.info.capability)?)
            }
        };
        self.load(cubin, &forebay_kernels::BUILTIN.map(|(name, _)| name))
    }

    fn compile(&self, source: &str, names: &[&str]) -> Result<Box<dyn Kernels>, Error> {
        self.load(&nvrtc::compile_cubin(source, self.info.capability)?, names)
    }
}

impl Gpu {
    fn load(&self, cubin: &[u8], names: &[&str]) -> Result<Box<dyn Kernels>, Error> {
        let mut module = ptr::null_mut();
        // SAFETY: NVRTC made the image.
        self.call("load the kernels", || unsafe {
            sys::cuModuleLoadData(&mut module, cubin.as_ptr().cast())
        })?;
        let mut loaded = Loaded { gpu: self.clone(), module, functions: Vec::new() };
        // Looking each up now also loads it: left to the first launch, that could wait on a spinning kernel.
        for name in names {
            let (symbol, mut function) =
                (CString::new(*name).expect("names are identifiers"), ptr::null_mut());
            // SAFETY: the module is loaded, and the name is terminated.
            self.call("find a kernel", || unsafe {
                sys::cuModuleGetFunction(&mut function, module, symbol.as_ptr())
            })
            .map_err(|_| Error::Compile(format!("there is no extern \"C\" kernel named {name}")))?;
            loaded.functions.push(function);
        }
        Ok(Box::new(loaded))
    }
}

struct Loaded {
    gpu: Gpu,
    module: sys::CUmodule,
    functions: Vec<sys::CUfunction>,
}

// SAFETY: the driver's handles may be used from any thread that has the context current.
unsafe impl Send for Loaded {}
// SAFETY: as above.
unsafe impl Sync for Loaded {}

impl Kernels for Loaded {
    unsafe fn launch(
        &self,
        index: usize,
        shape: Shape,
        args: &mut [*mut c_void],
        stream: Option<Stream>,
    ) -> Result<(), Error> {
        let (function, [gx, gy, gz], [bx, by, bz]) = (self.functions[index], shape.grid, shape.block);
        // SAFETY: the caller's promise.
        let mut launch = |stream| unsafe {
            sys::cuLaunchKernel(
                function,
                gx,
                gy,
                gz,
                bx,
                by,
                bz,
                0,
                stream,
                args.as_mut_ptr(),
                ptr::null_mut(),
            )
        };
        match stream {
            Some(stream) => self.gpu.call("launch a kernel", || launch(stream.raw())),
            None => self.gpu.run("run a kernel", Order::InTurn, launch),
        }
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: ours, and launches borrow or hold `self` until they have finished.
        let _ = self.gpu.call("unload the kernels", || unsafe { sys::cuModuleUnload(self.module) });
    }
}
