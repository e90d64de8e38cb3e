//! A GPU, through the CUDA driver, which is loaded at run time.
//!
//! It uses the device's primary context, as the CUDA runtime does, and each thread's own default stream.

use std::ffi::{CString, c_void};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use cudarc::driver::{CudaContext, DriverError, sys};

use super::{Engine, Kernels, nvrtc};
use crate::{Error, Shape};

const STREAM_PER_THREAD: sys::CUstream = ptr::without_provenance_mut(2);

#[derive(Clone)]
pub(super) struct Gpu {
    context: Arc<CudaContext>,
    name: String,
    capability: u32,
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
        let context = CudaContext::new(ordinal as usize)
            .map_err(|error| format!("GPU {ordinal}: {}", describe(error)))?;
        let name = context.name().map_err(describe)?;
        let (major, minor) = context.compute_capability().map_err(describe)?;
        if major < 7 {
            return Err(format!("{name} has compute capability {major}.{minor}, and 7.0 is needed"));
        }
        nvrtc::load()?;
        Ok(Self { context, name, capability: (10 * major + minor) as u32 })
    }

    /// Makes driver calls with the context current.
    fn call(&self, action: &'static str, calls: impl FnOnce() -> sys::CUresult) -> Result<(), Error> {
        let result = self.context.bind_to_thread().and_then(|()| calls().result());
        result.map_err(|error| Error::Lanes { action, cause: describe(error) })
    }

    /// Enqueues work on this thread's stream, and waits for it.
    fn run(&self, action: &'static str, enqueue: impl FnOnce() -> sys::CUresult) -> Result<(), Error> {
        self.call(action, enqueue)?;
        // SAFETY: the stream always exists.
        self.call(action, || unsafe { sys::cuStreamSynchronize(STREAM_PER_THREAD) })
    }
}

impl Engine for Gpu {
    fn gpu(&self) -> Option<&str> {
        Some(&self.name)
    }

    fn allocate(&self, len_bytes: usize) -> Result<u64, Error> {
        let mut address = 0;
        // SAFETY: writes only `address`.
        self.call("allocate GPU memory", || unsafe { sys::cuMemAlloc_v2(&mut address, len_bytes) })?;
        // SAFETY: the range was just allocated.
        self.run("clear GPU memory", || unsafe {
            sys::cuMemsetD8Async(address, 0, len_bytes, STREAM_PER_THREAD)
        })?;
        Ok(address)
    }

    unsafe fn free(&self, address: u64, _len_bytes: usize) {
        // SAFETY: the caller's promise.
        let _ = self.call("free GPU memory", || unsafe { sys::cuMemFree_v2(address) });
    }

    unsafe fn upload(&self, address: u64, bytes: &[u8]) -> Result<(), Error> {
        // SAFETY: the caller's promise; `run` waits for the copy.
        self.run("copy to the GPU", || unsafe {
            sys::cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), STREAM_PER_THREAD)
        })
    }

    unsafe fn download(&self, address: u64, bytes: &mut [u8]) -> Result<(), Error> {
        // SAFETY: the caller's promise; `run` waits for the copy.
        self.run("copy from the GPU", || unsafe {
            sys::cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), address, bytes.len(), STREAM_PER_THREAD)
        })
    }

    unsafe fn pin(&self, memory: NonNull<[u8]>) -> Result<u64, Error> {
        let (start, flags, mut address) = (memory.as_ptr().cast(), sys::CU_MEMHOSTREGISTER_DEVICEMAP, 0);
        // SAFETY: the caller's promise.
        self.call("pin the rings", || unsafe { sys::cuMemHostRegister_v2(start, memory.len(), flags) })?;
        // SAFETY: the memory is registered now.
        self.call("map the rings", || unsafe { sys::cuMemHostGetDevicePointer_v2(&mut address, start, 0) })?;
        Ok(address)
    }

    unsafe fn unpin(&self, memory: NonNull<[u8]>) {
        // Kernels that the application launched itself may still be on their way out.
        // SAFETY: waiting has no precondition.
        let _ = self.call("wait for kernels", || unsafe { sys::cuCtxSynchronize() });
        // SAFETY: the caller's promise.
        let _ = self.call("unpin the rings", || unsafe { sys::cuMemHostUnregister(memory.as_ptr().cast()) });
    }

    fn builtin(&self) -> Result<Box<dyn Kernels>, Error> {
        self.compile(forebay_kernels::BUILTIN_SOURCE, &forebay_kernels::BUILTIN.map(|(name, _)| name))
    }

    fn compile(&self, source: &str, names: &[&str]) -> Result<Box<dyn Kernels>, Error> {
        let cubin = nvrtc::compile_cubin(source, self.capability)?;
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
    unsafe fn launch(&self, index: usize, shape: Shape, args: &mut [*mut c_void]) -> Result<(), Error> {
        let (function, [gx, gy, gz], [bx, by, bz]) = (self.functions[index], shape.grid, shape.block);
        // SAFETY: the caller's promise.
        self.gpu.run("run a kernel", || unsafe {
            sys::cuLaunchKernel(
                function,
                gx,
                gy,
                gz,
                bx,
                by,
                bz,
                0,
                STREAM_PER_THREAD,
                args.as_mut_ptr(),
                ptr::null_mut(),
            )
        })
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: ours, and launches borrow `self` until they have finished.
        let _ = self.gpu.call("unload the kernels", || unsafe { sys::cuModuleUnload(self.module) });
    }
}
