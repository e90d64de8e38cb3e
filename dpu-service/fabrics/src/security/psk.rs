//! From a configured key to what TLS uses: NVMe/TCP 1.1, "TLS PSK and PSK Identity Derivation".

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::hash::Hash;
use super::{Bytes, Kept, Parties, TlsKey};

/// How HKDF-Expand-Label's input is laid out.
#[derive(Clone, Copy)]
enum Labels {
    /// As in RFC 8446.
    Specified,
    /// As by libnvme before 1.16, and with `--compat` since: no lengths, and the size little-endian.
    Compat,
}

impl Labels {
    /// There is none if the context is too long for its length field.
    fn expand(self, hash: Hash, key: &[u8], label: &str, context: &str) -> Option<Bytes> {
        let size = hash.len_bytes() as u8;
        let label = format!("tls13 {label}");
        let label = label.as_bytes();
        let context = context.as_bytes();
        Some(match self {
            Self::Specified => {
                let context_len = u8::try_from(context.len()).ok()?;
                hash.hkdf(key, &[&[0, size, label.len() as u8], label, &[context_len], context])
            }
            Self::Compat => hash.hkdf(key, &[&[size, 0], label, context]),
        })
    }
}

/// A TLS PSK, for one host and one subsystem.
pub(crate) struct Psk {
    pub identity: String,
    pub secret: Kept,
    /// Whether its hash is SHA-384 rather than SHA-256.
    pub is_sha384: bool,
    pub source: Arc<TlsKey>,
}

impl Psk {
    /// All that peers derive from one key, the most recent way first. Two may have the same identity.
    pub fn derive(key: &Arc<TlsKey>, parties: Parties<'_>) -> Vec<Self> {
        let ways = [(1, Labels::Specified), (1, Labels::Compat), (0, Labels::Specified), (0, Labels::Compat)];
        ways.into_iter()
            .filter_map(|(version, labels)| Self::derive_one(key, parties, version, labels))
            .collect()
    }

    fn derive_one(key: &Arc<TlsKey>, parties: Parties<'_>, version: u8, labels: Labels) -> Option<Self> {
        let Parties { host, subsystem } = parties;
        let configured = &key.0.bytes;
        let hash = if configured.len() == Hash::Sha384.len_bytes() { Hash::Sha384 } else { Hash::Sha256 };
        let retained = match key.0.transform {
            Some(_) => labels.expand(hash, configured, "HostNQN", host)?,
            None => configured.to_vec().into(),
        };
        let mut identity = format!("NVMe{version}R{:02} {host} {subsystem}", hash as u8);
        let mut context = identity.clone();
        if version == 1 {
            let digest = hash.hmac(&retained, &[format!("{host} {subsystem} NVMe-over-Fabrics").as_bytes()]);
            let digest = BASE64_STANDARD.encode(&*digest);
            (identity, context) = (format!("{identity} {digest}"), format!("{:02} {digest}", hash as u8));
        }
        let secret = Kept::copy_of(&labels.expand(hash, &retained, "nvme-tls-psk", &context)?);
        Some(Self { identity, secret, is_sha384: hash == Hash::Sha384, source: key.clone() })
    }
}

/// The host and the subsystem that an identity names.
pub(crate) fn parties_of(identity: &str) -> Option<Parties<'_>> {
    let mut words = identity.split(' ').skip(1);
    Some(Parties { host: words.next()?, subsystem: words.next()? })
}

#[cfg(test)]
mod tests {
    use super::super::secret::tests::{BODY_32, BODY_48};
    use super::*;

    const PARTIES: Parties =
        Parties { host: "nqn.2020-01.com.example:host", subsystem: "nqn.2020-01.com.example:array" };

    fn derive(text: &str, parties: Parties<'_>) -> Vec<Psk> {
        Psk::derive(&Arc::new(TlsKey::parse(text.as_bytes()).unwrap()), parties)
    }

    /// The first eight bytes of each TLS PSK. The specified ones are OpenSSL's (`openssl kdf TLS13-KDF`), and
    /// the others are what `nvme check-tls-key --insert` of nvme-cli 2.13 puts in the keyring.
    #[test]
    fn keys_are_those_that_others_derive() {
        for (hash, body, expected) in [
            ("00", BODY_32, [0xed21c33f02cdc0cb, 0x23daf8d72ee2f213, 0x25919b9f2467eb27, 0xe5915b48e84291e1]),
            ("01", BODY_32, [0x9f076b1064738354, 0x05054e3dd03d4255, 0xe92eacfe18631456, 0x62f0fe336e78361f]),
            ("02", BODY_48, [0x0d19b45872099d6c, 0x20b7bcd96220a7a2, 0x4d101471826f8f2b, 0x5252cc181849b18d]),
        ] {
            let psks = derive(&format!("NVMeTLSkey-1:{hash}:{body}:"), PARTIES);
            let starts: Vec<_> =
                psks.iter().map(|psk| u64::from_be_bytes(psk.secret[..8].try_into().unwrap())).collect();
            assert_eq!(starts, expected, "{hash}");
            assert!(psks.iter().all(|psk| parties_of(&psk.identity).unwrap().subsystem == PARTIES.subsystem));
        }
    }

    #[test]
    fn the_longest_names_still_have_an_identity_of_version_1() {
        let nqn = "n".repeat(223);
        let psks = derive(&format!("NVMeTLSkey-1:01:{BODY_32}:"), Parties { host: &nqn, subsystem: &nqn });
        assert_eq!(
            psks.iter().map(|psk| &psk.identity[..8]).collect::<Vec<_>>(),
            ["NVMe1R01", "NVMe1R01", "NVMe0R01"]
        );
    }
}
