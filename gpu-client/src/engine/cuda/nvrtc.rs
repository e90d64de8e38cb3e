//! Compiles kernels with NVRTC, which is loaded at run time.

use std::ffi::{CStr, CString};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use cudarc::nvrtc::{result, sys};

use crate::Error;

#[derive(Debug, thiserror::Error)]
#[error("NVRTC (libnvrtc.so) is not installed; install CUDA 12 or later, or set CUDA_HOME")]
pub(super) struct Missing;

/// Finds NVRTC on the loader's path, or else in the toolkit's folder.
pub(super) fn load() -> Result<(), Missing> {
    static FOUND: OnceLock<bool> = OnceLock::new();
    // SAFETY: loads NVIDIA's library, whose initialisers ask nothing of us.
    let present = || unsafe { sys::is_culib_present() };
    let from_toolkit = || {
        let home = std::env::var_os("CUDA_HOME").map_or("/usr/local/cuda".into(), PathBuf::from);
        ["lib64", "lib"].iter().any(|folder| load_nvrtc_from(&home.join(folder)) && present())
    };
    FOUND.get_or_init(|| present() || from_toolkit()).then_some(()).ok_or(Missing)
}

/// Loads NVRTC and its builtins for good, so that a search by name finds them. NVRTC itself looks for
/// its builtins on the loader's path alone.
pub fn load_nvrtc_from(folder: &Path) -> bool {
    let load = |prefix: &str| {
        let files = std::fs::read_dir(folder).into_iter().flatten().flatten();
        let mut named =
            files.filter(|file| file.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()));
        // SAFETY: NVIDIA's libraries, whose initialisers ask nothing of us.
        named.any(|file| unsafe { libloading::Library::new(file.path()) }.map(std::mem::forget).is_ok())
    };
    load("libnvrtc-builtins.so.") && load("libnvrtc.so.")
}

struct Program(sys::nvrtcProgram);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: ours, and not used again.
        let _ = unsafe { result::destroy_program(self.0) };
    }
}

/// Compiles `source`, which may include `forebay.cuh`, for a compute capability such as 90. It needs
/// NVRTC but no GPU.
pub fn compile_cubin(source: &str, capability: u32) -> Result<Vec<u8>, Error> {
    load().map_err(|missing| Error::Compile(missing.to_string()))?;
    let c_string =
        |text: &str| CString::new(text).map_err(|_| Error::Compile("the source holds a zero byte".into()));
    let failed = |error: result::NvrtcError| Error::Compile(format!("NVRTC failed with {:?}", error.0));
    let (name, header) = forebay_kernels::HEADERS[0];
    let source = c_string(source)?;
    let name = c_string(name)?;
    let header = c_string(header)?;
    let mut raw = std::ptr::null_mut();
    // SAFETY: all strings are terminated, and outlive the program.
    unsafe {
        sys::nvrtcCreateProgram(
            &mut raw,
            source.as_ptr(),
            c"kernels.cu".as_ptr(),
            1,
            &header.as_ptr(),
            &name.as_ptr(),
        )
    }
    .result()
    .map_err(failed)?;
    let program = Program(raw);
    // SAFETY: the program is valid, and the buffer has the size that NVRTC asked for.
    unsafe {
        if result::compile_program(
            program.0,
            &["--std=c++17".into(), format!("--gpu-architecture=sm_{capability}")],
        )
        .is_err()
        {
            let log = result::get_program_log(program.0).map_err(failed)?;
            return Err(Error::Compile(CStr::from_ptr(log.as_ptr()).to_string_lossy().into()));
        }
        let mut size = 0;
        sys::nvrtcGetCUBINSize(program.0, &mut size).result().map_err(failed)?;
        let mut cubin = vec![0u8; size];
        sys::nvrtcGetCUBIN(program.0, cubin.as_mut_ptr().cast()).result().map_err(failed)?;
        Ok(cubin)
    }
}
