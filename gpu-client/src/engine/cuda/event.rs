//! Tells when a GPU is done with work that was put on a stream. Any thread may ask.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;

use super::device::Gpu;
use crate::Error;
use crate::engine::interface::{Stream, StreamEvent};

/// The graph that a stream is being captured into.
pub(super) fn capturing_graph(gpu: &Gpu, stream: Stream) -> Result<Option<sys::CUgraph>, Error> {
    type GetCaptureInfo = unsafe extern "C" fn(
        sys::CUstream,
        *mut u32,
        *mut u64,
        *mut sys::CUgraph,
        *mut c_void,
        *mut usize,
    ) -> sys::CUresult;
    const ACTION: &str = "ask whether a stream is being captured";
    let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let mut graph = ptr::null_mut();
    // SAFETY: a `Stream` is valid, and only the status is written.
    gpu.call(ACTION, || unsafe { sys::cuStreamIsCapturing(stream.raw(), &mut status) })?;
    if status == sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
        return Ok(None);
    }
    // SAFETY: this is the function's type. cudarc binds only the next version, which drivers before 12.3 lack.
    let get_info = unsafe { sys::culib().get::<GetCaptureInfo>(b"cuStreamGetCaptureInfo_v2".as_slice()) }
        .map_err(|error| Error::Lanes { action: ACTION, cause: error.to_string() })?;
    // SAFETY: as above, and the other results may be left out.
    gpu.call(ACTION, || unsafe {
        get_info(stream.raw(), &mut 0, &mut 0, &mut graph, ptr::null_mut(), ptr::null_mut())
    })?;
    match graph.is_null() {
        true => Err(Error::Lanes { action: "add to a graph", cause: "its capture has failed".into() }),
        false => Ok(Some(graph)),
    }
}

pub(super) fn record(gpu: &Gpu, stream: Stream) -> Result<Box<dyn StreamEvent>, Error> {
    if let Some(graph) = capturing_graph(gpu, stream)? {
        return Ok(Box::new(Captured::by(gpu, graph)?));
    }
    let mut raw = ptr::null_mut();
    let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
    // SAFETY: writes only the handle.
    gpu.call("make an event", || unsafe { sys::cuEventCreate(&mut raw, flags) })?;
    let event = Event { gpu: gpu.clone(), raw };
    // SAFETY: both handles are valid.
    gpu.call("record an event", || unsafe { sys::cuEventRecord(raw, stream.raw()) })?;
    Ok(Box::new(event))
}

struct Event {
    gpu: Gpu,
    raw: sys::CUevent,
}

// SAFETY: the driver's handles may be used from any thread that has the context current.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl StreamEvent for Event {
    fn is_finished(&self) -> Result<bool, Error> {
        let mut past = true;
        // SAFETY: the event is ours.
        self.gpu.call("run a kernel", || match unsafe { sys::cuEventQuery(self.raw) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => {
                past = false;
                sys::CUresult::CUDA_SUCCESS
            }
            result => result,
        })?;
        Ok(past)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: ours, and not used again.
        let _ = self.gpu.call("destroy an event", || unsafe { sys::cuEventDestroy_v2(self.raw) });
    }
}

/// The other reference belongs to a user object, which the driver keeps for as long as the graph, an
/// instance of it or a replay exists.
struct Captured(Arc<()>);

impl Captured {
    fn by(gpu: &Gpu, graph: sys::CUgraph) -> Result<Self, Error> {
        // It runs on a thread of the driver's, which must make no CUDA call.
        unsafe extern "C" fn release(reference: *mut c_void) {
            // SAFETY: from `Arc::into_raw` below, and the driver calls this once.
            drop(unsafe { Arc::from_raw(reference.cast::<()>()) });
        }
        let ours = Arc::new(());
        let mut object = ptr::null_mut();
        let theirs = Arc::into_raw(ours.clone()).cast_mut().cast();
        let no_sync = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let hand_over = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        // SAFETY: the graph is being captured, and gets the object's one reference.
        unsafe {
            gpu.call("tie memory to a graph", || {
                sys::cuUserObjectCreate(&mut object, theirs, Some(release), 1, no_sync)
            })?;
            gpu.call("tie memory to a graph", || sys::cuGraphRetainUserObject(graph, object, 1, hand_over))?;
        }
        Ok(Self(ours))
    }
}

impl StreamEvent for Captured {
    fn is_finished(&self) -> Result<bool, Error> {
        Ok(Arc::strong_count(&self.0) == 1)
    }
}
