//! Secrets as nvme-cli prints them: NVMe/TCP 1.0, "PSK Interchange Format", and Base, "Secret
//! Representation".

use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use crc_fast::CrcAlgorithm;

use super::hash::Hash;
use super::{Bytes, Kept, are_equal};

const CRC_BYTES: usize = 4;

/// It quotes nothing of the secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SecretError(String);

struct Format {
    name: &'static str,
    prefix: &'static str,
    command: &'static str,
    lengths: &'static [usize],
}

const TLS: Format =
    Format { name: "TLS key", prefix: "NVMeTLSkey-1:", command: "gen-tls-key", lengths: &[32, 48] };
const CHAP: Format = Format {
    name: "DH-HMAC-CHAP secret",
    prefix: "DHHC-1:",
    command: "gen-dhchap-key",
    lengths: &[32, 48, 64],
};

pub(super) struct Secret {
    /// What each end transforms it with, once, before it is used.
    pub transform: Option<Hash>,
    pub bytes: Kept,
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.transform == other.transform && are_equal(&self.bytes, &other.bytes)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl Format {
    fn error(&self, fault: impl fmt::Display) -> SecretError {
        SecretError(format!("the {} {fault}; `nvme {}` makes one", self.name, self.command))
    }

    /// What follows the prefix in each word of `text` that has it. Other words are skipped, since
    /// nvme-cli may print a remark beside the secret.
    fn find<'a>(&self, text: &'a [u8]) -> Vec<&'a [u8]> {
        let text = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text);
        let words = text.split(|byte| byte.is_ascii_whitespace() || b"\"'".contains(byte));
        words.filter_map(|word| word.strip_prefix(self.prefix.as_bytes())).collect()
    }

    fn parse(&self, text: &[u8], other: &Self) -> Result<Secret, SecretError> {
        let rest = match self.find(text)[..] {
            [rest] => rest,
            [] if !other.find(text).is_empty() => {
                return Err(self.error(format!("is in fact a {}", other.name)));
            }
            [] if matches!(text, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) => {
                return Err(self.error("is UTF-16 text, and must be saved as UTF-8"));
            }
            [] => return Err(self.error(format!("does not start with {}", self.prefix))),
            _ => return Err(self.error("is one of several, where there must be just one")),
        };
        let (transform, encoded) = match rest {
            [b'0', id @ b'0'..=b'3', b':', encoded @ ..] => (Hash::from_id(id - b'0'), encoded),
            _ => return Err(self.error("names no known hash after its prefix")),
        };
        let mut bytes = Bytes::new(vec![0; encoded.len()]);
        let decoded = BASE64_STANDARD.decode_slice(encoded.strip_suffix(b":").unwrap_or(encoded), &mut bytes);
        let len = decoded.map_err(|_| self.error("is not valid Base64, and may have been cut short"))?;
        let len = len.saturating_sub(CRC_BYTES);
        if !self.lengths.contains(&len) {
            return Err(self.error(format!("has {len} bytes, and must have one of {:?}", self.lengths)));
        }
        let crc = crc_fast::checksum(CrcAlgorithm::Crc32IsoHdlc, &bytes[..len]) as u32;
        if bytes[len..][..CRC_BYTES] != crc.to_le_bytes() {
            return Err(self.error("fails its checksum, so it was not copied exactly"));
        }
        Ok(Secret { transform, bytes: Kept::copy_of(&bytes[..len]) })
    }
}

/// A configured PSK, zeroed when it is dropped.
#[derive(Debug, PartialEq)]
pub struct TlsKey(pub(super) Secret);

impl TlsKey {
    pub fn parse(text: &[u8]) -> Result<Self, SecretError> {
        let secret = TLS.parse(text, &CHAP)?;
        match secret.transform.is_none_or(|hash| hash.len_bytes() == secret.bytes.len()) {
            true => Ok(Self(secret)),
            false => Err(TLS.error("is not as long as the hash that it names")),
        }
    }
}

/// A secret of DH-HMAC-CHAP, zeroed when it is dropped.
#[derive(Debug, PartialEq)]
pub struct ChapSecret(pub(super) Secret);

impl ChapSecret {
    pub fn parse(text: &[u8]) -> Result<Self, SecretError> {
        CHAP.parse(text, &TLS).map(Self)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// The bytes from 0 up, with their checksum.
    pub const BODY_32: &str = "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR";
    pub const BODY_48: &str = "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8gISIjJCUmJygpKissLS4vcSEgBQ==";

    #[test]
    fn a_secret_is_found_however_it_was_saved() {
        let key = format!("NVMeTLSkey-1:01:{BODY_32}");
        for text in
            [format!("\u{feff}{key}:\r\n"), format!("{key}:\nInserted TLS key 1a2b\n"), format!("\"{key}\"")]
        {
            let TlsKey(secret) = TlsKey::parse(text.as_bytes()).unwrap();
            assert!(secret.transform == Some(Hash::Sha256) && secret.bytes.iter().copied().eq(0..32));
        }
    }

    #[test]
    fn a_malformed_secret_is_refused_by_its_fault_and_never_quoted() {
        let good = format!("DHHC-1:00:{BODY_32}:");
        assert_eq!(format!("{:?}", ChapSecret::parse(good.as_bytes()).unwrap()), "ChapSecret(..)");
        let chap = |text: &str| ChapSecret::parse(text.as_bytes()).unwrap_err();
        for (error, words) in [
            (chap(""), "does not start with DHHC-1:"),
            (chap(BODY_32), "does not start with DHHC-1:"),
            (chap(&good.replace(":00:", ":04:")), "no known hash"),
            (chap(&good[..good.len() - 4]), "not valid Base64"),
            (chap(&good[..good.len() - 5]), "has 29 bytes"),
            (chap("DHHC-1:00:"), "has 0 bytes"),
            (chap(&good.replace("AAEC", "AAED")), "checksum"),
            (chap(&format!("{good}\n{good}")), "several"),
            (ChapSecret::parse(b"\xff\xfeD\0H\0").unwrap_err(), "UTF-16"),
            (TlsKey::parse(good.as_bytes()).unwrap_err(), "in fact a DH-HMAC-CHAP secret"),
            (TlsKey::parse(format!("NVMeTLSkey-1:02:{BODY_32}:").as_bytes()).unwrap_err(), "not as long"),
        ] {
            let error = error.to_string();
            assert!(error.contains(words) && !error.contains(&BODY_32[4..10]), "{error}");
        }
    }
}
