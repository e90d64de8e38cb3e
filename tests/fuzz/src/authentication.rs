//! DH-HMAC-CHAP between the real initiator and the real target, with any change to either's messages.

use std::cell::RefCell;
use std::collections::BTreeMap;

use forebay_doubles::net::End;
use forebay_doubles::wire::pdu;
use forebay_fabrics::Credentials;
use forebay_nvme::fabrics::FabricsKind;
use forebay_nvme::tcp::PduKind;
use forebay_nvme::{Command, Sgl};
use zerocopy::{FromBytes, IntoBytes};

use crate::node::{Node, chap_secret};
use crate::relay;
use crate::script::{self, Step};

/// A tag names a message of each connection's transaction, from Negotiate to Success2.
const MESSAGES: u8 = 5;
/// With this in its tag, a step also gives the message its length.
const RESIZES: u8 = 0x80;
/// Settings. The first makes the host ask for the controller's proof.
const MUTUAL: u8 = 1;
const WRONG_HOST: u8 = 2;
const WRONG_CONTROLLER: u8 = 4;
/// Where Negotiate has its number of groups, of which the first is none.
const GROUP_COUNT: usize = 11;

#[derive(Default)]
struct Connection {
    messages: u8,
    is_fetching: bool,
}

impl Connection {
    fn change(&mut self, steps: &[Step], original: &[u8]) -> Vec<u8> {
        let mut message = original.to_vec();
        // Groups are slow, so there is none unless a step asks for one.
        if self.messages == 0 {
            message[GROUP_COUNT] = 1;
        }
        for step in steps.iter().filter(|step| (step.tag & !RESIZES) % MESSAGES == self.messages) {
            if step.tag & RESIZES != 0 {
                message.resize(step.bytes.len(), 0);
            }
            step.flip(&mut message);
        }
        self.messages += 1;
        message
    }

    fn pass(&mut self, steps: &[Step], bytes: &mut Vec<u8>) {
        match PduKind(bytes[0]) {
            PduKind::CAPSULE_CMD => {
                let (mut command, data) = Command::read_from_prefix(&bytes[8..]).unwrap();
                self.is_fetching = command.fabrics_kind() == Some(FabricsKind::AUTHENTICATION_RECEIVE);
                if command.fabrics_kind() == Some(FabricsKind::AUTHENTICATION_SEND) {
                    let message = self.change(steps, data);
                    command.sgl = Sgl::new(command.sgl.kind, message.len() as u32);
                    command.cdw11 = command.sgl.len_bytes;
                    *bytes = pdu(PduKind::CAPSULE_CMD, 0, command.as_bytes(), &message);
                }
            }
            PduKind::C2H_DATA if self.is_fetching => {
                let data = &mut bytes[24..];
                let mut message = self.change(steps, data);
                message.resize(data.len(), 0);
                data.copy_from_slice(&message);
            }
            _ => {}
        }
    }
}

/// No change may get a wrong secret accepted, at either end.
pub fn run(input: &[u8]) -> bool {
    let node = Node::new();
    let (settings, steps) = script::decode(input);
    let target = node.serve();
    let connections = RefCell::new(BTreeMap::<u8, Connection>::new());
    relay::start(&node, move |number, _: End, bytes| {
        connections.borrow_mut().entry(number).or_default().pass(&steps, bytes)
    });
    let [is_mutual, wrong_host, wrong_controller] =
        [MUTUAL, WRONG_HOST, WRONG_CONTROLLER].map(|bit| settings & bit != 0);
    let controller = if is_mutual { chap_secret(if wrong_controller { 9 } else { 3 }) } else { None };
    let credentials =
        Credentials { tls: None, host: chap_secret(if wrong_host { 9 } else { 2 }), controller };
    let worked = node.run(node.round(3, credentials, crate::initiator::options(0)));
    assert!(!(worked && (wrong_host || is_mutual && wrong_controller)), "a wrong secret was accepted");
    node.stop(target);
    worked
}

pub fn seeds() -> Vec<Vec<u8>> {
    let unchanged = || (0..).zip([72, 48, 80, 48, 16]).map(|(tag, len)| Step::new(tag, vec![0; len]));
    let mut with_group = Step::new(0, [0; 72]);
    with_group.bytes[GROUP_COUNT] = 1 ^ 2;
    vec![
        script::encode(0, unchanged()),
        script::encode(MUTUAL, unchanged().map(|step| Step { tag: step.tag | RESIZES, ..step })),
        script::encode(MUTUAL, unchanged().chain([with_group])),
    ]
}
