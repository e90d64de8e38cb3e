//! The strings that point outside the document: listeners, back ends, secrets and NQNs.

use std::fmt;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use crate::MAX_STRING_BYTES;

const MAX_PATH_BYTES: usize = MAX_STRING_BYTES - "file:".len();
const MAX_HOST_BYTES: usize = 253;
/// The IANA port of NVMe over Fabrics.
const DEFAULT_PORT: u16 = 4420;
const DISCOVERY_NQN: &str = "nqn.2014-08.org.nvmexpress.discovery";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Transport {
    Tcp,
    Rdma,
}

impl Transport {
    fn scheme(self) -> &'static str {
        match self {
            Self::Tcp => "nvme+tcp://",
            Self::Rdma => "nvme+rdma://",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub transport: Transport,
    /// A name in lower case, or an IP address without brackets.
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    pub fn parse_listener(text: &str) -> Result<Self, String> {
        let (transport, authority) = after_transport(text)
            .ok_or("a listener looks like nvme+tcp://HOST:PORT or nvme+rdma://HOST:PORT")?;
        Self::parse(transport, authority.trim_end_matches('/'))
    }

    fn parse(transport: Transport, authority: &str) -> Result<Self, String> {
        let (host, port) = match authority.rsplit_once(':').filter(|_| !authority.ends_with(']')) {
            Some((host, port)) => (host, port.parse().ok()),
            None => (authority, Some(DEFAULT_PORT)),
        };
        if host.len() > MAX_HOST_BYTES {
            return Err(format!("a host's name has at most {MAX_HOST_BYTES} bytes"));
        }
        let is_name = !host.is_empty()
            && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
        let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let host = match bracketed.map(str::parse::<Ipv6Addr>) {
            Some(Ok(address)) => address.to_string(),
            None if is_name => host.to_ascii_lowercase(),
            _ => return Err(format!("{host:?} is not a host name, an IPv4 address or an [IPv6] address")),
        };
        Ok(Self { transport, host, port: port.ok_or("the port must be a number from 0 to 65535")? })
    }

    /// `HOST:PORT`, with brackets around an IPv6 address.
    pub fn authority(&self) -> String {
        let Self { host, port, .. } = self;
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.transport.scheme(), self.authority())
    }
}

/// One route to a remote namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RemotePath {
    pub endpoint: Endpoint,
    pub nqn: String,
    pub nsid: u32,
}

impl RemotePath {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        const FORM: &str = "a path looks like nvme+tcp://HOST:PORT/NQN/NSID, or the same with nvme+rdma";
        let (transport, rest) = after_transport(text).ok_or(FORM)?;
        let (authority, rest) = rest.split_once('/').ok_or(FORM)?;
        let (nqn, nsid) = rest.trim_end_matches('/').rsplit_once('/').ok_or(FORM)?;
        let endpoint = Endpoint::parse(transport, authority)?;
        if endpoint.port == 0 {
            return Err("a target's port cannot be 0".into());
        }
        check_nqn(nqn)?;
        let nsid = parse_nsid(nsid);
        Ok(Self {
            endpoint,
            nqn: nqn.into(),
            nsid: nsid.ok_or(format!("{FORM}, with an NSID of 1 or more"))?,
        })
    }
}

impl fmt::Display for RemotePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.endpoint, self.nqn, self.nsid)
    }
}

fn parse_nsid(text: &str) -> Option<u32> {
    text.parse().ok().filter(|nsid| (1..u32::MAX).contains(nsid))
}

/// It is displayed as sysfs spells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PciAddress {
    domain: u32,
    bus: u32,
    device: u32,
    function: u32,
}

