//! Errors, and the ways in which rdma-core reports them.

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "rdma-core is not installed ({0}); on Debian or Ubuntu, install librdmacm1 and ibverbs-providers"
    )]
    NoLibrary(String),
    #[error("the installed rdma-core has no {function}; version {version} or later is needed")]
    OldLibrary { function: &'static str, version: u32 },
    #[error(
        "this machine has no usable RDMA device; check that `rdma link` lists one, that the rdma_ucm module is \
         loaded, and that a container is given /dev/infiniband"
    )]
    NoDevice,
    #[error("no RDMA device has the address {0}")]
    NoDeviceAt(std::net::IpAddr),
    #[error("cannot register {len_bytes} bytes for RDMA: {cause}{}", memlock_hint(cause))]
    Register { len_bytes: usize, cause: io::Error },
    #[error("{what} is {value}, and the most allowed is {limit}")]
    Limit { what: &'static str, value: usize, limit: usize },
    #[error("cannot {action}: {cause}")]
    Call { action: &'static str, cause: io::Error },
}

fn memlock_hint(cause: &io::Error) -> &'static str {
    match cause.raw_os_error() {
        Some(libc::ENOMEM | libc::EPERM) => "; raise the limit on locked memory (`ulimit -l`, LimitMEMLOCK)",
        _ => "",
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::Call { cause, .. } | Error::Register { cause, .. } => cause.kind(),
            Error::NoDeviceAt(_) => io::ErrorKind::AddrNotAvailable,
            Error::Limit { .. } => io::ErrorKind::InvalidInput,
            Error::NoLibrary(_) | Error::OldLibrary { .. } | Error::NoDevice => io::ErrorKind::Unsupported,
        };
        Self::new(kind, error)
    }
}

/// Verbs return the error's number, and the connection manager returns -1 and sets `errno`.
#[inline]
pub(crate) fn check(action: &'static str, code: c_int) -> Result<(), Error> {
    match code {
        0 => Ok(()),
        -1 => Err(Error::Call { action, cause: io::Error::last_os_error() }),
        _ => Err(Error::Call { action, cause: io::Error::from_raw_os_error(code.abs()) }),
    }
}

pub(crate) fn created<T>(action: &'static str, object: *mut T) -> Result<NonNull<T>, Error> {
    NonNull::new(object).ok_or_else(|| Error::Call { action, cause: io::Error::last_os_error() })
}

pub(crate) fn within(what: &'static str, value: usize, limit: usize) -> Result<(), Error> {
    if value > limit { Err(Error::Limit { what, value, limit }) } else { Ok(()) }
}
