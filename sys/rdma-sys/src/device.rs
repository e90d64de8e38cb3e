//! Open devices and their protection domains.

use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::bindings::*;
use crate::error::created;
use crate::{Error, inventory, library};

const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceLimits {
    /// The most work requests in one queue of a pair.
    pub queue_depth: u32,
    pub completion_entries: u32,
    /// Whether it has memory windows that are bound to one queue pair (type 2).
    pub windows: bool,
    /// Whether it keeps a peer within a window's range. Soft-RoCE checks only that of the region beneath.
    pub windows_are_bounded: bool,
}

/// The connection manager's list of open devices. Holding it keeps them open, even one that is unplugged.
struct OpenList(NonNull<*mut ibv_context>);

impl Drop for OpenList {
    fn drop(&mut self) {
        // SAFETY: `rdma_get_devices` made the list, and everything made from the device holds us.
        unsafe { library::loaded().rdma_free_devices(self.0.as_ptr()) };
    }
}

/// The device that an [`crate::Endpoint`] runs on.
pub struct Device {
    pub(crate) context: NonNull<ibv_context>,
    pub(crate) is_soft_roce: bool,
    name: String,
    limits: DeviceLimits,
    shared_domain: Mutex<Weak<ProtectionDomain>>,
    _open: OpenList,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    /// # Safety
    /// `context` must be that of a live connection identifier.
    pub(crate) unsafe fn of(context: NonNull<ibv_context>) -> Result<Arc<Self>, Error> {
        static KNOWN: Mutex<Vec<Weak<Device>>> = Mutex::new(Vec::new());
        let mut known = KNOWN.lock();
        known.retain(|device| device.strong_count() > 0);
        if let Some(device) = known.iter().filter_map(Weak::upgrade).find(|device| device.context == context)
        {
            return Ok(device);
        }
        let library = library::loaded();
        // SAFETY: the count is optional.
        let list = unsafe { library.rdma_get_devices(std::ptr::null_mut()) };
        let open = OpenList(created("open RDMA devices", list)?);
        // SAFETY: the list ends with a null pointer, and nothing is read beyond it.
        let mut listed = (0..).map_while(|index| NonNull::new(unsafe { open.0.add(index).read() }));
        if !listed.any(|listed| listed == context) {
            return Err(Error::NoDevice);
        }
        // SAFETY: the context is open, and points to its device.
        let attributes = unsafe { inventory::attributes(library, context.as_ptr())? };
        // SAFETY: as above.
        let name = inventory::text(unsafe { &(*(*context.as_ptr()).device).name });
        let type_2 = IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
        // SAFETY: as above.
        let has_verb = unsafe { (*context.as_ptr()).ops.alloc_mw.is_some() };
        let is_soft_roce = attributes.vendor_id == SOFT_ROCE_VENDOR;
        let limits = DeviceLimits {
            queue_depth: attributes.max_qp_wr.max(0) as u32,
            completion_entries: attributes.max_cqe.max(0) as u32,
            windows: has_verb && attributes.device_cap_flags & type_2 != 0,
            windows_are_bounded: !is_soft_roce,
        };
        let device = Arc::new(Self {
            context,
            is_soft_roce,
            name,
            limits,
            shared_domain: Mutex::default(),
            _open: open,
        });
        known.push(Arc::downgrade(&device));
        Ok(device)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn limits(&self) -> DeviceLimits {
        self.limits
    }

    /// One domain for the whole process, so that its connections can share registrations. Every peer could
    /// reach a region with remote access in it, so it refuses those.
    pub fn shared_domain(self: &Arc<Self>) -> Result<Arc<ProtectionDomain>, Error> {
        let mut shared = self.shared_domain.lock();
        if let Some(domain) = shared.upgrade() {
            return Ok(domain);
        }
        let domain = ProtectionDomain::allocate(self, true)?;
        *shared = Arc::downgrade(&domain);
        Ok(domain)
    }
}

/// The queue pairs and regions that may be used together.
pub struct ProtectionDomain {
    pub(crate) raw: NonNull<ibv_pd>,
    pub(crate) shared: bool,
    device: Arc<Device>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for ProtectionDomain {}
// SAFETY: as above.
unsafe impl Sync for ProtectionDomain {}

impl ProtectionDomain {
    pub fn new(device: &Arc<Device>) -> Result<Arc<Self>, Error> {
        Self::allocate(device, false)
    }

    fn allocate(device: &Arc<Device>, shared: bool) -> Result<Arc<Self>, Error> {
        // SAFETY: `device` keeps the context open.
        let raw = unsafe { library::loaded().ibv_alloc_pd(device.context.as_ptr()) };
        Ok(Arc::new(Self { raw: created("make a protection domain", raw)?, shared, device: device.clone() }))
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        // SAFETY: everything in the domain holds it, so it is empty.
        unsafe { library::loaded().ibv_dealloc_pd(self.raw.as_ptr()) };
    }
}
