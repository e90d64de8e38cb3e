//! The words in which the service notes the volumes that an attachment has written and not flushed. They lie
//! in the client's memory so that they outlive the service.

/// How many marks follow each queue's progress counter.
// limit: mark.marks-per-queue
pub const MARKS_PER_QUEUE: u32 = 7;

/// A volume with writes of this attachment that no flush of its own has covered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    /// Never zero.
    pub nsid: u16,
    /// The volume's count of losses when the oldest of those writes began. 48 bits of it are kept.
    pub losses: u64,
}

impl Mark {
    /// The word of a place without a mark.
    pub const NONE: u64 = 0;

    pub fn to_word(self) -> u64 {
        self.losses << 16 | u64::from(self.nsid)
    }

    pub fn from_word(word: u64) -> Option<Self> {
        Some(Self { nsid: word as u16, losses: word >> 16 }).filter(|mark| mark.nsid != 0)
    }

    /// What each place holds, in the order of queues, given the bytes of [`crate::Layout::marks`]. A volume
    /// may have several marks.
    pub fn places(bytes: &[u8]) -> impl Iterator<Item = Option<Self>> {
        let lines = bytes.as_chunks::<64>().0.iter();
        let words = lines.flat_map(|line| &line.as_chunks().0[1..]);
        words.map(|word| Self::from_word(u64::from_le_bytes(*word)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Layout;

    #[test]
    fn marks_are_found_where_the_layout_puts_them_and_progress_is_none() {
        let layout = Layout::new(2, 4).unwrap();
        let mark = Mark { nsid: 4096, losses: 3 };
        let mut rings = [0; 512];
        for (offset, word) in [(layout.progress(1), 77), (layout.mark(1, 6), mark.to_word())] {
            rings[offset as usize..][..8].copy_from_slice(&word.to_le_bytes());
        }
        let bytes = &rings[layout.marks().start as usize..layout.marks().end as usize];
        assert!(Mark::places(bytes).eq([None; 13].into_iter().chain([Some(mark)])));
    }
}
