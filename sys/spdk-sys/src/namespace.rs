//! An attached controller and its namespaces. Any thread may use them.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::ptr::{self, NonNull};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use crate::{Error, bindings, environment};

/// The controllers by PCI address. SPDK attaches and detaches for one thread at a time, under this lock.
static ATTACHED: Mutex<BTreeMap<String, Weak<Controller>>> = Mutex::new(BTreeMap::new());

struct Controller {
    pci: String,
    raw: NonNull<bindings::spdk_nvme_ctrlr>,
    failure: OnceLock<String>,
}

// SAFETY: SPDK locks a controller in the calls that we make on it.
unsafe impl Send for Controller {}
// SAFETY: as above.
unsafe impl Sync for Controller {}

impl Controller {
    fn attach(pci: &str) -> Result<Arc<Self>, Error> {
        let mut attached = ATTACHED.lock();
        if let Some(known) = attached.get(pci) {
            // Otherwise its last user is about to detach it.
            return known.upgrade().ok_or(Error::Attach);
        }
        environment::prepare(pci)?;
        let text = CString::new(format!("trtype:PCIe traddr:{pci}")).map_err(|_| Error::NoDevice)?;
        let mut id = bindings::spdk_nvme_transport_id::default();
        // SAFETY: SPDK has started, and keeps neither pointer.
        let raw = unsafe {
            if bindings::spdk_nvme_transport_id_parse(&mut id, text.as_ptr()) != 0 {
                return Err(Error::NoDevice);
            }
            bindings::spdk_nvme_connect(&id, ptr::null(), 0)
        };
        // DPDK leaves vfio's descriptors to be inherited, and a key command's agent would then keep the
        // drive. SAFETY: it only sets a flag that all our other descriptors have. Kernels before 5.11 refuse
        // it.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
        let raw = NonNull::new(raw).ok_or(Error::Attach)?;
        let controller = Arc::new(Self { pci: pci.into(), raw, failure: OnceLock::new() });
        attached.insert(pci.into(), Arc::downgrade(&controller));
        Ok(controller)
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        let mut attached = ATTACHED.lock();
        // SAFETY: every namespace and queue holds the controller, so none is left.
        unsafe { bindings::spdk_nvme_detach(self.raw.as_ptr()) };
        attached.remove(&self.pci);
    }
}

/// What a namespace says of itself when it is opened.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub blocks: u64,
    pub block_bytes: u32,
    /// Per block.
    pub metadata_bytes: u32,
    pub max_transfer_bytes: u32,
    pub has_write_cache: bool,
    pub can_write_zeroes: bool,
    pub can_deallocate: bool,
}

/// Those that a namespace lacks are zeros.
#[derive(Clone, Copy, Debug)]
pub struct Identifiers {
    pub uuid: [u8; 16],
    pub nguid: [u8; 16],
    pub eui64: [u8; 8],
}

/// Dropping the last namespace and queue of a controller shuts it down, which blocks.
#[derive(Clone)]
pub struct Namespace {
    controller: Arc<Controller>,
    raw: NonNull<bindings::spdk_nvme_ns>,
    format: Format,
}

// SAFETY: the namespace lives as long as its controller, and commands only read it.
unsafe impl Send for Namespace {}
// SAFETY: as above.
unsafe impl Sync for Namespace {}

impl Namespace {
    /// `pci` is spelled as in sysfs: `0000:01:00.0`. Namespaces of one drive share its controller.
    pub fn open(pci: &str, nsid: u32) -> Result<Self, Error> {
        let controller = Controller::attach(pci)?;
        // SAFETY: the controller is attached, and SPDK checks the NSID.
        let raw = unsafe {
            NonNull::new(bindings::spdk_nvme_ctrlr_get_ns(controller.raw.as_ptr(), nsid))
                .filter(|raw| bindings::spdk_nvme_ns_is_active(raw.as_ptr()))
        };
        let raw = raw.ok_or(Error::NoNamespace(nsid))?;
        // SAFETY: these read fields of an active namespace.
        let format = unsafe {
            let flags = bindings::spdk_nvme_ns_get_flags(raw.as_ptr());
            Format {
                blocks: bindings::spdk_nvme_ns_get_num_sectors(raw.as_ptr()),
                block_bytes: bindings::spdk_nvme_ns_get_sector_size(raw.as_ptr()),
                metadata_bytes: bindings::spdk_nvme_ns_get_md_size(raw.as_ptr()),
                max_transfer_bytes: bindings::spdk_nvme_ns_get_max_io_xfer_size(raw.as_ptr()),
                has_write_cache: flags & bindings::SPDK_NVME_NS_FLUSH_SUPPORTED != 0,
                can_write_zeroes: flags & bindings::SPDK_NVME_NS_WRITE_ZEROES_SUPPORTED != 0,
                can_deallocate: flags & bindings::SPDK_NVME_NS_DEALLOCATE_SUPPORTED != 0,
            }
        };
        Ok(Self { controller, raw, format })
    }

    pub fn format(&self) -> Format {
        self.format
    }

    pub fn identifiers(&self) -> Identifiers {
        // Offsets in the Identify Namespace data.
        const NGUID: usize = 104;
        const EUI64: usize = 120;
        // SAFETY: SPDK keeps an active namespace's 4 KiB of Identify data, and its 16-byte UUID if it has
        // one.
        unsafe {
            let data = bindings::spdk_nvme_ns_get_data(self.raw()).cast::<u8>();
            let uuid = bindings::spdk_nvme_ns_get_uuid(self.raw()).cast::<[u8; 16]>();
            Identifiers {
                uuid: uuid.as_ref().copied().unwrap_or_default(),
                nguid: data.add(NGUID).cast::<[u8; 16]>().read(),
                eui64: data.add(EUI64).cast::<[u8; 8]>().read(),
            }
        }
    }

    /// Gives up on a controller that shows Controller Fatal Status. One that is gone reads as all ones.
    pub fn check_status(&self) {
        const FATAL: u32 = 1 << 1;
        // SAFETY: one read of a register of an attached controller, which any bits are valid for.
        if unsafe { bindings::spdk_nvme_ctrlr_get_regs_csts(self.controller()).raw } & FATAL != 0 {
            self.give_up("the controller reports a fatal error, or is gone");
        }
    }

    /// Marks the whole controller as dead. SPDK would wait on it for ever, and it may still touch its
    /// buffers, so it and its queues are kept until the process ends.
    pub fn give_up(&self, reason: &str) {
        if self
            .controller
            .failure
            .set(format!("{reason}; restart the service, which resets the drive"))
            .is_ok()
        {
            std::mem::forget(self.controller.clone());
        }
    }

    /// The reason that [`Self::give_up`] was first given, on any namespace of the controller.
    pub fn failure(&self) -> Option<&str> {
        self.controller.failure.get().map(String::as_str)
    }

    pub(crate) fn controller(&self) -> *mut bindings::spdk_nvme_ctrlr {
        self.controller.raw.as_ptr()
    }

    pub(crate) fn raw(&self) -> *mut bindings::spdk_nvme_ns {
        self.raw.as_ptr()
    }
}
