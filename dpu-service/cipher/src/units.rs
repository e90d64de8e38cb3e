//! Reads any range of bytes through a cipher that decrypts only whole units.

use forebay_block::IoBuf;

/// `read` gets the units that cover the range, and says whether it has filled them. `unit_bytes` is a power of two.
#[inline]
pub(crate) fn read_units(
    unit_bytes: u64,
    offset: u64,
    buf: &mut [u8],
    read: impl Fn(u64, &mut [u8]) -> bool,
) -> bool {
    let mask = unit_bytes - 1;
    if (offset | buf.len() as u64) & mask == 0 {
        return read(offset, buf);
    }
    let skip = (offset & mask) as usize;
    let mut units = IoBuf::new((skip + buf.len()).next_multiple_of(unit_bytes as usize));
    let is_read = read(offset & !mask, &mut units);
    if is_read {
        buf.copy_from_slice(&units[skip..][..buf.len()]);
    }
    is_read
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_gets_its_bytes_from_just_the_units_around_it_or_else_nothing() {
        let stored = Vec::from_iter((0..2048).map(|at| (at % 251) as u8));
        for (bytes, units) in
            [(512..1536, 512..1536), (511..513, 0..1024), (1024..1025, 1024..1536), (7..519, 0..1024)]
        {
            let read = |offset: u64, buf: &mut [u8]| {
                assert_eq!(offset as usize..offset as usize + buf.len(), units);
                buf.copy_from_slice(&stored[units.clone()]);
                true
            };
            let mut found = vec![0; bytes.len()];
            assert!(read_units(512, bytes.start as u64, &mut found, read) && found == stored[bytes]);
        }
        let mut found = [9; 3];
        assert!(!read_units(512, 5, &mut found, |_, _| false) && found == [9; 3]);
    }
}
