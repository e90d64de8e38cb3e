//! NVMe-oF addresses as people write them: where a target listens, and one path to a remote namespace.
//!
//! The document, the target and the initiator share these types, so an address that one accepts suits all.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};
use std::str::FromStr;

use forebay_nvme::ALL_NAMESPACES;
use forebay_nvme::fabrics::{DISCOVERY_NQN, MAX_NQN_BYTES};

// limit: document.host-bytes
const MAX_HOST_BYTES: usize = 253;
/// The IANA port of NVMe over Fabrics.
const DEFAULT_PORT: u16 = 4420;
const PATH_FORM: &str = "a path looks like nvme+tcp://HOST:PORT/NQN/NSID, or the same with nvme+rdma";

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AddressError {
    #[error("a listener looks like nvme+tcp://HOST:PORT or nvme+rdma://HOST:PORT")]
    NotAnEndpoint,
    #[error("{PATH_FORM}")]
    NotAPath,
    #[error("a host's name has at most {MAX_HOST_BYTES} bytes")]
    LongHost,
    #[error("{0:?} is not a host name, an IPv4 address or an [IPv6] address")]
    BadHost(String),
    #[error("the port must be a number from 0 to 65535")]
    BadPort,
    #[error("a target's port cannot be 0")]
    ZeroPort,
    #[error("{PATH_FORM}, with an NSID of 1 or more")]
    BadNsid,
    #[error("an NQN is at most {MAX_NQN_BYTES} bytes long")]
    LongNqn,
    #[error("{0:?} is not an NQN, which looks like nqn.2020-01.com.example:name")]
    BadNqn(String),
    #[error("this NQN is reserved for discovery")]
    DiscoveryNqn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Transport {
    Tcp,
    Rdma,
}

impl Transport {
    pub const ALL: [Self; 2] = [Self::Tcp, Self::Rdma];

    fn scheme(self) -> &'static str {
        match self {
            Self::Tcp => "nvme+tcp://",
            Self::Rdma => "nvme+rdma://",
        }
    }

    /// The transport that `url` names, and what follows its scheme.
    pub fn split(url: &str) -> Option<(Self, &str)> {
        Self::ALL.into_iter().find_map(|it| Some((it, strip_scheme(url, it.scheme())?)))
    }
}

/// `nvme+tcp://HOST:PORT`, or the same with `nvme+rdma`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub transport: Transport,
    /// A name in lower case, or an IP address without brackets.
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    fn from_authority(transport: Transport, authority: &str) -> Result<Self, AddressError> {
        let (host, port) = match authority.rsplit_once(':') {
            Some((host, port)) if !authority.ends_with(']') => (host, port.parse().ok()),
            _ => (authority, Some(DEFAULT_PORT)),
        };
        if host.len() > MAX_HOST_BYTES {
            return Err(AddressError::LongHost);
        }
        let is_name = !host.is_empty()
            && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
        let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let host = match bracketed.map(Ipv6Addr::from_str) {
            Some(Ok(address)) => address.to_string(),
            None if is_name => host.to_ascii_lowercase(),
            _ => return Err(AddressError::BadHost(host.into())),
        };
        Ok(Self { transport, host, port: port.ok_or(AddressError::BadPort)? })
    }

    /// `HOST:PORT`, with brackets around an IPv6 address.
    pub fn authority(&self) -> String {
        let Self { host, port, .. } = self;
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }
}

impl FromStr for Endpoint {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let (transport, authority) = Transport::split(text).ok_or(AddressError::NotAnEndpoint)?;
        Self::from_authority(transport, authority.trim_end_matches('/'))
    }
}

/// On NVMe/TCP.
impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        Self { transport: Transport::Tcp, host: address.ip().to_string(), port: address.port() }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.transport.scheme(), self.authority())
    }
}

/// One route to a remote namespace: `nvme+tcp://HOST:PORT/NQN/NSID`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PathAddress {
    pub endpoint: Endpoint,
    pub nqn: String,
    pub nsid: u32,
}

impl FromStr for PathAddress {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let (transport, rest) = Transport::split(text).ok_or(AddressError::NotAPath)?;
        let (authority, rest) = rest.split_once('/').ok_or(AddressError::NotAPath)?;
        let (nqn, nsid) = rest.trim_end_matches('/').rsplit_once('/').ok_or(AddressError::NotAPath)?;
        let endpoint = Endpoint::from_authority(transport, authority)?;
        if endpoint.port == 0 {
            return Err(AddressError::ZeroPort);
        }
        check_nqn(nqn)?;
        Ok(Self { endpoint, nqn: nqn.into(), nsid: parse_nsid(nsid).ok_or(AddressError::BadNsid)? })
    }
}

impl fmt::Display for PathAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.endpoint, self.nqn, self.nsid)
    }
}

/// The ID of one namespace, so neither 0 nor the broadcast value.
pub fn parse_nsid(text: &str) -> Option<u32> {
    text.parse().ok().filter(|nsid| (1..ALL_NAMESPACES).contains(nsid))
}

/// Checks the form of NVMe Base 2.0, "NVMe Qualified Names", for a host or an I/O subsystem.
pub fn check_nqn(nqn: &str) -> Result<(), AddressError> {
    let is_dated = match nqn.strip_prefix("nqn.").map(str::as_bytes) {
        Some([a, b, c, d, b'-', e, f, b'.', _, ..]) => [a, b, c, d, e, f].into_iter().all(u8::is_ascii_digit),
        _ => false,
    };
    if nqn.len() > MAX_NQN_BYTES {
        Err(AddressError::LongNqn)
    } else if !is_dated || nqn.contains(|c: char| c.is_whitespace() || c.is_control()) {
        Err(AddressError::BadNqn(nqn.into()))
    } else if nqn == DISCOVERY_NQN {
        Err(AddressError::DiscoveryNqn)
    } else {
        Ok(())
    }
}

/// What follows `scheme`, which may be written in any case.
pub fn strip_scheme<'a>(text: &'a str, scheme: &str) -> Option<&'a str> {
    let (head, rest) = text.split_at_checked(scheme.len())?;
    head.eq_ignore_ascii_case(scheme).then_some(rest.trim_start())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_print_as_they_were_written() {
        for host in ["tcp://10.0.0.1", "rdma://[fd00::1]", "tcp://array.example.com"] {
            let text = format!("nvme+{host}:4420/nqn.2020-01.com.example:a/b/7");
            let path: PathAddress = text.parse().unwrap();
            assert_eq!((path.nqn.as_str(), path.nsid), ("nqn.2020-01.com.example:a/b", 7));
            assert_eq!(path.to_string(), text);
        }
    }

    #[test]
    fn a_bad_path_is_refused_with_its_cause() {
        for (text, cause) in [
            ("tcp://a:1/NQN/1", AddressError::NotAPath),
            ("nvme+tcp://a:1/NQN", AddressError::NotAPath),
            ("nvme+tcp://a:70000/NQN/1", AddressError::BadPort),
            ("nvme+tcp://a:0/NQN/1", AddressError::ZeroPort),
            ("nvme+tcp://::1:4420/NQN/1", AddressError::BadHost("::1".into())),
            ("nvme+tcp://a:1//1", AddressError::BadNqn(String::new())),
            ("nvme+tcp://a:1/NQN/0", AddressError::BadNsid),
        ] {
            assert_eq!(text.replace("NQN", "nqn.2020-01.a:b").parse::<PathAddress>(), Err(cause));
        }
    }
}
