//! Lets a controller reach exactly the bytes of one command, in one direction, until it completes.
//!
//! A memory window does that without a system call. Where windows cannot be trusted to, each buffer is
//! registered by itself, in a protection domain that no other connection has.

use std::rc::Rc;
use std::sync::Arc;

use forebay_block::IoBuf;
use forebay_nvme::rdma::KeyedSgl;
use forebay_nvme::{Sgl, SglKind};
use forebay_rdma::PoolKeys;
use forebay_rdma_sys::{AccessFlags, Device, Local, MemoryRegion, MemoryWindow, ProtectionDomain};

use super::pair::Step;
use crate::transport::Error;

/// `on` or `off` overrides the choice.
const WINDOWS_VARIABLE: &str = "FOREBAY_RDMA_WINDOWS";

enum Exposure {
    /// Making a window is a firmware command that holds the reactor up, so a slot gets one at its first use.
    Window {
        window: Option<Rc<MemoryWindow>>,
        is_open: bool,
    },
    Region(Option<MemoryRegion>),
}

/// One exposure for each slot of a queue. Dropping it ends them all.
pub(super) struct Exposures {
    pub domain: Arc<ProtectionDomain>,
    by_slot: Vec<Exposure>,
}

impl Exposures {
    pub fn new(device: &Arc<Device>, slots: usize) -> Result<Self, Error> {
        let uses_windows = match std::env::var_os(WINDOWS_VARIABLE) {
            None => device.limits().windows && device.limits().windows_are_bounded,
            Some(choice) if choice == "on" || choice == "off" => choice == "on",
            Some(_) => {
                return Err(std::io::Error::other(format!("{WINDOWS_VARIABLE} must be on or off")).into());
            }
        };
        let domain = if uses_windows { device.shared_domain() } else { ProtectionDomain::new(device) }?;
        let closed = |_| match uses_windows {
            true => Exposure::Window { window: None, is_open: false },
            false => Exposure::Region(None),
        };
        Ok(Self { by_slot: (0..slots).map(closed).collect(), domain })
    }

    /// Gives the command's data pointer, and a step that must go before the command.
    ///
    /// # Safety
    /// The bytes of `buf` must stay allocated and untouched until the exposure has ended.
    pub unsafe fn open(
        &mut self,
        slot: usize,
        buf: &IoBuf,
        access: AccessFlags,
        keys: &PoolKeys,
    ) -> Result<(Sgl, Option<Step>), Error> {
        let range = Local::unregistered(buf);
        let pointer = |kind, key| KeyedSgl::new(kind, range.address, range.len_bytes, key).into();
        match &mut self.by_slot[slot] {
            Exposure::Window { window, is_open } => {
                let window = match window {
                    Some(window) => window,
                    None => window.insert(Rc::new(MemoryWindow::new(&self.domain)?)),
                };
                let bind = Step::Bind { window: window.clone(), region: keys.region(buf)?, range, access };
                window.advance_key();
                *is_open = true;
                Ok((pointer(SglKind::KEYED_INVALIDATE, window.rkey()), Some(bind)))
            }
            Exposure::Region(place) => {
                // SAFETY: the caller's promise.
                let region =
                    unsafe { MemoryRegion::register(&self.domain, range.address, buf.len(), access) }?;
                Ok((pointer(SglKind::KEYED, place.insert(region).rkey()), None))
            }
        }
    }

    /// Ends the exposure of a command that has completed: at once, or when the step that this gives is over.
    pub fn close(&mut self, slot: usize, invalidated: Option<u32>) -> Result<Option<Step>, Error> {
        let open_key = match &mut self.by_slot[slot] {
            Exposure::Window { window, is_open } => {
                window.as_ref().filter(|_| std::mem::take(is_open)).map(|window| window.rkey())
            }
            Exposure::Region(place) => {
                *place = None;
                None
            }
        };
        match invalidated {
            None => Ok(open_key.map(|rkey| Step::Invalidate { rkey })),
            Some(_) if invalidated == open_key => Ok(None),
            Some(_) => Err(Error::Protocol("a response that invalidates another command's key")),
        }
    }
}
