//! `forebay_options`, from a program built against this header or a later one.

use std::ffi::c_char;
use std::time::Duration;

use forebay_gpu_client::{DataPath, Lanes, Options};

use crate::arguments::text;
use crate::failure::{Failure, invalid};

pub(crate) const PATH_DIRECT: u32 = 1;
pub(crate) const PATH_STAGED: u32 = 2;
/// A size above this was never initialised.
const MAX_BYTES: usize = 4096;

#[repr(C)]
pub struct RawOptions {
    size: u32,
    gpu: i32,
    path: u32,
    rings: u32,
    ring_depth: u32,
    deadline_ms: u32,
    nic: *const c_char,
    tls: [*const c_char; 3],
}

/// # Safety
/// `raw` is null, or points to as many bytes as its size says, with strings that are terminated.
pub(crate) unsafe fn read(raw: *const RawOptions) -> Result<Options, Failure> {
    // Never `Lanes::Auto`: the caller's kernels were built for one or the other.
    let mut options = Options::default().lanes(Lanes::Gpu(0));
    if raw.is_null() {
        return Ok(options);
    }
    // SAFETY: the caller's promise.
    let size = unsafe { raw.cast::<u32>().read() } as usize;
    if !(size_of::<RawOptions>()..=MAX_BYTES).contains(&size) {
        return Err(invalid(format!("the options' size is {size}; start from FOREBAY_OPTIONS_INIT")));
    }
    // SAFETY: as above.
    let (bytes, raw) = unsafe { (std::slice::from_raw_parts(raw.cast::<u8>(), size), &*raw) };
    if bytes[size_of::<RawOptions>()..].iter().any(|byte| *byte != 0) {
        return Err(invalid("the options set a field that this library lacks; upgrade it"));
    }
    options = options.queues(raw.rings).depth(raw.ring_depth).lanes(match raw.gpu {
        -1 => Lanes::Cpu,
        gpu => Lanes::Gpu(gpu.try_into().map_err(|_| invalid(format!("{gpu} is no GPU's ordinal")))?),
    });
    options = match raw.path {
        0 => options,
        PATH_DIRECT => options.path(DataPath::Direct),
        PATH_STAGED => options.path(DataPath::Staged),
        path => return Err(invalid(format!("{path} is no FOREBAY_PATH_ value"))),
    };
    if raw.deadline_ms > 0 {
        options = options.deadline(Duration::from_millis(raw.deadline_ms.into()));
    }
    // SAFETY: as above.
    let [nic, cert, key, ca] = unsafe {
        [
            text("nic", raw.nic)?,
            text("tls_cert", raw.tls[0])?,
            text("tls_key", raw.tls[1])?,
            text("tls_ca", raw.tls[2])?,
        ]
    };
    if let Some(nic) = nic {
        options = options.nic(nic);
    }
    match (cert, key, ca) {
        (None, None, None) => Ok(options),
        (Some(cert), Some(key), Some(ca)) => Ok(options.tls(cert, key, ca)),
        _ => Err(invalid("give all of tls_cert, tls_key and tls_ca, or none")),
    }
}
