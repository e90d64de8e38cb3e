//! An I/O queue pair, with a buffer in huge pages for each command slot.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::io;
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::rc::Rc;

use crate::{Error, Namespace, bindings};

/// SPDK splits a command for a drive that moves less at a time, into at most this many and their parent.
const REQUESTS_PER_SLOT: usize = Queue::SLOT_BYTES / 8192 + 2;
/// NVM Command Set 1.0, "Write Zeroes command", Command Dword 12.
const DEALLOCATE: u32 = 1 << 25;

/// Reads and writes use the start of their slot's buffer.
#[derive(Clone, Copy, Debug)]
pub enum Command {
    Read { lba: u64, blocks: u32 },
    Write { lba: u64, blocks: u32, fua: bool },
    WriteZeroes { lba: u64, blocks: u32, deallocate: bool },
    Deallocate { lba: u64, blocks: u32 },
    Flush,
}

/// What SPDK's callback is given.
struct Tag {
    slot: usize,
    is_busy: Cell<bool>,
    /// Slots and their statuses. It has room for all.
    finished: Rc<RefCell<Vec<(usize, u16)>>>,
}

/// Making and dropping one block on admin commands.
pub struct Queue {
    namespace: Namespace,
    raw: NonNull<bindings::spdk_nvme_qpair>,
    buffers: NonNull<u8>,
    tags: ManuallyDrop<Vec<Tag>>,
}

// SAFETY: SPDK lets one thread at a time use a queue pair, and all clones of the `Rc` move together.
unsafe impl Send for Queue {}

impl Queue {
    // limit: queue.slots
    pub const SLOTS: usize = 128;
    // limit: queue.slot-bytes
    pub const SLOT_BYTES: usize = 64 << 10;

    pub fn new(namespace: &Namespace) -> Result<Self, Error> {
        namespace.check_status();
        if let Some(failure) = namespace.failure() {
            return Err(Error::GivenUp(failure.into()));
        }
        // SAFETY: an open namespace means that SPDK has started.
        let buffers = unsafe {
            bindings::spdk_dma_zmalloc(Self::SLOTS * Self::SLOT_BYTES, Self::SLOT_BYTES, ptr::null_mut())
        };
        let buffers = NonNull::new(buffers).ok_or(Error::NoHugePages)?;
        let mut options = bindings::spdk_nvme_io_qpair_opts::default();
        let size = size_of_val(&options);
        // SAFETY: the controller is attached, and `size` is that of `options`.
        let raw = unsafe {
            bindings::spdk_nvme_ctrlr_get_default_io_qpair_opts(namespace.controller(), &mut options, size);
            options.io_queue_requests = (Self::SLOTS * REQUESTS_PER_SLOT) as u32;
            // The doorbell is rung once for each `poll`.
            options.__bindgen_anon_1.delay_cmd_submit = true;
            bindings::spdk_nvme_ctrlr_alloc_io_qpair(namespace.controller(), &options, size)
        };
        let Some(raw) = NonNull::new(raw) else {
            // SAFETY: nothing has seen the buffers.
            unsafe { bindings::spdk_dma_free(buffers.as_ptr()) };
            return Err(Error::NoQueue);
        };
        let finished = Rc::new(RefCell::new(Vec::with_capacity(Self::SLOTS)));
        let tags =
            (0..Self::SLOTS).map(|slot| Tag { slot, is_busy: false.into(), finished: finished.clone() });
        Ok(Self {
            namespace: namespace.clone(),
            raw,
            buffers: buffers.cast(),
            tags: ManuallyDrop::new(tags.collect()),
        })
    }

    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// The buffer of a slot that has no command in flight.
    pub fn buffer(&mut self, slot: usize) -> &mut [u8] {
        assert!(!self.tags[slot].is_busy.get(), "the drive has the slot");
        // SAFETY: the slot's bytes are allocated and initialised, and the drive is not using them.
        unsafe {
            let start = self.buffers.add(slot * Self::SLOT_BYTES);
            std::slice::from_raw_parts_mut(start.as_ptr(), Self::SLOT_BYTES)
        }
    }

