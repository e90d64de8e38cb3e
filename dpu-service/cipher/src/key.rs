//! The key that an operator supplies for a volume, and its file.

use std::fmt;
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use forebay_locked::Locked;
use zeroize::Zeroizing;

use crate::aws_lc;

const KEY_BYTES: usize = 64;

/// No message quotes any of the key.
#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error("the key has {0} hex digits, not 128; make one with `forebay key new`")]
    WrongDigits(usize),
    #[error(
        "the key has {0} bytes, and is neither 128 hex digits nor 64 raw bytes; make one with `forebay key new`"
    )]
    Malformed(usize),
    #[error(
        "the key is longer than {} bytes; it must be 128 hex digits or 64 raw bytes",
        Key::MAX_ENCODED_BYTES
    )]
    TooLong,
    #[error("the key is UTF-16 text; save it as UTF-8")]
    Utf16,
    #[error("the key is text, such as a passphrase or an error message; make one with `forebay key new`")]
    Text,
    #[error("the key is not random, but zeros or another repeated byte; make one with `forebay key new`")]
    Repetitive,
    #[error("{0:?} exists already; a key file is never overwritten")]
    Exists(PathBuf),
    #[error("cannot write the key file {path:?}: {cause}")]
    Write { path: PathBuf, cause: io::Error },
}

/// 64 secret bytes. They stay in locked memory, and are zeroed when dropped.
pub struct Key(Locked<[u8; KEY_BYTES]>);

impl Key {
    /// The most that [`Self::parse`] takes, and so the most that is worth reading from a key's source.
    // limit: key.encoded-bytes
    pub const MAX_ENCODED_BYTES: usize = 1024;

    pub fn generate() -> Self {
        let mut key = Self(Locked::zeroed());
        aws_lc_rs::rand::fill(&mut key.0[..]).expect("the system has a random number generator");
        key
    }

    /// Takes 128 hex digits, with any white space and a byte order mark, or 64 raw bytes, with or
    /// without a line ending.
    pub fn parse(encoded: &[u8]) -> Result<Self, KeyError> {
        if encoded.len() > Self::MAX_ENCODED_BYTES {
            return Err(KeyError::TooLong);
        }
        let mut key = Self(Locked::zeroed());
        let text = encoded.strip_prefix(b"\xef\xbb\xbf").unwrap_or(encoded);
        let digits = || text.iter().filter(|byte| !byte.is_ascii_whitespace());
        // This comes first, or the 64 digits of a key half as long would pass for raw bytes.
        if digits().all(u8::is_ascii_hexdigit) {
            if digits().count() != 2 * KEY_BYTES {
                return Err(KeyError::WrongDigits(digits().count()));
            }
            for (at, digit) in digits().enumerate() {
                key.0[at / 2] = key.0[at / 2] << 4 | ((digit & 0xf) + 9 * (digit >> 6));
            }
            return Ok(key);
        }
        match encoded.split_at_checked(KEY_BYTES) {
            Some((raw, b"" | b"\n" | b"\r\n")) => key.0.copy_from_slice(raw),
            _ if matches!(encoded, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) => return Err(KeyError::Utf16),
            _ => return Err(KeyError::Malformed(encoded.len())),
        }
        Ok(key)
    }

    /// Refuses a key that was plainly not drawn at random. That is for new data only: what is stored under
    /// such a key must still open. Fewer than one random key in 10^15 is refused.
    pub fn check_new(&self) -> Result<(), KeyError> {
        let bytes = self.bytes();
        let count = |wanted: &u8| bytes.iter().filter(|byte| *byte == wanted).count();
        // Text may have been cut off within a character.
        let is_text = str::from_utf8(bytes).err().is_none_or(|error| error.error_len().is_none())
            && !bytes.iter().any(|byte| byte.is_ascii_control() && !b"\t\n\r\x1b".contains(byte));
        if is_text {
            Err(KeyError::Text)
        } else if bytes.iter().any(|byte| count(byte) >= KEY_BYTES / 4) {
            Err(KeyError::Repetitive)
        } else {
            Ok(())
        }
    }

