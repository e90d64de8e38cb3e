//! The [`Engine`] of a GPU: its memory, streams and compiler.

use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::NonNull;

use cudarc::driver::sys;
use forebay_host_shim::DmaBuf;

use super::compiler::compile_for;
use super::device::Gpu;
use super::event;
use crate::Error;
use crate::engine::interface::{Engine, GpuInfo, Kernels, Schedule, Stream, StreamEvent};

impl Engine for Gpu {
    fn gpu(&self) -> Option<&GpuInfo> {
        Some(&self.info)
    }

    fn allocate(&self, len_bytes: usize) -> Result<u64, Error> {
        let mut address = 0;
        // SAFETY: writes only `address`.
        self.call("allocate GPU memory", || unsafe { sys::cuMemAlloc_v2(&mut address, len_bytes) })?;
        // SAFETY: the range was just allocated.
        self.run("clear GPU memory", Schedule::Immediately, |stream| unsafe {
            sys::cuMemsetD8Async(address, 0, len_bytes, stream)
        })?;
        Ok(address)
    }

    unsafe fn free(&self, address: u64, _len_bytes: usize) {
        // SAFETY: the caller's promise.
        let _ = self.call("free GPU memory", || unsafe { sys::cuMemFree_v2(address) });
    }

    unsafe fn upload(&self, address: u64, bytes: &[u8], schedule: Schedule) -> Result<(), Error> {
        // SAFETY: the caller's promise; `run` waits for the copy.
        self.run("copy to the GPU", schedule, |stream| unsafe {
            sys::cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), stream)
        })
    }

    unsafe fn download(&self, address: u64, bytes: &mut [u8], schedule: Schedule) -> Result<(), Error> {
        // SAFETY: the caller's promise; `run` waits for the copy.
        self.run("copy from the GPU", schedule, |stream| unsafe {
            sys::cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), address, bytes.len(), stream)
        })
    }

    unsafe fn copy(&self, to: u64, from: u64, len_bytes: usize) -> Result<(), Error> {
        // SAFETY: the caller's promise; `run` waits for the copy.
        self.run("copy within the GPU", Schedule::AfterDefaultStream, |stream| unsafe {
            sys::cuMemcpyAsync(to, from, len_bytes, stream)
        })
    }

    unsafe fn pin(&self, memory: NonNull<[u8]>) -> Result<u64, Error> {
        let start = memory.as_ptr().cast();
        let flags = sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        let mut address = 0;
        // SAFETY: the caller's promise.
        self.call("pin host memory", || unsafe { sys::cuMemHostRegister_v2(start, memory.len(), flags) })?;
        // SAFETY: the memory is registered now.
        self.call("map host memory", || unsafe {
            sys::cuMemHostGetDevicePointer_v2(&mut address, start, 0)
        })?;
        Ok(address)
    }

    fn export(&self, address: u64, len_bytes: usize) -> Option<Result<DmaBuf, Error>> {
        // Without this, a copy that the driver has reported as done may not be visible to another device.
        let synchronous = 1u32;
        let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
        // SAFETY: reads only the flag. It fails harmlessly on memory that has no such attribute.
        let _ = self.call("set an attribute", || unsafe {
            sys::cuPointerSetAttribute((&raw const synchronous).cast(), attribute, address)
        });
        let page = rustix::param::page_size() as u64;
        let start = address / page * page;
        let end = (address + len_bytes as u64).next_multiple_of(page);
        let mut fd = -1;
        let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        // SAFETY: writes only the descriptor, which is then ours.
        unsafe {
            let exported = self.call("export a dma-buf", || {
                sys::cuMemGetHandleForAddressRange(
                    (&raw mut fd).cast(),
                    start,
                    (end - start) as usize,
                    kind,
                    0,
                )
            });
            Some(exported.map(|()| DmaBuf { fd: OwnedFd::from_raw_fd(fd), offset: address - start }))
        }
    }

    fn is_managed(&self, address: u64) -> bool {
        let mut is_managed = 0u32;
        let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED;
        // SAFETY: the attribute is a boolean of at most 32 bits.
        let query =
            || unsafe { sys::cuPointerGetAttribute((&raw mut is_managed).cast(), attribute, address) };
        self.call("look a pointer up", query).is_ok() && is_managed != 0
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

    fn run_immediately(&self, launch: &dyn Fn(Stream) -> Result<(), Error>) -> Result<(), Error> {
        let stream = self.kernel_stream.cu_stream();
        // SAFETY: the stream lives as long as `self`.
        launch(unsafe { Stream::from_raw(stream.expose_provenance()) })?;
        // SAFETY: as above.
        self.call("run a kernel", || unsafe { sys::cuStreamSynchronize(stream) })
    }

    fn is_capturing(&self, stream: Stream) -> Result<bool, Error> {
        Ok(event::capturing_graph(self, stream)?.is_some())
    }

    fn is_urgent(&self, stream: Stream) -> bool {
        let mut priority = 0;
        // SAFETY: a `Stream` is valid, and only the number is written.
        let ask = || unsafe { sys::cuStreamGetPriority(stream.raw(), &mut priority) };
        self.call("ask for a priority", ask).is_ok() && priority < 0
    }

    fn record_event(&self, stream: Stream) -> Result<Option<Box<dyn StreamEvent>>, Error> {
        event::record(self, stream).map(Some)
    }

    unsafe fn unpin(&self, memory: NonNull<[u8]>) {
        // SAFETY: the caller's promise.
        let _ =
            self.call("unpin host memory", || unsafe { sys::cuMemHostUnregister(memory.as_ptr().cast()) });
    }

    fn builtin(&self) -> Result<Box<dyn Kernels>, Error> {
        self.load(&self.builtin, &forebay_kernels::builtin_names())
    }

    fn compile(&self, source: &str, names: &[&str]) -> Result<Box<dyn Kernels>, Error> {
        self.load(&compile_for(source, self.info.target())?, names)
    }
}
