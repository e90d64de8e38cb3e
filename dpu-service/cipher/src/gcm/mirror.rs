//! Writing a block that is stored twice, so that one copy is always whole. Any reactor may use it.

use forebay_block::{Channel, IoBuf, IoError};

use super::layout::COPIES;

/// A write may be torn, so it goes first to the copy that is not known to be good.
#[derive(Clone, Copy, Default)]
pub struct Mirror {
    weaker: usize,
}

impl Mirror {
    pub fn relying_on(copy: usize) -> Self {
        Self { weaker: 1 - copy }
    }

    /// Writes `block` at `offset` in both copies, one after the other.
    pub async fn store(&mut self, disk: &dyn Channel, offset: u64, block: &mut IoBuf) -> Result<(), IoError> {
        for copy in [self.weaker, 1 - self.weaker] {
            self.weaker = copy;
            disk.write(COPIES[copy] + offset, block, true).await?;
        }
        *self = Self::default();
        Ok(())
    }
}
