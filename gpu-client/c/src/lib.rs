//! The functions of `include/forebay.h`, which documents them. They run on the caller's threads.

#![expect(clippy::missing_safety_doc, reason = "each pointer is null, or what the header says")]

mod arguments;
mod cache;
mod failure;
mod files;
mod key;
mod options;
mod session;
mod store;

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;

use forebay_gpu_client::{Client, DataPath, Error};

use crate::arguments::{given, text};
use crate::failure::{Failure, invalid, report};
use crate::options::RawOptions;
use crate::session::Session;
use crate::store::Target;

/// Where a result goes.
type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

#[repr(C)]
pub struct RawVolume {
    nsid: u32,
    block_size: u32,
    size_bytes: u64,
    flags: u64,
}

#[repr(C)]
pub struct RawDataPointer {
    region: u32,
    reserved: u32,
    offset: u64,
}

fn with(client: Option<&Session>, call: impl FnOnce(&Session) -> Result<(), Failure>) -> c_int {
    report(given("client", client).and_then(Session::in_this_process).and_then(call))
}

/// Checks `out` first, so that nothing is made that the caller could not learn of.
fn giving<T>(
    client: Option<&Session>,
    out: Out<T>,
    call: impl FnOnce(&Session) -> Result<T, Failure>,
) -> c_int {
    with(client, |session| {
        given("the result's place", out)?.write(call(session)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn forebay_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
pub extern "C" fn forebay_last_error() -> *const c_char {
    failure::last_message()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn forebay_attach(
    control: *const c_char,
    tenant: *const c_char,
    options: *const RawOptions,
    client: Out<Option<Box<Session>>>,
) -> c_int {
    let attach = || {
        let client = given("client", client)?.write(None);
        // SAFETY: the caller's promise.
        let [control, tenant] = unsafe { [text("control", control)?, text("tenant", tenant)?] };
        // SAFETY: as above.
        let options = unsafe { options::read(options)? };
        let control = control.map(str::to_owned).or_else(|| std::env::var("FOREBAY_CONTROL").ok());
        let control = control.ok_or_else(|| invalid("`control` is NULL, and FOREBAY_CONTROL is not set"))?;
        let target = Target { control, tenant: given("tenant", tenant)?.into(), options };
        *client = Some(Box::new(Session::new(target)?));
        Ok(())
    };
    report(attach())
}

fn end(client: Option<Box<Session>>, close: impl FnOnce(&Client) -> Result<(), Error>) -> c_int {
    match client {
        Some(session) if session.in_this_process().is_ok() => {
            report(close(&session.client).map_err(Failure::from))
        }
        // The parent's rings, sockets and GPU memory are not a child's to end.
        inherited => {
            std::mem::forget(inherited);
            0
        }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn forebay_close(client: Option<Box<Session>>) -> c_int {
    end(client, Client::close)
}

#[unsafe(no_mangle)]
pub extern "C" fn forebay_detach(client: Option<Box<Session>>) {
    end(client, |client| client.close_now().inspect_err(Error::print));
}

#[unsafe(no_mangle)]
pub extern "C" fn forebay_path(client: Option<&Session>) -> c_int {
    let session = given("client", client).and_then(Session::in_this_process);
    match session.map(|session| session.client.data_path()) {
        Ok(DataPath::Direct) => options::PATH_DIRECT as c_int,
        Ok(DataPath::Staged) => options::PATH_STAGED as c_int,
        Err(failure) => report(Err(failure)),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn forebay_check(client: Option<&Session>) -> c_int {
    with(client, |session| Ok(session.client.check()?))
}

#[unsafe(no_mangle)]
pub extern "C" fn forebay_abort(client: Option<&Session>) -> c_int {
    with(client, |session| {
        session.client.abort();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn forebay_volume_find(
    client: Option<&Session>,
    name: *const c_char,
    volume: Out<RawVolume>,
) -> c_int {
    giving(client, volume, |session| {
        // SAFETY: the caller's promise.
        let found = session.client.volume(given("name", unsafe { text("name", name)? })?)?;
        Ok(RawVolume {
            nsid: found.nsid(),
            block_size: found.block_size(),
            size_bytes: found.size_bytes(),
            flags: found.is_read_only().into(),
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn forebay_buffer_alloc(
    client: Option<&Session>,
    len_bytes: usize,
    address: Out<usize>,
) -> c_int {
    giving(client, address, |session| session.alloc(len_bytes))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn forebay_buffer_register(
    client: Option<&Session>,
    address: usize,
    len_bytes: usize,
) -> c_int {
    // SAFETY: the caller's promise.
    with(client, |session| unsafe { session.register(address, len_bytes) })
}

#[unsafe(no_mangle)]
pub extern "C" fn forebay_buffer_release(client: Option<&Session>, address: usize) -> c_int {
    with(client, |session| session.release(address))
}

#[unsafe(no_mangle)]
pub extern "C" fn forebay_buffer_data_pointer(
    client: Option<&Session>,
    address: usize,
    pointer: Out<RawDataPointer>,
) -> c_int {
    giving(client, pointer, |session| {
        let found = session.data_pointer(address)?;
        Ok(RawDataPointer { region: found.region, reserved: 0, offset: found.offset })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn forebay_queue_create(client: Option<&Session>, depth: u32, queue: Out<usize>) -> c_int {
    giving(client, queue, |session| session.create_queue(depth))
}

#[unsafe(no_mangle)]
pub extern "C" fn forebay_queue_destroy(client: Option<&Session>, queue: usize) -> c_int {
    with(client, |session| session.destroy_queue(queue))
}

#[unsafe(no_mangle)]
pub extern "C" fn forebay_kernel_client(client: Option<&Session>, kernel_client: Out<usize>) -> c_int {
    giving(client, kernel_client, |session| Ok(session.client.address() as usize))
}
