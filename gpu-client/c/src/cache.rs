//! The functions for a cache of KV blocks.

use std::ffi::{c_char, c_int};
use std::sync::Arc;

use forebay_catalogue::{Identity, Key, Object};
use forebay_gpu_client::{Direction, Extent, Launcher, Stream, Volume, Work};

use crate::arguments::{given, items, required};
use crate::failure::{Failure, invalid, report};
use crate::key::RawKey;
use crate::session::Session;
use crate::store::erases;
use crate::{Out, giving};

pub struct Cache {
    blocks: forebay_catalogue::Cache,
    launcher: Arc<Launcher>,
    volume: Volume,
    pid: u32,
}

impl Cache {
    /// Skips the blocks that have no object.
    ///
    /// # Safety
    /// Kernels must be able to use a block's bytes at each address.
    unsafe fn transfer(
        &self,
        direction: Direction,
        objects: impl Iterator<Item = Option<Object>>,
        addresses: &[usize],
    ) -> Result<(), Failure> {
        if addresses.contains(&0) {
            return Err(invalid("a block's address is NULL"));
        }
        let extent = |(object, address): (Option<Object>, &usize)| {
            Some((object?, Extent { offset: 0, address: *address as u64, len_bytes: object?.size_bytes }))
        };
        let extents: Vec<_> = objects.zip(addresses).filter_map(extent).collect();
        let work = Work::Objects { extents: &extents };
        // SAFETY: the caller's promise, and the launch is waited for.
        unsafe { self.launcher.launch(Stream::default(), &self.volume, direction, work, &[], ())? }
            .result()?;
        Ok(self.launcher.check()?)
    }
}

fn with(cache: Option<&Cache>, call: impl FnOnce(&Cache) -> Result<(), Failure>) -> c_int {
    report(given("cache", cache).and_then(|cache| match cache.pid == std::process::id() {
        true => call(cache),
        false => Err(invalid("the cache belongs to the process that this one was forked from; attach anew")),
    }))
}

/// # Safety
/// As for [`RawKey::read_all`].
unsafe fn with_keys(
    cache: Option<&Cache>,
    (keys, count): (*const RawKey, usize),
    call: impl FnOnce(&Cache, &[Key]) -> Result<(), Failure>,
) -> c_int {
    // SAFETY: the caller's promise.
    with(cache, |cache| call(cache, &unsafe { RawKey::read_all(keys, count)? }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn forebay_cache_open(
    client: Option<&Session>,
    volume: *const c_char,
    model: *const c_char,
    layout: *const c_char,
    block_bytes: u64,
    flags: u32,
    cache: Out<Box<Cache>>,
) -> c_int {
    giving(client, cache, |session| {
        // SAFETY: the caller's promise.
        let [name, model, layout] =
            unsafe { [required("volume", volume)?, required("model", model)?, required("layout", layout)?] };
        let (launcher, volume) = session.stores.launcher(name)?;
        let identity = Identity::new(model, layout, block_bytes);
        let blocks = forebay_catalogue::Cache::open(session.stores.disk(name)?, &identity, erases(flags)?)?;
        Ok(Box::new(Cache { blocks, launcher, volume, pid: std::process::id() }))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn forebay_cache_close(cache: Option<Box<Cache>>) {
    // The parent's rings are not a child's to use.
    if let Some(inherited) = cache.filter(|cache| cache.pid != std::process::id()) {
        std::mem::forget(inherited);
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn forebay_cache_key(
    cache: Option<&Cache>,
    hash: *const u8,
    hash_bytes: usize,
    key: Out<RawKey>,
) -> c_int {
    with(cache, |cache| {
        // SAFETY: the caller's promise.
        given("key", key)?.write(cache.blocks.key(unsafe { items("hash", hash, hash_bytes)? }).into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn forebay_cache_lookup(
    cache: Option<&Cache>,
    keys: *const RawKey,
    count: usize,
    found: Out<usize>,
) -> c_int {
    let lookup = |cache: &Cache, keys: &[Key]| {
        given("found", found)?.write(cache.blocks.lookup(keys)?);
        Ok(())
    };
    // SAFETY: the caller's promise.
    unsafe { with_keys(cache, (keys, count), lookup) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn forebay_cache_put(
    cache: Option<&Cache>,
    keys: *const RawKey,
    blocks: *const usize,
    count: usize,
) -> c_int {
    let put = |cache: &Cache, keys: &[Key]| {
        // SAFETY: the caller's promise.
        let addresses = unsafe { items("blocks", blocks, count)? };
        let put = cache.blocks.put(keys)?;
        // SAFETY: as above.
        unsafe { cache.transfer(Direction::Write, put.drafts().iter().copied(), addresses)? };
        Ok(put.publish()?)
    };
    // SAFETY: the caller's promise.
    unsafe { with_keys(cache, (keys, count), put) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn forebay_cache_get(
    cache: Option<&Cache>,
    keys: *const RawKey,
    blocks: *const usize,
    count: usize,
) -> c_int {
    let get = |cache: &Cache, keys: &[Key]| {
        let get = cache.blocks.get(keys)?;
        // SAFETY: the caller's promise.
        unsafe {
            cache.transfer(
                Direction::Read,
                get.objects().iter().copied().map(Some),
                items("blocks", blocks, count)?,
            )
        }
    };
    // SAFETY: the caller's promise.
    unsafe { with_keys(cache, (keys, count), get) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn forebay_cache_pin(
    cache: Option<&Cache>,
    keys: *const RawKey,
    count: usize,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { with_keys(cache, (keys, count), |cache, keys| Ok(cache.blocks.pin(keys)?)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn forebay_cache_unpin(
    cache: Option<&Cache>,
    keys: *const RawKey,
    count: usize,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { with_keys(cache, (keys, count), |cache, keys| Ok(cache.blocks.unpin(keys)?)) }
}

#[unsafe(no_mangle)]
pub extern "C" fn forebay_cache_clear(cache: Option<&Cache>) -> c_int {
    with(cache, |cache| Ok(cache.blocks.clear()?))
}
