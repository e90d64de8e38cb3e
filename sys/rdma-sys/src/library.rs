//! Loading rdma-core, once for the process.

use std::error::Error as _;
use std::sync::LazyLock;

use crate::Error;
use crate::bindings::Library;

pub(crate) fn load() -> Result<&'static Library, Error> {
    // SAFETY: the library's initialisers have no preconditions. It depends on libibverbs, so its handle
    // finds the functions of both.
    static LIBRARY: LazyLock<Result<Library, libloading::Error>> =
        LazyLock::new(|| unsafe { Library::new("librdmacm.so.1") });
    match &*LIBRARY {
        Err(error) => Err(Error::NoLibrary(error.source().unwrap_or(error).to_string())),
        // The newest of the functions that we cannot do without.
        Ok(library) if library.ibv_reg_mr_iova2.is_err() => {
            Err(Error::OldLibrary { function: "ibv_reg_mr_iova2", version: 28 })
        }
        Ok(library) => Ok(library),
    }
}

/// For code that holds an object of the library.
pub(crate) fn loaded() -> &'static Library {
    load().expect("the library made this object")
}

/// Whether rdma-core can register a dma-buf. The kernel and the device must be able to as well.
pub fn supports_dmabuf() -> bool {
    load().is_ok_and(|library| library.ibv_reg_dmabuf_mr.is_ok())
}
