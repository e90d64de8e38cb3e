//! Why the test was refused, or broke off. A figure that fails its gate is no error: it is in the report.

use std::io;
use std::path::PathBuf;

use forebay_gpu_client::Error as ClientError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Control(#[from] forebay_admin::Error),
    #[error(transparent)]
    Client(#[from] ClientError),
    #[error(transparent)]
    Load(#[from] forebay_load::Error),
    #[error("--dataset, --checkpoint and --kv each need a volume of their own")]
    SharedVolume,
    #[error("all three volumes belong to {0:?}; the test needs two tenants or more")]
    OneTenant(String),
    #[error("cannot attach as {0:?}")]
    Attach(String, #[source] ClientError),
    #[error("a tenant with two workloads needs two attachments")]
    SecondAttachment(#[source] Box<Error>),
    #[error("the test would destroy the data of {0:?}; it needs writable volumes marked `scratch = true`")]
    NotScratch(String),
    #[error("volume {name:?} was replaced during the test: its NSID was {old}, and is {new}")]
    Replaced { name: String, old: u32, new: u32 },
    #[error(
        "volume {name:?} has {size} bytes, and the test is to use {span}; lower --size or --checkpoint-size"
    )]
    SpanTooLarge { name: String, size: u64, span: u64 },
    #[error(
        "{span} bytes of {name:?} are too few: each thread needs two I/Os of {io_bytes}; use more of it, or \
         lower --{flag}-io or --{flag}-threads"
    )]
    SpanTooSmall { name: String, span: u64, io_bytes: u64, flag: &'static str },
    #[error("--{0}-threads")]
    Threads(&'static str, #[source] forebay_load::Error),
    #[error(
        "no unauthorized read can be tried, since each tenant uses the others' NSIDs for volumes outside the \
         test; make the scratch volumes with an `nsid` that no other has"
    )]
    NoUnauthorizedRead,
    #[error("the attachment was cut and resumed, so the service cannot confirm the count")]
    Reattached,
    #[error("{0:?} holds a report already; name another folder with --out")]
    ReportExists(PathBuf),
    #[error("cannot write in {0:?}; name another folder with --out")]
    Folder(PathBuf, #[source] io::Error),
    #[error("cannot write {0:?}")]
    Write(PathBuf, #[source] io::Error),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
