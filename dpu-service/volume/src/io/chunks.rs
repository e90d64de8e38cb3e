//! Cuts a transfer into chunks, which run side by side. Runs on one reactor.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;

use forebay_block::{IoBuf, IoError, MAX_IO_BYTES};
use forebay_qos::MIN_CHUNK_BYTES;
use forebay_reactor::Op;

/// Chunks end at multiples of their size on the device, so both ends of a transfer may be short ones.
const MAX_CHUNKS: usize = MAX_IO_BYTES.div_ceil(MIN_CHUNK_BYTES) + 1;

#[derive(Clone, Copy)]
pub(crate) struct Chunks {
    /// At least [`MIN_CHUNK_BYTES`].
    pub size_bytes: usize,
    /// They start in strides of this many.
    pub stride: usize,
}

impl Chunks {
    /// Has `transfer` move each chunk of `buf`, given its offset. It waits for all of them, and gives the first error.
    pub async fn run(
        self,
        offset: u64,
        buf: &mut IoBuf,
        transfer: impl AsyncFn(u64, &mut IoBuf) -> Result<(), IoError>,
    ) -> Result<(), IoError> {
        let len_bytes = buf.len();
        let mut rest = std::mem::take(buf);
        let mut next = offset;
        let mut chunks: [(u64, IoBuf); MAX_CHUNKS] = std::array::from_fn(|_| {
            let start = next;
            let room = self.size_bytes - (start % self.size_bytes as u64) as usize;
            next += room as u64;
            (start, if rest.len() > room { rest.split_to(room) } else { std::mem::take(&mut rest) })
        });
        let mut running = chunks
            .each_mut()
            .map(|(start, chunk)| (!chunk.is_empty()).then(|| Op::new(transfer(*start, chunk))));
        let mut result = Ok(());
        poll_fn(|cx| {
            for index in (0..self.stride).flat_map(|first| (first..MAX_CHUNKS).step_by(self.stride)) {
                if let Some(Poll::Ready(outcome)) = running[index].as_mut().map(|op| Pin::new(op).poll(cx)) {
                    running[index] = None;
                    result = result.and(outcome);
                }
            }
            if running.iter().all(Option::is_none) { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        drop(running);
        // Also after an error, since a cipher sends the same buffer again.
        if chunks.iter().map(|(_, chunk)| chunk.len()).sum::<usize>() == len_bytes {
            chunks.into_iter().for_each(|(_, chunk)| buf.unsplit(chunk));
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use forebay_reactor::Simulation;

    use super::*;

    #[test]
    fn the_buffer_is_whole_after_a_chunk_has_failed() {
        let simulation = Simulation::new(1);
        simulation.block_on(&simulation.add_service(1)[0], async {
            let bytes: Vec<u8> = (0..MAX_IO_BYTES).map(|at| (at % 251) as u8).collect();
            let mut buf = IoBuf::copy_of(&bytes);
            let transfer = async |offset, _: &mut IoBuf| {
                if offset == 65_536 { Err(IoError::LostWrites) } else { Ok(()) }
            };
            let result =
                Chunks { size_bytes: MIN_CHUNK_BYTES, stride: 1 }.run(15_872, &mut buf, transfer).await;
            assert!(result == Err(IoError::LostWrites) && *buf == *bytes);
        });
    }
}
