//! The cryptography of one block, without I/O: its slots, the keys, sealing, and the repair of torn writes.

mod keyring;
mod sealer;
mod slot;
mod torn;

pub use keyring::{Keyring, MAX_RETIRED_KEYS, SharedKeyring, VolumeKeys};
pub use sealer::Sealer;
pub use slot::{PageImage, TagSlot, image_of};
pub use torn::{Reassembled, SECTORS, reassemble, sector};
