//! Where targets listen, and where a remote namespace is.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};
use std::str::FromStr;

use forebay_nvme::ALL_NAMESPACES;
use forebay_nvme::fabrics::MAX_NQN_BYTES;

use crate::Transport;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("bad address {text:?}: {cause}")]
pub struct AddressError {
    text: String,
    cause: &'static str,
}

/// `nvme+tcp://HOST:PORT`, or the same with `nvme+rdma`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub transport: Transport,
    /// A name, or an IP address without brackets.
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    fn parse(transport: Transport, authority: &str) -> Result<Self, &'static str> {
        let (host, port) = authority.rsplit_once(':').ok_or("it needs a host and a port")?;
        let port = port.parse().map_err(|_| "the port must be a number from 0 to 65535")?;
        let is_name = (1..=253).contains(&host.len())
            && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
        match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).map(Ipv6Addr::from_str) {
            Some(Ok(ip)) => Ok(Self { transport, host: ip.to_string(), port }),
            None if is_name => Ok(Self { transport, host: host.into(), port }),
            _ => Err("the host must be a name, an IPv4 address or an [IPv6] address"),
        }
    }
}

fn parse_url<T>(
    text: &str,
    parse: impl FnOnce(Transport, &str) -> Result<T, &'static str>,
) -> Result<T, AddressError> {
    let rest = Transport::ALL.into_iter().find_map(|it| Some((it, text.strip_prefix(it.scheme())?)));
    rest.ok_or("it must start with nvme+tcp:// or nvme+rdma://")
        .and_then(|(transport, rest)| parse(transport, rest))
        .map_err(|cause| AddressError { text: text.into(), cause })
}

impl FromStr for Endpoint {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        parse_url(text, Self::parse)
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
        let (Self { host, port, .. }, scheme) = (self, self.transport.scheme());
        if host.contains(':') {
            write!(f, "{scheme}[{host}]:{port}")
        } else {
            write!(f, "{scheme}{host}:{port}")
        }
    }
}

/// `nvme+tcp://HOST:PORT/NQN/NSID`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PathAddress {
    pub endpoint: Endpoint,
    pub nqn: String,
    pub nsid: u32,
}

pub(crate) fn is_nqn(text: &str) -> bool {
    (1..=MAX_NQN_BYTES).contains(&text.len()) && !text.chars().any(|c| c.is_control() || c.is_whitespace())
}

impl FromStr for PathAddress {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        parse_url(text, |transport, rest| {
            const FORM: &str = "a path looks like nvme+tcp://HOST:PORT/NQN/NSID";
            let (authority, rest) = rest.split_once('/').ok_or(FORM)?;
            let (nqn, nsid) = rest.rsplit_once('/').ok_or(FORM)?;
            let nsid = nsid.parse().ok().filter(|nsid| (1..ALL_NAMESPACES).contains(nsid));
            let nqn = is_nqn(nqn).then_some(nqn).ok_or("an NQN has 1 to 223 bytes and no spaces")?;
            Ok(Self {
                endpoint: Endpoint::parse(transport, authority)?,
                nqn: nqn.into(),
                nsid: nsid.ok_or("the NSID must be a number from 1 to 4294967294")?,
            })
        })
    }
}

impl fmt::Display for PathAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.endpoint, self.nqn, self.nsid)
    }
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
            ("tcp://a:1/n/1", "must start with"),
            ("nvme+tcp://a/n/1", "host and a port"),
            ("nvme+tcp://a:70000/n/1", "port must be"),
            ("nvme+tcp://::1:4420/n/1", "[IPv6]"),
            ("nvme+tcp://a:1/n", "looks like"),
            ("nvme+tcp://a:1//1", "NQN"),
            ("nvme+tcp://a:1/n/0", "NSID"),
        ] {
            let error = text.parse::<PathAddress>().unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
