//! Keeps long runs of zeros from taking space, in a volume and in a file.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};

use forebay_catalogue::Disk;

/// A hole starts and ends on a multiple of this. Each costs a volume one of its tenant's `metadata_ops`.
const HOLE_BYTES: usize = 1 << 20;
static ZEROS: [u8; HOLE_BYTES] = [0; HOLE_BYTES];

/// How long the run is with which `bytes` start, given that they lie at `offset`, and whether it is a hole.
fn first_run(offset: u64, bytes: &[u8]) -> (usize, bool) {
    let unaligned = (offset.next_multiple_of(HOLE_BYTES as u64) - offset) as usize;
    let (head, rest) = bytes.split_at(unaligned.min(bytes.len()));
    let is_hole = head.is_empty() && rest.starts_with(&ZEROS);
    let alike = rest.chunks(HOLE_BYTES).take_while(|piece| (*piece == ZEROS) == is_hole);
    (head.len() + alike.map(<[u8]>::len).sum::<usize>(), is_hole)
}

pub(crate) fn write_to_volume(disk: &dyn Disk, mut offset: u64, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let (len, is_hole) = first_run(offset, bytes);
        if is_hole { disk.write_zeroes(offset, len as u64) } else { disk.write(offset, &bytes[..len]) }?;
        offset += len as u64;
        bytes = &bytes[len..];
    }
    Ok(())
}

/// Writes a new file from its start to its end.
pub(crate) struct SparseFile<'a>(pub &'a File);

impl Write for SparseFile<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match first_run(self.0.stream_position()?, bytes) {
            (len, false) => self.0.write(&bytes[..len]),
            (len, true) => {
                let end = self.0.seek(SeekFrom::Current(len as i64))?;
                self.0.set_len(end).map(|()| len)
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
