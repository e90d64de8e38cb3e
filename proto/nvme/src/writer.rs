//! What a Forebay service says of itself in a registration. Every service that writes to the namespace
//! reads these from its Reservation Report, so the layouts must not change.

use bitfield_struct::bitfield;

/// The unit of an extent's two ends.
pub const SECTOR_BYTES: u64 = 512;
/// No extent may end beyond this.
pub const MAX_END_BYTES: u64 = ((1 << 44) - 1) * SECTOR_BYTES;

/// A host identifier, as a big-endian number. One process has one for each slice.
#[bitfield(u128)]
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct WriterId {
    #[bits(44)]
    pub start_sector: u64,
    /// Random for each start of the service.
    #[bits(20)]
    pub process: u32,
    /// Equal for processes that cannot run at the same time.
    #[bits(24)]
    pub lock: u32,
    /// The first seven hex digits of the service's ID.
    #[bits(28)]
    pub service: u32,
    #[bits(12)]
    pub signature: u16,
}

impl WriterId {
    pub const SIGNATURE: u16 = 0xfba;
}

/// A reservation key.
#[bitfield(u64)]
#[derive(PartialEq, Eq)]
pub struct WriterKey {
    #[bits(44)]
    pub end_sector: u64,
    /// The low half of the host identifier's CRC32C. Preemption goes by key, so keys must differ.
    pub check: u16,
    #[bits(2)]
    pub activity: Activity,
    #[bits(2)]
    pub contents: Contents,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// It has the volume, has no write under way, and starts none before it has changed its key.
    Idle,
    Writing,
    /// It also reads blocks to change a part of them, so nobody may start writing beside it.
    ReadModifyWrite,
    /// It has dropped the volume, and stays only to keep up a reservation.
    Vacant,
}

impl Activity {
    pub const fn may_write(self) -> bool {
        matches!(self, Self::Writing | Self::ReadModifyWrite)
    }

    const fn into_bits(self) -> u8 {
        self as u8
    }

    const fn from_bits(bits: u8) -> Self {
        [Self::Idle, Self::Writing, Self::ReadModifyWrite, Self::Vacant][bits as usize]
    }
}

/// How a slice holds its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    Plain,
    Xts,
    Gcm,
    Reserved,
}

impl Contents {
    /// Whether several services may write whole blocks of it at the same time.
    pub const fn can_be_shared(self) -> bool {
        matches!(self, Self::Plain | Self::Xts)
    }

    const fn into_bits(self) -> u8 {
        self as u8
    }

    const fn from_bits(bits: u8) -> Self {
        [Self::Plain, Self::Xts, Self::Gcm, Self::Reserved][bits as usize]
    }
}
