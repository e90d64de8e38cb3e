//! The hash functions that NVMe numbers, and what is built from them.

use aws_lc_rs::{digest, hkdf, hmac};

use super::Bytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hash {
    Sha256 = 1,
    Sha384 = 2,
    Sha512 = 3,
}

impl Hash {
    pub const ALL: [Self; 3] = [Self::Sha256, Self::Sha384, Self::Sha512];

    pub fn from_id(id: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|hash| *hash as u8 == id)
    }

    fn algorithm(self) -> hkdf::Algorithm {
        match self {
            Self::Sha256 => hkdf::HKDF_SHA256,
            Self::Sha384 => hkdf::HKDF_SHA384,
            Self::Sha512 => hkdf::HKDF_SHA512,
        }
    }

    pub fn len_bytes(self) -> usize {
        self.algorithm().hmac_algorithm().tag_len()
    }

    pub fn digest(self, data: &[u8]) -> Bytes {
        digest::digest(self.algorithm().hmac_algorithm().digest_algorithm(), data).as_ref().to_vec().into()
    }

    /// Of the parts, joined.
    pub fn hmac(self, key: &[u8], parts: &[&[u8]]) -> Bytes {
        let mut context = hmac::Context::with_key(&hmac::Key::new(self.algorithm().hmac_algorithm(), key));
        parts.iter().for_each(|part| context.update(part));
        context.sign().as_ref().to_vec().into()
    }

    /// HKDF without a salt, for an output as long as the hash's.
    pub fn hkdf(self, key: &[u8], info: &[&[u8]]) -> Bytes {
        let algorithm = self.algorithm();
        let mut output = Bytes::new(vec![0; self.len_bytes()]);
        let extracted = hkdf::Salt::none(algorithm).extract(key);
        extracted.expand(info, algorithm).and_then(|it| it.fill(&mut output)).expect("it is one block");
        output
    }
}
