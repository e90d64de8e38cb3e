//! A volume's life cycle and its bulk work: format, open, rotate, scrub, erase and close.

mod erase;
mod format;
mod open;
mod recover;
mod rotate;
mod scrub;
mod update;
mod watch;

pub use format::Contents;
pub use open::GcmOptions;
pub use scrub::Scrubbed;