    /// Queues a command in a slot that has none. The next [`Self::poll`] hands it to the drive.
    pub fn submit(&mut self, slot: usize, command: Command) -> io::Result<()> {
        if let Command::Read { blocks, .. } | Command::Write { blocks, .. } = command {
            let format = self.namespace.format();
            let len_bytes = u64::from(blocks) * u64::from(format.block_bytes + format.metadata_bytes);
            assert!((1..=Self::SLOT_BYTES as u64).contains(&len_bytes), "the transfer must fit its slot");
        }
        let buffer = self.buffer(slot).as_mut_ptr().cast();
        let ns = self.namespace.raw();
        let queue = self.raw.as_ptr();
        let tag = &self.tags[slot];
        let done = Some(complete as _);
        let argument = ptr::from_ref(tag).cast_mut().cast();
        tag.is_busy.set(true);
        // SAFETY: the buffer and the tag stay untouched and allocated until `complete` has run; `drop`
        // leaks them otherwise. SPDK copies the range of a deallocation.
        let result = unsafe {
            match command {
                Command::Read { lba, blocks } => {
                    bindings::spdk_nvme_ns_cmd_read(ns, queue, buffer, lba, blocks, done, argument, 0)
                }
                Command::Write { lba, blocks, fua } => {
                    let flags = if fua { bindings::SPDK_NVME_IO_FLAGS_FORCE_UNIT_ACCESS } else { 0 };
                    bindings::spdk_nvme_ns_cmd_write(ns, queue, buffer, lba, blocks, done, argument, flags)
                }
                Command::WriteZeroes { lba, blocks, deallocate } => {
                    let flags = if deallocate { DEALLOCATE } else { 0 };
                    bindings::spdk_nvme_ns_cmd_write_zeroes(ns, queue, lba, blocks, done, argument, flags)
                }
                Command::Deallocate { lba, blocks } => {
                    let range = bindings::spdk_nvme_dsm_range {
                        starting_lba: lba,
                        length: blocks,
                        ..Default::default()
                    };
                    let kind = bindings::SPDK_NVME_DSM_ATTR_DEALLOCATE;
                    bindings::spdk_nvme_ns_cmd_dataset_management(ns, queue, kind, &range, 1, done, argument)
                }
                Command::Flush => bindings::spdk_nvme_ns_cmd_flush(ns, queue, done, argument),
            }
        };
        // A command that SPDK both refuses and completes is reported once, by `poll`.
        if result != 0 && tag.is_busy.replace(false) {
            return Err(io::Error::from_raw_os_error(-result));
        }
        Ok(())
    }

    /// Gives `finished` each slot whose command has completed, with its 15-bit NVMe status. An error
    /// means that the queue pair has failed.
    pub fn poll(&mut self, mut finished: impl FnMut(usize, u16)) -> io::Result<()> {
        // SAFETY: `&mut self` keeps other threads off the queue pair.
        let result = unsafe { bindings::spdk_nvme_qpair_process_completions(self.raw.as_ptr(), 0) };
        self.tags[0].finished.borrow_mut().drain(..).for_each(|(slot, status)| finished(slot, status));
        if result < 0 { Err(io::Error::from_raw_os_error(-result)) } else { Ok(()) }
    }
}

unsafe extern "C" fn complete(argument: *mut c_void, completion: *const bindings::spdk_nvme_cpl) {
    // SAFETY: `submit` passed a tag that is still alive, and SPDK calls this on the thread that is using
    // the queue, with a whole completion.
    let (tag, status) = unsafe { (&*argument.cast::<Tag>(), (*completion).__bindgen_anon_1.status_raw) };
    tag.is_busy.set(false);
    // Bit 0 is the phase tag.
    tag.finished.borrow_mut().push((tag.slot, status >> 1));
}

impl Drop for Queue {
    fn drop(&mut self) {
        if self.tags.iter().any(|tag| tag.is_busy.get()) {
            self.namespace.give_up("a queue was dropped with commands in flight");
        }
        self.namespace.check_status();
        if self.namespace.failure().is_none() {
            // SAFETY: nothing is in flight, and nothing uses these again.
            unsafe {
                bindings::spdk_nvme_ctrlr_free_io_qpair(self.raw.as_ptr());
                bindings::spdk_dma_free(self.buffers.as_ptr().cast());
                ManuallyDrop::drop(&mut self.tags);
            }
        }
    }
}
