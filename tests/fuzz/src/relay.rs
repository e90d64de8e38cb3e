//! Stands between the real initiator and the real target, to record their PDUs or to change them.

use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::Rc;

use forebay_doubles::net::End;
use forebay_doubles::wire::{read_pdu, write_all};
use forebay_fabrics::InitiatorOptions;
use forebay_net::{Network, Stream};

use crate::node::{Node, address, credentials};
use crate::script::Step;

/// Gives each connection to address 2 to `serve`, with its number.
pub fn listen(node: &Node, serve: impl AsyncFn(u8, Box<dyn Stream>) + 'static) {
    let reactor = node.reactor.clone();
    let listener = node.net.listen(&node.reactor, address(2)).unwrap();
    node.reactor.spawn(async move {
        for number in 0..=u8::MAX {
            let accepted = poll_fn(|cx| listener.poll_accept(cx)).await.unwrap();
            serve(number, accepted.attach(&reactor).unwrap()).await;
        }
    });
}

/// Joins address 2 to the target. `pass` gets each PDU, after its connection's number and its sender.
pub fn start(node: &Node, pass: impl Fn(u8, End, &mut Vec<u8>) + 'static) {
    let reactor = node.reactor.clone();
    let net = node.net.clone();
    let pass = Rc::new(pass);
    listen(node, async move |number, host| {
        let Ok(target) = net.connect(&reactor, address(1), Default::default()).await else { return };
        let (host, target): (Rc<dyn Stream>, Rc<dyn Stream>) = (host.into(), target.into());
        for (sender, from, to) in [(End::Client, &host, &target), (End::Server, &target, &host)] {
            let from = from.clone();
            let to = to.clone();
            let pass = pass.clone();
            reactor.spawn(async move {
                while let Some(mut pdu) = read_pdu(&*from).await {
                    pass(number, sender, &mut pdu);
                    write_all(&*to, &pdu).await;
                }
                to.finish();
            });
        }
    });
}

/// What `sender` says in a round of `host`'s, as steps that are tagged with their connection.
pub fn record(sender: End, host: usize, options: InitiatorOptions) -> Vec<Step> {
    let node = Node::new();
    let steps = Rc::new(RefCell::new(Vec::new()));
    let _target = node.serve();
    let recording = steps.clone();
    start(&node, move |number, from, pdu| {
        // The discovery log must lead here too. Its address has no digest in the rounds that ask for it.
        if let Some(at) = memchr::memmem::find(pdu, b"10.0.0.1") {
            pdu[at..][..8].copy_from_slice(b"10.0.0.2");
        }
        recording.borrow_mut().extend((from == sender).then(|| Step::new(number, &pdu[..])));
    });
    assert!(node.run(node.round(host, credentials(host), options)));
    steps.take()
}
