//! Strings in fields of a fixed size.

use core::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(transparent)]
pub struct Text<const N: usize>(pub [u8; N]);

impl<const N: usize> Text<N> {
    /// An ASCII field, which spaces fill. What does not fit is cut off.
    pub fn padded(text: &str) -> Self {
        Self::filled(text, b' ')
    }

    /// An NQN field, which zeros fill. What does not fit is cut off.
    pub fn terminated(text: &str) -> Self {
        Self::filled(text, 0)
    }

    fn filled(text: &str, filler: u8) -> Self {
        let mut field = [filler; N];
        let len = text.len().min(N);
        field[..len].copy_from_slice(&text.as_bytes()[..len]);
        Self(field)
    }

    /// The text without either kind of filler, if it is UTF-8.
    pub fn as_str(&self) -> Option<&str> {
        let len = self.0.iter().position(|byte| *byte == 0).unwrap_or(N);
        core::str::from_utf8(&self.0[..len]).ok().map(|text| text.trim_end_matches(' '))
    }
}

impl<const N: usize> fmt::Debug for Text<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.as_str() {
            Some(text) => text.fmt(f),
            None => f.write_str("(not UTF-8)"),
        }
    }
}
