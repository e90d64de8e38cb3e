//! The header, which says what the volume is, holds its wrapped keys, and names its one writer.

mod challenge;
mod epoch;
mod key_slot;
mod stored;
mod unlocked;
mod writer;

pub use challenge::{ANSWER_EVERY, Challenge};
pub use epoch::WriterEpoch;
pub use stored::{GcmInfo, Header, IntactCopy};
pub use unlocked::UnlockedHeader;
pub use writer::{OpenAs, Writer};