impl PciAddress {
    /// The domain may be left out, as `lspci` does where it is 0.
    fn parse(text: &str) -> Option<Self> {
        let number = |digits: &str, most: u32| {
            u32::from_str_radix(digits, 16).ok().filter(|value| *value <= most && !digits.starts_with('+'))
        };
        let (rest, function) = text.rsplit_once('.')?;
        let (rest, device) = rest.rsplit_once(':')?;
        let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
        Some(Self {
            domain: number(domain, u32::MAX)?,
            bus: number(bus, 0xff)?,
            device: number(device, 0x1f)?,
            function: number(function, 7)?,
        })
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{}", self.domain, self.bus, self.device, self.function)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Backend {
    Ram,
    /// A file or a block device, by its absolute path.
    File(PathBuf),
    /// One or more paths to one namespace.
    Remote(Vec<RemotePath>),
    /// A namespace of a local NVMe drive.
    Spdk {
        pci: PciAddress,
        nsid: u32,
    },
}

impl Backend {
    pub(crate) fn parse(text: &str, folder: &Path) -> Result<Self, String> {
        if after_scheme(text, "ram:") == Some("") {
            Ok(Self::Ram)
        } else if let Some(path) = after_scheme(text, "file:") {
            resolve(path, folder).map(Self::File)
        } else if let Some(rest) = after_scheme(text, "spdk:") {
            let parts = rest.trim_end_matches('/').split_once('/');
            parts
                .and_then(|(pci, nsid)| {
                    Some(Self::Spdk { pci: PciAddress::parse(pci)?, nsid: parse_nsid(nsid)? })
                })
                .ok_or(
                    "a drive looks like spdk:0000:01:00.0/1: its PCI address, and an NSID of 1 or more"
                        .into(),
                )
        } else if after_transport(text).is_some() {
            RemotePath::parse(text).map(|path| Self::Remote(vec![path]))
        } else {
            Err(format!(
                "{text:?} is not a back end; write ram:, file:PATH, spdk:PCI/NSID, nvme+tcp://HOST:PORT/NQN/NSID or nvme+rdma://…"
            ))
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ram => f.write_str("ram:"),
            Self::File(path) => write!(f, "file:{}", path.display()),
            Self::Spdk { pci, nsid } => write!(f, "spdk:{pci}/{nsid}"),
            Self::Remote(paths) => {
                f.write_str(&paths.iter().map(RemotePath::to_string).collect::<Vec<_>>().join(", "))
            }
        }
    }
}

/// Where a secret is to be had. A document never holds one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Secret {
    File(PathBuf),
    /// A program and its arguments, to be run in `folder` without a shell.
    Exec {
        words: Vec<String>,
        folder: PathBuf,
    },
}

impl Secret {
    /// The error never repeats `text`, which may be the secret itself.
    pub fn parse(text: &str, folder: &Path, exec_dir: &Path) -> Result<Self, String> {
        if let Some(path) = after_scheme(text, "file:") {
            return resolve(path, folder).map(Self::File);
        }
        let command = after_scheme(text, "exec:")
            .ok_or("must be a reference, file:PATH or exec:COMMAND, and never the secret itself")?;
        let words = shlex::split(command).ok_or("the command has an unclosed quote")?;
        if words.first().is_none_or(String::is_empty) {
            return Err("exec: needs a command".into());
        }
        if words.iter().any(|word| ["|", "||", "&&", ";", "<", ">"].contains(&word.as_str())) {
            return Err("no shell runs the command; for pipes, write exec:sh -c '...'".into());
        }
        // The export must be readable again. It names the folder, and may quote more than `text` does.
        resolve(".", exec_dir).map_err(|why| format!("the command's folder cannot be used: {why}"))?;
        let secret = Self::Exec { words, folder: exec_dir.into() };
        if secret.to_string().len() > MAX_STRING_BYTES {
            return Err(format!(
                "with its words in quotes, it is longer than the limit of {MAX_STRING_BYTES} bytes; put the \
                 command in a script"
            ));
        }
        Ok(secret)
    }

