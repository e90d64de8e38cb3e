//! The functions for files.

use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use forebay_catalogue::{Catalogue, Change, Disk, Error, File, Import, Object, OpenFiles};
use forebay_gpu_client::HostVolume;

use crate::arguments::{given, items, required, text};
use crate::failure::Failure;
use crate::key::RawKey;
use crate::session::Session;
use crate::store::erases;
use crate::{Out, with};

#[repr(C)]
pub struct RawFile {
    name: *const c_char,
    size_bytes: u64,
    key: RawKey,
}

pub struct Files {
    list: Vec<RawFile>,
    _names: Vec<CString>,
    _open: Option<OpenFiles>,
    pid: u32,
}

/// # Safety
/// `volume` is null or a terminated string.
unsafe fn on_disk(
    client: Option<&Session>,
    volume: *const c_char,
    call: impl FnOnce(Arc<HostVolume>) -> Result<(), Failure>,
) -> c_int {
    // SAFETY: the caller's promise.
    with(client, |session| call(session.stores.disk(unsafe { required("volume", volume)? })?))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn forebay_files_open(
    client: Option<&Session>,
    volume: *const c_char,
    name: *const c_char,
    files: Out<Box<Files>>,
    list: Out<*const RawFile>,
    count: Out<usize>,
) -> c_int {
    let open = |disk: Arc<HostVolume>| {
        let (files, list, count) = (given("files", files)?, given("list", list)?, given("count", count)?);
        // SAFETY: the caller's promise.
        let open =
            unsafe { text("name", name)? }.map(|name| OpenFiles::open(disk.clone(), name)).transpose()?;
        let found: Vec<File> = match &open {
            Some(open) => open.to_vec(),
            None => Catalogue::read(&*disk)?.files().cloned().collect(),
        };
        let names: Vec<_> =
            found.iter().map(|it| CString::new(&*it.name).expect("no name has a zero")).collect();
        let raw = |(file, name): (&File, &CString)| RawFile {
            name: name.as_ptr(),
            size_bytes: file.size_bytes,
            key: file.key.into(),
        };
        let raw = found.iter().zip(&names).map(raw).collect();
        let files =
            files.write(Box::new(Files { list: raw, _names: names, _open: open, pid: std::process::id() }));
        list.write(files.list.as_ptr());
        count.write(files.list.len());
        Ok(())
    };
    // SAFETY: the caller's promise.
    unsafe { on_disk(client, volume, open) }
}

#[unsafe(no_mangle)]
pub extern "C" fn forebay_files_close(files: Option<Box<Files>>) {
    // The parent's rings are not a child's to use.
    if let Some(inherited) = files.filter(|files| files.pid != std::process::id()) {
        std::mem::forget(inherited);
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn forebay_file_read(
    client: Option<&Session>,
    volume: *const c_char,
    file: Option<&RawFile>,
    offset: u64,
    bytes: *mut u8,
    len_bytes: usize,
) -> c_int {
    let read = |disk: Arc<HostVolume>| {
        let file = given("file", file)?;
        let object = Object { key: file.key.read()?, version: 0, size_bytes: file.size_bytes };
        let start = if len_bytes == 0 { std::ptr::dangling_mut() } else { bytes };
        // SAFETY: the caller's promise.
        let bytes = given(
            "bytes",
            (!start.is_null()).then(|| unsafe { std::slice::from_raw_parts_mut(start, len_bytes) }),
        )?;
        Ok(disk.read_object(object, offset, bytes).map_err(Error::from)?)
    };
    // SAFETY: the caller's promise.
    unsafe { on_disk(client, volume, read) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn forebay_file_write(
    client: Option<&Session>,
    volume: *const c_char,
    name: *const c_char,
    bytes: *const u8,
    len_bytes: usize,
    flags: u32,
) -> c_int {
    let write = |disk: Arc<HostVolume>| {
        // SAFETY: the caller's promise.
        let (name, bytes) = unsafe { (required("name", name)?, items("bytes", bytes, len_bytes)?) };
        let mut change = Change::begin(disk.clone(), erases(flags)?)?;
        disk.write_objects(&[(change.add(name, len_bytes as u64)?, 0, bytes)]).map_err(Error::from)?;
        Ok(change.commit()?)
    };
    // SAFETY: the caller's promise.
    unsafe { on_disk(client, volume, write) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn forebay_files_put(
    client: Option<&Session>,
    volume: *const c_char,
    path: *const c_char,
    name: *const c_char,
    flags: u32,
) -> c_int {
    let put = |disk: Arc<HostVolume>| {
        let path = given("path", (!path.is_null()).then_some(path))?;
        // SAFETY: the caller's promise.
        let (path, name) = unsafe { (CStr::from_ptr(path), text("name", name)?) };
        let import = Import::scan(OsStr::from_bytes(path.to_bytes()).as_ref(), name)?;
        let mut change = Change::begin(disk, erases(flags)?)?;
        import.write(&mut change, |_| Ok(()))?;
        Ok(change.commit()?)
    };
    // SAFETY: the caller's promise.
    unsafe { on_disk(client, volume, put) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn forebay_files_rename(
    client: Option<&Session>,
    volume: *const c_char,
    old_name: *const c_char,
    new_name: *const c_char,
) -> c_int {
    let rename = |disk: Arc<HostVolume>| {
        // SAFETY: the caller's promise.
        let [old, new] = unsafe { [required("old_name", old_name)?, required("new_name", new_name)?] };
        let mut change = Change::of_names(disk);
        change.rename(old, new)?;
        Ok(change.commit()?)
    };
    // SAFETY: the caller's promise.
    unsafe { on_disk(client, volume, rename) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn forebay_files_remove(
    client: Option<&Session>,
    volume: *const c_char,
    name: *const c_char,
) -> c_int {
    let remove = |disk: Arc<HostVolume>| {
        let mut change = Change::of_names(disk);
        // SAFETY: the caller's promise.
        change.remove(unsafe { required("name", name)? })?;
        Ok(change.commit()?)
    };
    // SAFETY: the caller's promise.
    unsafe { on_disk(client, volume, remove) }
}
