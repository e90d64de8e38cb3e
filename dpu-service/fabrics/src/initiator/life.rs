//! The stages of a device's life. Its tasks on all reactors watch them.

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Life {
    Open,
    /// Controllers are shut down in order.
    Closing,
    /// Connections just close.
    Dropped,
}
