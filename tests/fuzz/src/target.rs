//! Any bytes from hosts, on several connections, to the real NVMe/TCP target.

use std::rc::Rc;

use forebay_doubles::net::End;
use forebay_fabrics::InitiatorOptions;
use forebay_nvme::tcp::PduKind;

use crate::line::{LINES, Line, PAUSE, pdus};
use crate::node::{Node, credentials};
use crate::script::{self, Step};
use crate::{initiator, relay};

/// The first byte of a TLS handshake record.
const HANDSHAKE: u8 = 22;
/// Data can stand for the response to a command that fetches some.
const ANSWERS: [PduKind; 2] = [PduKind::CAPSULE_RESP, PduKind::C2H_DATA];

/// It gets through if the target answers a command, or a TLS greeting, on each connection.
pub fn run(input: &[u8]) -> bool {
    let node = Node::new();
    let (_, steps) = script::decode(input);
    let target = node.serve();
    let reactor = node.reactor.clone();
    let net = node.net.clone();
    let lines = node.run(async move {
        let mut lines: [Option<Rc<Line>>; LINES] = Default::default();
        for step in steps {
            let line = match &mut lines[Line::index(&step)] {
                Some(line) => line,
                free => free.insert(Line::dial(&reactor, &net).await),
            };
            line.play(step.tag, &step.bytes).await;
        }
        reactor.sleep(PAUSE).await;
        lines
    });
    target.report();
    node.stop(target);
    lines.iter().flatten().for_each(|line| line.assert_nothing_stale());
    lines.iter().flatten().all(|line| {
        let heard = line.heard.borrow();
        heard.first() == Some(&HANDSHAKE)
            || pdus(&heard).last().is_some_and(|pdu| ANSWERS.contains(&PduKind(pdu[0])))
    })
}

pub fn seeds() -> Vec<Vec<u8>> {
    let rounds = [0, 3, 4].map(|settings| relay::record(End::Client, 0, initiator::options(settings)));
    rounds.into_iter().chain([vec![greeting()]]).map(|steps| script::encode(0, steps)).collect()
}

/// The initiator's ClientHello.
fn greeting() -> Step {
    let node = Node::new();
    let lines = initiator::listen(&node);
    node.run(node.round(2, credentials(2), InitiatorOptions::default()));
    Step::new(0, lines.borrow()[0].heard.take())
}
