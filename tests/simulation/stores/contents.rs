//! The bytes of objects. They follow from a stamp, so a read can be checked whatever has happened to its object.

use std::ops::Range;

use forebay_calls::Key;

const FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;

/// Each word of 8 bytes depends on the stamp and on its place.
pub fn bytes_of(stamp: Key, range: Range<u64>) -> Vec<u8> {
    let seed = u64::from_le_bytes(*stamp.padded().first_chunk().unwrap());
    let word = |index: u64| ((seed << 20 ^ index).wrapping_mul(FACTOR) | 1).to_le_bytes();
    let words: Vec<_> = (range.start / 8..range.end.div_ceil(8)).map(word).collect();
    words.as_flattened()[(range.start % 8) as usize..][..(range.end - range.start) as usize].into()
}

/// Whether three neighbouring words are those of any stamp.
pub fn has_bytes_of_object(sector: &[u8]) -> bool {
    let words: Vec<_> = sector.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
    words.array_windows().any(|[first, _, third]| third.wrapping_sub(*first) == FACTOR.wrapping_mul(2))
}

pub fn numbered(number: u64) -> Key {
    Key::from(u128::from(number).to_le_bytes())
}
