//! Errors as C gets them: an errno, and a message that each thread keeps.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};

use forebay_gpu_client::{Error, Status};

pub(crate) struct Failure {
    pub errno: c_int,
    pub message: String,
}

thread_local! {
    static LAST: RefCell<CString> = RefCell::default();
}

pub(crate) fn invalid(message: impl Into<String>) -> Failure {
    Failure { errno: libc::EINVAL, message: message.into() }
}

pub(crate) fn report(result: Result<(), Failure>) -> c_int {
    let Err(Failure { errno, message }) = result else { return 0 };
    let message = CString::new(message.replace('\0', "\\0")).expect("it has no zero byte");
    // A call from an exit handler finds the thread's storage gone.
    let _ = LAST.try_with(|last| last.replace(message));
    -errno
}

pub(crate) fn last_message() -> *const c_char {
    LAST.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let errno = match error {
            Error::Attach(_) => libc::ECONNREFUSED,
            Error::NoGpu(_) => libc::ENODEV,
            Error::InvalidArgument(_) => libc::EINVAL,
            Error::NoSuchVolume { .. } => libc::ENOENT,
            Error::Io { status, .. } if status.kind() == Status::KEY_DOES_NOT_EXIST => libc::ENOENT,
            Error::Offline(_) => libc::EAGAIN,
            Error::TimedOut => libc::ETIMEDOUT,
            Error::Aborted | Error::NotResumed(_) => libc::ECONNABORTED,
            _ => libc::EIO,
        };
        let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        Self { errno, message: causes.map(ToString::to_string).collect::<Vec<_>>().join(": ") }
    }
}

impl From<forebay_catalogue::Error> for Failure {
    fn from(error: forebay_catalogue::Error) -> Self {
        use forebay_catalogue::Error::*;
        let errno = match error {
            Disk(cause) => {
                return cause.downcast::<Error>().map_or_else(|cause| other(libc::EIO, &cause), Self::from);
            }
            Source(_, ref cause) => cause.raw_os_error().unwrap_or(libc::EIO),
            NotFound(..) | Missing(_) => libc::ENOENT,
            Full(..) => libc::ENOSPC,
            Foreign(_) | OtherKind(..) => libc::EEXIST,
            BadName(..) | NotPinned(_) | Invalid(_) => libc::EINVAL,
            _ => libc::EIO,
        };
        other(errno, &error)
    }
}

fn other(errno: c_int, cause: &dyn std::error::Error) -> Failure {
    Failure { errno, message: cause.to_string() }
}
