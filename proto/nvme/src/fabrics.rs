//! Base, "Fabrics Command Set" and "Controller Properties".

use bitfield_struct::bitfield;
use zerocopy::little_endian::U16;

pub use crate::command::FabricsKind;
use crate::command::{join, split};
use crate::{Command, Text};

pub const DISCOVERY_NQN: &str = "nqn.2014-08.org.nvmexpress.discovery";
// limit: document.nqn-bytes
pub const MAX_NQN_BYTES: usize = 223;
/// The controller ID with which a host asks for a new controller.
pub const ANY_CONTROLLER: u16 = 0xffff;
pub const MAX_CONTROLLER_ID: u16 = 0xffef;

/// Whether a peer may go by this name. It need not have the specification's form.
pub fn is_nqn(text: &str) -> bool {
    (1..=MAX_NQN_BYTES).contains(&text.len()) && !text.chars().any(|c| c.is_control() || c.is_whitespace())
}

#[bitfield(u64)]
struct ConnectDwords {
    format: u16,
    qid: u16,
    last_entry: u16,
    #[bits(2)]
    __: u8,
    no_flow_control: bool,
    #[bits(13)]
    __: u16,
}

/// The operands of Connect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Connect {
    pub format: u16,
    pub qid: u16,
    /// The queue's size, from 1 to 65,536.
    pub entries: u32,
    pub no_flow_control: bool,
    pub keep_alive_ms: u32,
}

impl Connect {
    pub fn parse(command: &Command) -> Self {
        let dwords = ConnectDwords::from_bits(join(command.cdw10, command.cdw11));
        Self {
            format: dwords.format(),
            qid: dwords.qid(),
            entries: u32::from(dwords.last_entry()) + 1,
            no_flow_control: dwords.no_flow_control(),
            keep_alive_ms: command.cdw12.get(),
        }
    }

    pub fn command(self) -> Command {
        let dwords = ConnectDwords::new()
            .with_format(self.format)
            .with_qid(self.qid)
            .with_last_entry((self.entries - 1) as u16)
            .with_no_flow_control(self.no_flow_control);
        let (cdw10, cdw11) = split(dwords.into_bits());
        Command { cdw10, cdw11, cdw12: self.keep_alive_ms.into(), ..FabricsKind::CONNECT.command() }
    }
}

wire_struct! {
    ConnectData[1024] {
        pub host_id: [u8; 16],
        pub cntlid: U16,
        pub reserved: [u8; 238],
        pub subnqn @ 256: Text<256>,
        pub hostnqn: Text<256>,
        pub reserved768: [u8; 256],
    }
}

/// The result of a Connect that succeeded.
#[bitfield(u32)]
pub struct Connected {
    pub cntlid: u16,
    __: bool,
    pub needs_authentication: bool,
    pub needs_secure_channel: bool,
    #[bits(13)]
    __: u16,
}

/// The result of a Connect that failed with Invalid Parameters: where the bad one is.
#[bitfield(u32)]
#[derive(PartialEq, Eq)]
pub struct BadParameter {
    pub offset: u16,
    pub in_data: bool,
    #[bits(15)]
    __: u16,
}

impl BadParameter {
    pub const QID: Self = Self::new().with_offset(42);
    pub const SQSIZE: Self = Self::new().with_offset(44);
    pub const HOST_ID: Self = Self::new().with_in_data(true);
    pub const CNTLID: Self = Self::HOST_ID.with_offset(16);
    pub const SUBNQN: Self = Self::HOST_ID.with_offset(256);
    pub const HOSTNQN: Self = Self::HOST_ID.with_offset(512);
}

/// A property's offset, and whether it is accessed as 8 bytes or 4.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Property {
    pub offset: u32,
    pub wide: bool,
}

impl Property {
    pub const CAPABILITIES: Self = Self { offset: 0x00, wide: true };
    pub const VERSION: Self = Self { offset: 0x08, wide: false };
    pub const CONFIGURATION: Self = Self { offset: 0x14, wide: false };
    pub const STATUS: Self = Self { offset: 0x1c, wide: false };
    pub const READY_TIMEOUTS: Self = Self { offset: 0x68, wide: false };

    /// The property that a Property Get or Set names, and the value that a Set carries.
    pub fn parse(command: &Command) -> (Self, u64) {
        let property = Self { offset: command.cdw11.get(), wide: command.cdw10.get() & 7 != 0 };
        (property, join(command.cdw12, command.cdw13))
    }

    pub fn get(self) -> Command {
        self.command(FabricsKind::PROPERTY_GET)
    }

    pub fn set(self, value: u64) -> Command {
        let (cdw12, cdw13) = split(value);
        Command { cdw12, cdw13, ..self.command(FabricsKind::PROPERTY_SET) }
    }

    fn command(self, kind: FabricsKind) -> Command {
        Command { cdw10: u32::from(self.wide).into(), cdw11: self.offset.into(), ..kind.command() }
    }
}

/// CAP.
#[bitfield(u64)]
pub struct Capabilities {
    /// The largest I/O queue's size, less one.
    pub mqes: u16,
    pub contiguous_queues: bool,
    #[bits(7)]
    __: u8,
    pub timeout_500ms: u8,
    #[bits(5)]
    __: u8,
    pub nvm_command_set: bool,
    #[bits(5)]
    __: u8,
    /// Whether it has other command sets, which the host then enables together.
    pub io_command_sets: bool,
    #[bits(4)]
    __: u8,
    /// The smallest page is 4 KiB shifted left by this.
    #[bits(4)]
    pub mpsmin: u8,
    #[bits(7)]
    __: u8,
    pub ready_with_media: bool,
    #[bits(4)]
    __: u8,
}

/// CC.
#[bitfield(u32)]
pub struct Configuration {
    pub enable: bool,
    #[bits(3)]
    __: u8,
    #[bits(3)]
    pub command_set: u8,
    #[bits(4)]
    pub page_size: u8,
    #[bits(3)]
    pub arbitration: u8,
    #[bits(2)]
    pub shutdown: u8,
    #[bits(4)]
    pub iosqes: u8,
    #[bits(4)]
    pub iocqes: u8,
    __: u8,
}

/// CSTS.
#[bitfield(u32)]
pub struct ControllerStatus {
    pub ready: bool,
    pub fatal: bool,
    pub shutting_down: bool,
    pub shut_down: bool,
    #[bits(28)]
    __: u32,
}