    /// Refuses a reference that has a key within it, in hex or Base64, or an NVMe-oF secret.
    pub fn check_holds_no_key(&self) -> Result<(), String> {
        /// The shortest forms of a volume's key and of a 32-byte secret with its checksum.
        const HEX_KEY_DIGITS: usize = 128;
        const BASE64_KEY_CHARS: usize = 86;
        const BASE64_SECRET_CHARS: usize = 48;
        let text = self.to_string();
        let is_base64 = |c: char| c.is_ascii_alphanumeric() || "+/-_".contains(c);
        let longest =
            |text: &str, belongs: &dyn Fn(char) -> bool| text.split(|c| !belongs(c)).map(str::len).max();

        // A key may be spread over words, and its bytes written as `\x5e` or `5e:`.
        let packed = text.replace("\\x", "").replace("\\n", "").replace([' ', '\'', '"', '\\', ':', ','], "");
        let has_hex = longest(&packed, &|c| c.is_ascii_hexdigit()) >= Some(HEX_KEY_DIGITS);
        let ends_in_key =
            |head: &str| head.rsplit(|c| !is_base64(c)).next().is_some_and(|it| it.len() >= BASE64_KEY_CHARS);
        let has_base64 = packed.match_indices("==").any(|(at, _)| ends_in_key(&packed[..at]));
        let after = |prefix| text.split_once(prefix).and_then(|(_, rest)| longest(rest, &is_base64));
        let has_secret =
            ["DHHC-1:", "NVMeTLSkey-1:"].into_iter().any(|it| after(it) >= Some(BASE64_SECRET_CHARS));
        if has_hex || has_base64 || has_secret {
            return Err("the reference holds a key, and would be saved, logged and exported; put the key in a file, or \
                        have a command fetch it"
                .into());
        }
        Ok(())
    }

    /// Where its command runs, if it has one.
    pub fn exec_dir(&self) -> Option<&Path> {
        match self {
            Self::Exec { folder, .. } => Some(folder),
            Self::File(_) => None,
        }
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => write!(f, "file:{}", path.display()),
            Self::Exec { words, .. } => {
                let command = shlex::Quoter::new().allow_nul(true).join(words.iter().map(String::as_str));
                write!(f, "exec:{}", command.map_err(|_| fmt::Error)?)
            }
        }
    }
}

/// Checks the form of NVMe Base 2.0, "NVMe Qualified Names", for a host or an I/O subsystem.
pub fn check_nqn(nqn: &str) -> Result<(), String> {
    let dated = match nqn.strip_prefix("nqn.").map(str::as_bytes) {
        Some([a, b, c, d, b'-', e, f, b'.', _, ..]) => [a, b, c, d, e, f].into_iter().all(u8::is_ascii_digit),
        _ => false,
    };
    if nqn.len() > 223 {
        Err("an NQN is at most 223 bytes long".into())
    } else if !dated || nqn.contains(|c: char| c.is_whitespace() || c.is_control()) {
        Err(format!("{nqn:?} is not an NQN, which looks like nqn.2020-01.com.example:name"))
    } else if nqn == DISCOVERY_NQN {
        Err("this NQN is reserved for discovery".into())
    } else {
        Ok(())
    }
}

/// Makes a path absolute. `..` stays, because only the file system knows where it leads.
pub(crate) fn resolve(path: &str, folder: &Path) -> Result<PathBuf, String> {
    if path.is_empty() {
        return Err("the path is missing".into());
    }
    if path.starts_with("~/") {
        return Err("~ is not expanded; write the whole path".into());
    }
    let whole: PathBuf = folder.join(path).components().collect();
    if whole.is_relative() {
        return Err("the path must be absolute, since there is no folder for it to start at".into());
    }
    // The export must be readable again, so the folder is held to the rules for values.
    match whole.to_str() {
        Some(text) if text.len() > MAX_PATH_BYTES => {
            Err(format!("written out in full, the path is longer than the limit of {MAX_PATH_BYTES} bytes"))
        }
        Some(text) if crate::table::is_plain(text) && text.trim_end() == text => Ok(whole),
        _ => Err(format!("{whole:?} must be UTF-8, without control characters or a space at its end")),
    }
}

fn after_scheme<'a>(text: &'a str, scheme: &str) -> Option<&'a str> {
    let (head, rest) = text.split_at_checked(scheme.len())?;
    head.eq_ignore_ascii_case(scheme).then_some(rest.trim_start())
}

fn after_transport(text: &str) -> Option<(Transport, &str)> {
    [Transport::Tcp, Transport::Rdma].into_iter().find_map(|it| Some((it, after_scheme(text, it.scheme())?)))
}

/// Checks a network interface's name as Linux would.
pub(crate) fn parse_interface(name: &str) -> Result<String, &'static str> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_graphic() && !b"/:".contains(&byte));
    match is_plain && (1..=15).contains(&name.len()) {
        true => Ok(name.into()),
        false => Err("an interface's name has 1 to 15 characters, and no space, / or :"),
    }
}
