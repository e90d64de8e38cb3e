//! What RDMA devices this machine has.

use std::ffi::{CStr, c_char};
use std::path::PathBuf;
use std::{io, mem};

use crate::bindings::*;
use crate::error::{check, created};
use crate::{Error, library};

#[derive(Debug)]
pub struct DeviceInfo {
    /// Such as `mlx5_0`.
    pub name: String,
    /// Its folder in `/sys/class/infiniband`.
    pub sysfs_path: PathBuf,
    /// An error if this process cannot open the device.
    pub ports: Result<Vec<PortInfo>, Error>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortInfo {
    pub number: u8,
    pub state: PortState,
    pub link_layer: LinkLayer,
    pub mtu_bytes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortState {
    Down,
    /// The link is up, and no subnet manager has activated it.
    Initializing,
    Active,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkLayer {
    InfiniBand,
    Ethernet,
}

/// The list is empty where rdma-core is installed and finds nothing.
pub fn devices() -> Result<Vec<DeviceInfo>, Error> {
    let library = library::load()?;
    let mut count = 0;
    // SAFETY: `count` is writable.
    let list = match created("list RDMA devices", unsafe { library.ibv_get_device_list(&mut count) }) {
        Err(Error::Call { cause, .. }) if cause.kind() == io::ErrorKind::Unsupported => return Ok(Vec::new()),
        list => list?,
    };
    // SAFETY: the list holds `count` devices, which stay valid until it is freed.
    unsafe {
        let devices = (0..count as usize).map(|index| {
            let device = list.add(index).read();
            DeviceInfo {
                name: text(&(*device).name),
                sysfs_path: text(&(*device).ibdev_path).into(),
                ports: created("open the RDMA device", library.ibv_open_device(device)).and_then(|context| {
                    let ports = ports(library, context.as_ptr());
                    library.ibv_close_device(context.as_ptr());
                    ports
                }),
            }
        });
        let devices = devices.collect();
        library.ibv_free_device_list(list.as_ptr());
        Ok(devices)
    }
}

pub(crate) fn text(field: &[c_char]) -> String {
    let bytes: Vec<u8> = field.iter().map(|letter| letter.to_ne_bytes()[0]).collect();
    CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into_owned()
}

/// # Safety
/// `context` must be open.
pub(crate) unsafe fn attributes(
    library: &Library,
    context: *mut ibv_context,
) -> Result<ibv_device_attr, Error> {
    // SAFETY: the structure is all integers, and the caller vouches for the context.
    unsafe {
        let mut attributes = mem::zeroed();
        check("query the RDMA device", library.ibv_query_device(context, &mut attributes))?;
        Ok(attributes)
    }
}

/// # Safety
/// `context` must be open.
unsafe fn ports(library: &Library, context: *mut ibv_context) -> Result<Vec<PortInfo>, Error> {
    // SAFETY: the caller's promise.
    let count = unsafe { attributes(library, context) }?.phys_port_cnt;
    // SAFETY: as above.
    (1..=count).map(|number| unsafe { port(library, context, number) }).collect()
}

/// # Safety
/// `context` must be open.
pub(crate) unsafe fn port(
    library: &Library,
    context: *mut ibv_context,
    number: u8,
) -> Result<PortInfo, Error> {
    // SAFETY: the structure is all integers.
    let mut port: ibv_port_attr = unsafe { mem::zeroed() };
    // SAFETY: the exported function fills in the older, shorter form of the structure.
    check("query an RDMA port", unsafe { library.ibv_query_port(context, number, (&raw mut port).cast()) })?;
    let state = match port.state {
        IBV_PORT_ACTIVE | IBV_PORT_ACTIVE_DEFER => PortState::Active,
        IBV_PORT_INIT | IBV_PORT_ARMED => PortState::Initializing,
        _ => PortState::Down,
    };
    let link_layer = match port.link_layer.into() {
        IBV_LINK_LAYER_ETHERNET => LinkLayer::Ethernet,
        _ => LinkLayer::InfiniBand,
    };
    Ok(PortInfo { number, state, link_layer, mtu_bytes: 128 << port.active_mtu.min(IBV_MTU_4096) })
}
