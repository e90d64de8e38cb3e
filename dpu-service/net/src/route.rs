//! How an outgoing connection leaves this machine.

use std::ffi::CStr;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::str::FromStr;
use std::{fmt, io, ptr};

use rustix::net::{SocketAddrAny, sockopt};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Route {
    /// The IP traffic class: the DSCP times four.
    pub tos: Option<u8>,
    /// By default the routing table chooses.
    pub interface: Option<Interface>,
}

impl Route {
    pub const DEFAULT: Self = Self { tos: None, interface: None };

    pub(crate) fn apply(self, socket: BorrowedFd<'_>, peer: SocketAddr) -> io::Result<()> {
        match self.tos {
            Some(tos) if peer.is_ipv4() => sockopt::set_ip_tos(socket, tos)?,
            Some(tos) => sockopt::set_ipv6_tclass(socket, tos.into())?,
            None => {}
        }
        let Some(interface) = self.interface else { return Ok(()) };
        let fd = socket.as_raw_fd();
        let name = interface.0.as_ptr().cast();
        let len = interface.0.len() as u32;
        // SAFETY: the name has the length given.
        if unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_BINDTODEVICE, name, len) } == 0 {
            return Ok(());
        }
        let cause = io::Error::last_os_error();
        Err(io::Error::new(cause.kind(), format!("cannot use the interface {interface}: {cause}")))
    }
}

/// The name of a network interface, padded with zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interface([u8; libc::IFNAMSIZ]);

impl Interface {
    fn name(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.0).expect("a name is shorter than its field")
    }

    /// The interface's address that has the longest prefix in common with `peer`, with port 0.
    pub fn source_for(&self, peer: SocketAddr) -> io::Result<SocketAddr> {
        let distance = |ours: &SocketAddr| match (ours, peer) {
            (SocketAddr::V4(ours), SocketAddr::V4(peer)) => {
                Some((ours.ip().to_bits() ^ peer.ip().to_bits()).into())
            }
            (SocketAddr::V6(ours), SocketAddr::V6(peer)) => Some(ours.ip().to_bits() ^ peer.ip().to_bits()),
            _ => None,
        };
        let nearest = self.addresses()?.into_iter().filter_map(|ours| Some((distance(&ours)?, ours))).min();
        nearest.map(|(_, ours)| ours).ok_or_else(|| {
            let version = if peer.is_ipv4() { 4 } else { 6 };
            let cause = format!("there is no interface {self} with an IPv{version} address");
            io::Error::new(io::ErrorKind::AddrNotAvailable, cause)
        })
    }

    fn addresses(&self) -> io::Result<Vec<SocketAddr>> {
        let mut list = ptr::null_mut();
        let mut addresses = Vec::new();
        // SAFETY: the list's entries, names and addresses are valid until it is freed, and an address is as
        // long as its family says.
        unsafe {
            if libc::getifaddrs(&mut list) != 0 {
                return Err(io::Error::last_os_error());
            }
            for entry in std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()) {
                let len = match entry.ifa_addr.as_ref().map(|address| address.sa_family.into()) {
                    _ if CStr::from_ptr(entry.ifa_name) != self.name() => continue,
                    Some(libc::AF_INET) => size_of::<libc::sockaddr_in>(),
                    Some(libc::AF_INET6) => size_of::<libc::sockaddr_in6>(),
                    _ => continue,
                };
                addresses
                    .extend(SocketAddr::try_from(SocketAddrAny::read(entry.ifa_addr.cast(), len as u32)));
            }
            libc::freeifaddrs(list);
        }
        Ok(addresses)
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("an interface's name has 1 to 15 characters, and no space, / or :")]
pub struct BadInterface;

impl FromStr for Interface {
    type Err = BadInterface;

    fn from_str(text: &str) -> Result<Self, BadInterface> {
        let mut name = [0; libc::IFNAMSIZ];
        let is_plain = text.bytes().all(|byte| byte.is_ascii_graphic() && !b"/:".contains(&byte));
        if !is_plain || !(1..name.len()).contains(&text.len()) {
            return Err(BadInterface);
        }
        name[..text.len()].copy_from_slice(text.as_bytes());
        Ok(Self(name))
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name().to_string_lossy())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_gives_its_address_or_is_named_in_the_error() {
        let source =
            |name: &str| name.parse::<Interface>().unwrap().source_for(([127, 0, 0, 9], 4420).into());
        assert_eq!(source("lo").unwrap(), ([127, 0, 0, 1], 0).into());
        assert!(source("absent0").unwrap_err().to_string().contains("no interface absent0 with an IPv4"));
    }

    #[test]
    fn a_name_that_linux_would_refuse_is_refused() {
        for name in ["", "sixteen-letters!", "a b", "a/b", "a\0"] {
            assert!(name.parse::<Interface>().is_err(), "{name:?}");
        }
    }
}
