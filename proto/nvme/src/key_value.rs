//! The Key Value command set.

use zerocopy::IntoBytes;
use zerocopy::little_endian::{U16, U32, U64};

use crate::{Command, Opcode};

/// Its identifier among the command sets. That of NVM is 0.
pub const COMMAND_SET: u8 = 1;

pub const STORE: Opcode = Opcode(0x01);
pub const RETRIEVE: Opcode = Opcode(0x02);
pub const LIST: Opcode = Opcode(0x06);
pub const DELETE: Opcode = Opcode(0x10);
pub const EXIST: Opcode = Opcode(0x14);

/// The fields that all five commands share. Dword 12 is left to hosts, some of which put their own data there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fields {
    /// Dwords 2, 3, 14 and 15.
    pub key: [u8; 16],
    pub key_len: u8,
    pub options: u8,
    /// The size of a Store's value, or of the host's buffer.
    pub size_bytes: u32,
}

impl Fields {
    pub fn parse(command: &Command) -> Self {
        let bytes = command.as_bytes();
        let key = core::array::from_fn(|index| bytes[if index < 8 { 8 + index } else { 48 + index }]);
        let [key_len, options, ..] = command.cdw11.to_bytes();
        Self { key, key_len, options, size_bytes: command.cdw10.get() }
    }

    pub fn command(self, opcode: Opcode, nsid: u32) -> Command {
        let cdw11 = u32::from_le_bytes([self.key_len, self.options, 0, 0]).into();
        let mut command = Command { cdw10: self.size_bytes.into(), cdw11, ..Command::new(opcode, nsid) };
        command.as_mut_bytes()[8..16].copy_from_slice(&self.key[..8]);
        command.as_mut_bytes()[56..].copy_from_slice(&self.key[8..]);
        command
    }
}

wire_struct! {
    /// "KV Format Data Structure".
    Format[16] {
        pub max_key_bytes: U16,
        pub reserved: [u8; 2],
        pub max_value_bytes @ 4: U32,
        pub max_keys: U32,
        pub reserved_12: [u8; 4],
    }
}

wire_struct! {
    /// "Identify Namespace Data Structure, Key Value Type Specific". Its sizes are in bytes.
    Namespace[4096] {
        pub nsze: U64,
        pub reserved_8: [u8; 8],
        pub nuse @ 16: U64,
        pub reserved_24: [u8; 2],
        pub nmic @ 26: u8,
        pub rescap: u8,
        pub reserved_28: [u8; 4],
        pub novg @ 32: U32,
        pub anagrpid: U32,
        pub reserved_40: [u8; 3],
        pub nsattr @ 43: u8,
        pub reserved_44: [u8; 4],
        pub nguid @ 48: [u8; 16],
        pub reserved_64: [u8; 8],
        pub kvf @ 72: Format,
        pub reserved_88: [u8; 4008],
    }
}
