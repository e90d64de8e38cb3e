//! Base, "NVMe In-band Authentication": the two commands, and the fixed parts of DH-HMAC-CHAP's messages.

use zerocopy::little_endian::{U16, U32};

use crate::Command;
use crate::fabrics::FabricsKind;

/// Dword 10 of both commands: the security protocol of NVMe, and its two specific fields.
const PROTOCOL: u32 = 0xe9_01_01_00;

/// Authentication Send, with a message of this length.
pub fn send(len_bytes: u32) -> Command {
    Command { cdw10: PROTOCOL.into(), cdw11: len_bytes.into(), ..FabricsKind::AUTHENTICATION_SEND.command() }
}

/// Authentication Receive, with room for a message of this length.
pub fn receive(len_bytes: u32) -> Command {
    Command { nsid: FabricsKind::AUTHENTICATION_RECEIVE.command().nsid, ..send(len_bytes) }
}

/// The length that either command gives, if it names the protocol of NVMe.
pub fn len_bytes(command: &Command) -> Option<u32> {
    (command.cdw10.get() & !0xff == PROTOCOL).then_some(command.cdw11.get())
}

open_enum! {
    /// AUTH_TYPE and AUTH_ID.
    MessageKind([u8; 2]) {
        NEGOTIATE = [0, 0],
        CHALLENGE = [1, 1],
        REPLY = [1, 2],
        SUCCESS1 = [1, 3],
        SUCCESS2 = [1, 4],
        /// From the host.
        FAILURE2 = [0, 0xf0],
        /// From the controller.
        FAILURE1 = [0, 0xf1],
    }
}

wire_struct! {
    /// How every message starts.
    Head[6] {
        pub kind: MessageKind,
        pub reserved: [u8; 2],
        pub transaction: U16,
    }
}

impl Head {
    pub fn new(kind: MessageKind, transaction: u16) -> Self {
        Self { kind, reserved: [0; 2], transaction: transaction.into() }
    }
}

wire_struct! {
    /// Its [`Offer`]s follow it.
    Negotiate[8] {
        pub head: Head,
        /// Zero, unless the host asks for secure channel concatenation.
        pub sc_c: u8,
        pub offers: u8,
    }
}

wire_struct! {
    /// An authentication protocol descriptor.
    Offer[64] {
        pub protocol: u8,
        pub reserved: u8,
        pub hash_count: u8,
        pub group_count: u8,
        pub hashes @ 4: [u8; 30],
        pub groups @ 34: [u8; 30],
    }
}

impl Offer {
    pub const DH_HMAC_CHAP: u8 = 1;
}

wire_struct! {
    /// The challenge and the controller's DH value follow it.
    Challenge[16] {
        pub head: Head,
        pub hash_len: u8,
        pub reserved: u8,
        pub hash @ 8: u8,
        pub group: u8,
        pub value_len: U16,
        pub sequence: U32,
    }
}

wire_struct! {
    /// The response, room for a challenge, and the host's DH value follow it.
    Reply[16] {
        pub head: Head,
        pub hash_len: u8,
        pub reserved: u8,
        pub has_challenge @ 8: u8,
        pub reserved9: u8,
        pub value_len: U16,
        pub sequence: U32,
    }
}

wire_struct! {
    /// Success1, which the controller's response may follow. Success2 has only the head.
    Success[16] {
        pub head: Head,
        pub hash_len: u8,
        pub reserved: u8,
        pub has_response @ 8: u8,
        pub reserved9: [u8; 7],
    }
}

open_enum! {
    Explanation(u8) {
        FAILED = 1,
        PROTOCOL_UNUSABLE = 2,
        CONCATENATION_MISMATCH = 3,
        HASH_UNUSABLE = 4,
        GROUP_UNUSABLE = 5,
        INCORRECT_PAYLOAD = 6,
        INCORRECT_MESSAGE = 7,
    }
}

impl Explanation {
    pub fn text(self) -> &'static str {
        match self {
            Self::FAILED => "a secret is wrong or missing",
            Self::PROTOCOL_UNUSABLE => "no protocol is common to both ends",
            Self::CONCATENATION_MISMATCH => "only one end wants secure channel concatenation",
            Self::HASH_UNUSABLE => "no hash is common to both ends",
            Self::GROUP_UNUSABLE => "no DH group is common to both ends",
            Self::INCORRECT_PAYLOAD => "a message is malformed",
            Self::INCORRECT_MESSAGE => "a message is out of turn",
            _ => "the reason is unknown",
        }
    }
}

wire_struct! {
    Failure[8] {
        pub head: Head,
        pub reason: u8,
        pub explanation: Explanation,
    }
}

impl Failure {
    pub fn new(head: Head, explanation: Explanation) -> Self {
        Self { head, reason: 1, explanation }
    }
}
