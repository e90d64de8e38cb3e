//! Why a load was refused, failed, or cannot be trusted.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Client(#[from] forebay_gpu_client::Error),
    #[error(transparent)]
    Control(#[from] forebay_admin::Error),
    #[error(transparent)]
    Store(#[from] forebay_catalogue::Error),
    #[error("{span_bytes} bytes hold no I/O of {io_bytes}; use more of the volume, or smaller I/Os")]
    SpanTooSmall { span_bytes: u64, io_bytes: u64 },
    #[error("these lanes can run 1 to {most} threads, not {threads}")]
    Threads { threads: u32, most: u32 },
    #[error("these lanes can run 1 to {most} threads with I/Os of this size, not {threads}")]
    ConcurrentThreads { threads: u32, most: u32 },
    #[error("the kernel did {done} of {wanted} I/Os")]
    Incomplete { done: u64, wanted: u64 },
    #[error("the kernel did no I/O")]
    Idle,
    #[error("the kernels counted {counted} bytes, but the service {served}")]
    Miscounted { counted: u64, served: u64 },
    #[error("{0} reads returned other data than expected; is something else writing to the volume?")]
    Mismatches(u64),
    /// The caller asked for it, between two launches.
    #[error("the load was stopped")]
    Stopped,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