    /// Writes the key in hex to a file that does not exist yet, with mode 0600, and makes it durable.
    pub fn write_new_file(&self, path: &Path) -> Result<(), KeyError> {
        let failed = |cause: io::Error| match cause.kind() {
            io::ErrorKind::AlreadyExists => KeyError::Exists(path.into()),
            _ => KeyError::Write { path: path.into(), cause },
        };
        let mut line = Zeroizing::new([b'\n'; 2 * KEY_BYTES + 1]);
        hex::encode_to_slice(self.bytes(), &mut line[..2 * KEY_BYTES]).expect("two digits a byte");
        let mut file =
            OpenOptions::new().write(true).create_new(true).mode(0o600).open(path).map_err(failed)?;
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        file.write_all(&line[..])
            .and_then(|()| file.sync_all())
            .and_then(|()| fs::File::open(folder)?.sync_all())
            .inspect_err(|_| drop(fs::remove_file(path)))
            .map_err(failed)
    }

    /// 32 hex digits that tell keys apart and reveal nothing of them.
    pub fn fingerprint(&self) -> String {
        hex::encode(&aws_lc::hmac_sha256(self.bytes(), b"forebay key fingerprint")[..16])
    }

    pub(crate) fn bytes(&self) -> &[u8; KEY_BYTES] {
        &self.0
    }
}

impl Clone for Key {
    fn clone(&self) -> Self {
        Self(Locked::copy_of(self.bytes()))
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        aws_lc::equal(self.bytes(), other.bytes())
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn every_encoding_gives_the_same_key() {
        let raw: [u8; 64] = std::array::from_fn(|at| (at * 37 + 10) as u8);
        let digits = hex::encode(raw);
        let wrapped = format!("{}\n{}\n", &digits[..60], &digits[60..]);
        let texts = [format!("\u{feff}{digits}\r\n"), digits.to_uppercase(), wrapped].map(String::into_bytes);
        for encoded in texts.into_iter().chain([raw.to_vec(), [&raw[..], b"\r\n"].concat()]) {
            assert_eq!(Key::parse(&encoded).unwrap().bytes(), &raw);
        }
    }

    #[test]
    fn a_bad_key_is_refused_without_being_quoted() {
        let refusal = |encoded: &[u8]| Key::parse(encoded).unwrap_err().to_string();
        assert!(refusal(b"").contains("0 hex digits"));
        assert!(refusal("ab".repeat(32).as_bytes()).contains("64 hex digits"));
        assert!(refusal(b"\xff\xfea\0b\0").contains("UTF-16"));
        assert!(refusal(&[b'a'; 2000]).contains("longer than 1024"));
        assert!(!refusal(b"hunter2").contains("hunter2"));
        assert_eq!(format!("{:?}", Key::generate()), "Key(..)");
    }

    #[test]
    fn text_and_zeros_parse_but_are_no_keys_for_new_data() {
        let check = |encoded: &[u8]| Key::parse(encoded).unwrap().check_new();
        let message = format!("{:.<64}", "error: the vault is sealed, try again later or ask an operator");
        let cut_short = format!("x{}", "ключ".repeat(8));
        for text in [message.as_bytes(), hex::encode(&message).as_bytes(), &cut_short.as_bytes()[..64]] {
            assert!(matches!(check(text), Err(KeyError::Text)));
        }
        let padded = [&Key::generate().bytes()[..32], &[0; 32]].concat();
        for bytes in [&[0; 64][..], &[b'0'; 128], "deadbeef".repeat(16).as_bytes(), &padded] {
            assert!(matches!(check(bytes), Err(KeyError::Repetitive)));
        }
        assert!((0..1000).all(|_| Key::generate().check_new().is_ok()));
    }

    #[test]
    fn a_key_file_is_private_and_never_overwritten() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("key");
        let key = Key::generate();
        key.write_new_file(&path).unwrap();
        assert!(matches!(Key::generate().write_new_file(&path), Err(KeyError::Exists(_))));
        assert_eq!(Key::parse(&fs::read(&path).unwrap()).unwrap(), key);
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
        assert_ne!(key.fingerprint(), Key::generate().fingerprint());
    }
}
