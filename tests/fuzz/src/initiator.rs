//! Any bytes from a target, on each connection that the real initiator opens.

use std::cell::RefCell;
use std::rc::Rc;

use forebay_doubles::net::End;
use forebay_fabrics::InitiatorOptions;

use crate::line::{Line, PAUSE};
use crate::node::{Node, credentials};
use crate::{relay, script};

pub fn options(settings: u8) -> InitiatorOptions {
    let [header_digest, data_digest, discover] = [1, 2, 4].map(|bit| settings & bit != 0);
    InitiatorOptions {
        header_digest: Some(header_digest),
        data_digest: Some(data_digest),
        discover,
        ..InitiatorOptions::default()
    }
}

/// The initiator's connections, as they come.
pub fn listen(node: &Node) -> Rc<RefCell<Vec<Rc<Line>>>> {
    let lines = Rc::<RefCell<Vec<_>>>::default();
    let reactor = node.reactor.clone();
    let accepted = lines.clone();
    relay::listen(node, async move |_, stream| accepted.borrow_mut().push(Line::new(&reactor, stream)));
    lines
}

/// Whatever it hears, its round of work must end.
pub fn run(input: &[u8]) -> bool {
    let node = Node::new();
    let (settings, steps) = script::decode(input);
    let lines = listen(&node);
    let reactor = node.reactor.clone();
    node.reactor.spawn(async move {
        reactor.sleep(PAUSE).await;
        for step in steps {
            let line = lines.borrow().get(Line::index(&step)).cloned();
            if let Some(line) = line {
                line.play(step.tag, &step.bytes).await;
            }
        }
    });
    node.run(node.round(0, credentials(0), options(settings)))
}

pub fn seeds() -> Vec<Vec<u8>> {
    [0, 3, 4]
        .map(|settings| script::encode(settings, relay::record(End::Server, 0, options(settings))))
        .into()
}
