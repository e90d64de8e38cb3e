//! An open GPU, and the one way to call its driver.
//!
//! It uses the device's primary context, as the CUDA runtime does, and each thread's own default stream.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, DriverError, sys};

use super::compiler::GpuTarget;
use super::image_cache::builtin_image;
use crate::Error;
use crate::engine::interface::{GpuInfo, Schedule};

const STREAM_PER_THREAD: sys::CUstream = ptr::without_provenance_mut(2);

#[derive(Clone)]
pub(crate) struct Gpu(Arc<Device>);

pub(crate) struct Device {
    pub context: Arc<CudaContext>,
    /// Waits for no other stream.
    copy_stream: Arc<CudaStream>,
    /// Nor does this one, which is for kernels: the copy that aborts one must not queue behind it.
    pub kernel_stream: Arc<CudaStream>,
    pub info: GpuInfo,
    /// The built-in kernels, compiled.
    pub builtin: Vec<u8>,
    /// Dropping the others makes their context current. This comes last, to undo that.
    guard: Option<ContextGuard>,
}

impl std::ops::Deref for Gpu {
    type Target = Device;

    fn deref(&self) -> &Device {
        &self.0
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.guard = Some(ContextGuard::save());
    }
}

/// Gives the thread its context back, since that decides which device is the application's current one.
struct ContextGuard(usize);

impl ContextGuard {
    fn save() -> Self {
        let mut context = ptr::null_mut();
        // SAFETY: writes only its argument. If it fails, so does the call that follows.
        unsafe { sys::cuCtxGetCurrent(&mut context) };
        Self(context.expose_provenance())
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        // SAFETY: it was this thread's a moment ago. Null leaves the thread with none again.
        unsafe { sys::cuCtxSetCurrent(ptr::with_exposed_provenance_mut(self.0)) };
    }
}

fn describe(error: DriverError) -> String {
    format!(
        "{} ({:?})",
        error.error_string().map_or("CUDA failed".into(), |text| text.to_string_lossy()),
        error.0
    )
}

impl GpuInfo {
    pub(super) fn target(&self) -> GpuTarget {
        GpuTarget { capability: self.capability, driver_version: self.driver_version }
    }
}

impl Gpu {
    pub fn open(ordinal: u32) -> Result<Self, Error> {
        // SAFETY: loads NVIDIA's library. cudarc would panic later if it were missing.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::NoGpu("the NVIDIA driver (libcuda.so) is not installed".into()));
        }
        let unusable = |error| Error::NoGpu(format!("GPU {ordinal}: {}", describe(error)));
        cudarc::driver::result::init().map_err(unusable)?;
        let _guard = ContextGuard::save();
        let context = CudaContext::new(ordinal as usize).map_err(unusable)?;
        let name = context.name().map_err(unusable)?;
        let (major, minor) = context.compute_capability().map_err(unusable)?;
        if major < 7 {
            return Err(Error::NoGpu(format!(
                "{name} has compute capability {major}.{minor}, and 7.0 is needed"
            )));
        }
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
        unsafe { sys::cuDriverGetVersion(&mut driver_version) }.result().map_err(unusable)?;
        let info = GpuInfo {
            name,
            capability: (10 * major + minor) as u32,
            driver_version: driver_version as u32,
            pci_address: format!("{domain:04x}:{bus:02x}:{device:02x}.0"),
            gpudirect_rdma: attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) != 0,
            // CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER or better.
            orders_writes: attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) >= 100,
        };
        let builtin = builtin_image(info.target())?;
        // SAFETY: it concerns only cudarc's own slices, of which we make none. With it, making a stream
        // would wait for running kernels.
        unsafe { context.disable_event_tracking() };
        let copy_stream = context.new_stream().map_err(unusable)?;
        let kernel_stream = context.new_stream().map_err(unusable)?;
        Ok(Self(Arc::new(Device { context, copy_stream, kernel_stream, info, builtin, guard: None })))
    }

    /// Makes driver calls with the context current, and so that they spoil no capture of another stream.
    pub fn call(&self, action: &'static str, calls: impl FnOnce() -> sys::CUresult) -> Result<(), Error> {
        let _guard = ContextGuard::save();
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
    pub fn run(
        &self,
        action: &'static str,
        schedule: Schedule,
        enqueue: impl FnOnce(sys::CUstream) -> sys::CUresult,
    ) -> Result<(), Error> {
        let stream = match schedule {
            Schedule::AfterDefaultStream => STREAM_PER_THREAD,
            Schedule::Immediately => self.copy_stream.cu_stream(),
        };
        self.call(action, || enqueue(stream))?;
        // SAFETY: both streams live as long as `self`.
        self.call(action, || unsafe { sys::cuStreamSynchronize(stream) })
    }
}
