//! The NVM command set's I/O commands, and Base, "Reservations".

use bitfield_struct::bitfield;
use zerocopy::little_endian::{U16, U32, U64};

use crate::command::{join, split};
use crate::{Command, Opcode};

#[bitfield(u32)]
struct Dword12 {
    last_block: u16,
    #[bits(9)]
    __: u16,
    deallocate: bool,
    #[bits(4)]
    __: u8,
    fua: bool,
    __: bool,
}

/// The operands of Read, Write and Write Zeroes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocks {
    pub lba: u64,
    /// From 1 to [`Self::MAX_COUNT`].
    pub count: u32,
    pub fua: bool,
    pub deallocate: bool,
}

impl Blocks {
    pub const MAX_COUNT: u32 = 1 << 16;

    pub fn parse(command: &Command) -> Self {
        let dword = Dword12::from_bits(command.cdw12.get());
        Self {
            lba: join(command.cdw10, command.cdw11),
            count: u32::from(dword.last_block()) + 1,
            fua: dword.fua(),
            deallocate: dword.deallocate(),
        }
    }

    pub fn command(self, opcode: Opcode, nsid: u32) -> Command {
        let (cdw10, cdw11) = split(self.lba);
        let dword = Dword12::new().with_last_block((self.count - 1) as u16);
        let cdw12 = dword.with_fua(self.fua).with_deallocate(self.deallocate).into_bits().into();
        Command { cdw10, cdw11, cdw12, ..Command::new(opcode, nsid) }
    }
}

/// The operands of Dataset Management.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DatasetManagement {
    /// From 1 to [`Self::MAX_RANGES`].
    pub ranges: usize,
    pub deallocate: bool,
}

impl DatasetManagement {
    pub const MAX_RANGES: usize = 256;
    const DEALLOCATE: u32 = 1 << 2;

    pub fn parse(command: &Command) -> Self {
        let ranges = usize::from(command.cdw10.get() as u8) + 1;
        Self { ranges, deallocate: command.cdw11.get() & Self::DEALLOCATE != 0 }
    }

    pub fn command(self, nsid: u32) -> Command {
        let cdw11 = if self.deallocate { Self::DEALLOCATE } else { 0 }.into();
        let cdw10 = (self.ranges as u32 - 1).into();
        Command { cdw10, cdw11, ..Command::new(Opcode::DATASET_MANAGEMENT, nsid) }
    }
}

wire_struct! {
    DatasetRange[16] {
        pub attributes: U32,
        pub blocks: U32,
        pub lba: U64,
    }
}

/// Forebay's own, in dword 0 of a Flush that fails with Write Fault: the flush itself has worked, but writes
/// of the host may have been lost before it.
pub const EARLIER_LOSS: u64 = 1;

open_enum! {
    ReservationKind(u8) {
        WRITE_EXCLUSIVE = 1,
        EXCLUSIVE_ACCESS = 2,
        WRITE_EXCLUSIVE_REGISTRANTS_ONLY = 3,
        EXCLUSIVE_ACCESS_REGISTRANTS_ONLY = 4,
        WRITE_EXCLUSIVE_ALL_REGISTRANTS = 5,
        EXCLUSIVE_ACCESS_ALL_REGISTRANTS = 6,
    }
}

/// Dword 10 of Reservation Register, Acquire and Release.
#[bitfield(u32)]
pub struct ReservationAction {
    #[bits(3)]
    pub action: u8,
    pub ignore_key: bool,
    #[bits(4)]
    __: u8,
    pub kind: u8,
    #[bits(14)]
    __: u16,
    #[bits(2)]
    pub persistence: u8,
}

impl ReservationAction {
    pub const REGISTER: u8 = 0;
    pub const UNREGISTER: u8 = 1;
    pub const REPLACE: u8 = 2;

    pub const ACQUIRE: u8 = 0;
    pub const PREEMPT: u8 = 1;
    pub const PREEMPT_AND_ABORT: u8 = 2;

    pub const RELEASE: u8 = 0;
    pub const CLEAR: u8 = 1;

    /// Values of `persistence`: whether the namespace's state is to survive a power loss.
    pub const KEEP_PERSISTENCE: u8 = 0;
    pub const DO_NOT_PERSIST: u8 = 2;
    pub const PERSIST: u8 = 3;
}

wire_struct! {
    /// The data of Reservation Register and Acquire. Release has only the first key.
    ReservationKeys[16] {
        pub current: U64,
        /// The new key, or the one to preempt.
        pub other: U64,
    }
}

wire_struct! {
    /// The start of Reservation Report's data in its extended form, the only one on fabrics.
    ReservationStatus[64] {
        pub generation: U32,
        pub kind: ReservationKind,
        pub registrants: U16,
        pub reserved7: [u8; 2],
        /// PTPLS.
        pub persists @ 9: u8,
        pub reserved10: [u8; 54],
    }
}

wire_struct! {
    Registrant[64] {
        pub cntlid: U16,
        pub holds_reservation: u8,
        pub reserved: [u8; 5],
        pub key @ 8: U64,
        pub host_id: [u8; 16],
        pub reserved32: [u8; 32],
    }
}
