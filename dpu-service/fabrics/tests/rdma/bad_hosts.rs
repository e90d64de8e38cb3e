//! Hosts that break the rules lose their own command or connection, and nothing else.

use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use forebay_nvme::fabrics::{ANY_CONTROLLER, Connect, ConnectData};
use forebay_nvme::rdma::{ConnectReject, ConnectRequest, KeyedSgl};
use forebay_nvme::{Command, Completion, Sgl, SglKind, Status, Text};
use forebay_rdma_sys::{Endpoint, Event, Route};
use zerocopy::{FromBytes, IntoBytes};

use crate::node::*;
use crate::raw::Raw;

/// After this the target closes any connection that has not got through Connect.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

fn request() -> ConnectRequest {
    ConnectRequest { host_receive_entries: 32.into(), host_send_size: 31.into(), ..Default::default() }
}

fn knock(request: ConnectRequest) -> (Raw, Event) {
    let endpoint = Endpoint::resolve(address(NEAR, 4420), Route::default()).unwrap();
    assert!(matches!(endpoint.wait_event(PATIENCE), Ok(Some(Event::Resolved))));
    let host = Raw::new(endpoint);
    host.endpoint.connect(request.as_bytes()).unwrap();
    let answer = host.event();
    (host, answer)
}

fn connect(sgl: Sgl, in_capsule: &[u8]) -> Vec<u8> {
    let command = Command { sgl, ..Connect { entries: 32, ..Connect::default() }.command() };
    [command.as_bytes(), in_capsule].concat()
}

fn connect_data() -> ConnectData {
    let subnqn = Text::terminated(NQN);
    let hostnqn = Text::terminated(HOST);
    ConnectData { cntlid: ANY_CONTROLLER.into(), subnqn, hostnqn, ..Default::default() }
}

#[test]
fn a_queue_that_we_cannot_give_is_rejected_with_its_reason() {
    let Some(_alone) = alone() else { return };
    let _node = Node::start(NEAR);
    for (request, status) in [
        (ConnectRequest { format: 1.into(), ..request() }, ConnectReject::INVALID_FORMAT),
        (ConnectRequest { host_send_size: 0.into(), ..request() }, ConnectReject::INVALID_SEND_SIZE),
        (ConnectRequest { host_send_size: 256.into(), ..request() }, ConnectReject::INVALID_SEND_SIZE),
        (ConnectRequest { host_receive_entries: 0.into(), ..request() }, ConnectReject::INVALID_RECEIVE_SIZE),
    ] {
        let Event::Rejected { by_peer: true, private_data } = knock(request).1 else { panic!("{request:?}") };
        assert!(private_data.starts_with(ConnectReject::new(status).as_bytes()), "{request:?}");
    }
}

#[test]
fn a_bad_data_pointer_fails_its_command() {
    let Some(_alone) = alone() else { return };
    let _node = Node::start(NEAR);
    let mut host = knock(request()).0;
    let at = |offset: u64| Sgl { address: offset.into(), ..Sgl::new(SglKind::IN_CAPSULE, 1024) };
    for (sgl, status) in [
        (at(1), Status::DATA_SGL_LENGTH_INVALID),
        (at(u64::MAX), Status::SGL_OFFSET_INVALID),
        (Sgl::new(SglKind::TRANSPORT, 1024), Status::SGL_TYPE_INVALID),
        (KeyedSgl::new(SglKind::KEYED, 0, 0xff_ffff, 0).into(), Status::DATA_SGL_LENGTH_INVALID),
        (at(0), Status::SUCCESS),
    ] {
        host.send(&connect(sgl, connect_data().as_bytes())).unwrap();
        assert_eq!(Completion::read_from_bytes(&host.receive()).unwrap().status().kind(), status);
    }
}

#[test]
fn responses_that_outgrow_the_send_queue_arrive_whole_and_in_order() {
    let Some(_alone) = alone() else { return };
    let _node = Node::start(NEAR);
    let mut host = knock(request()).0;
    let refused = |cid: u16| Command {
        cid: cid.into(),
        sgl: Sgl::new(SglKind::TRANSPORT, 1024),
        ..Connect { entries: 32, ..Connect::default() }.command()
    };
    host.stop_receiving();
    host.send(refused(0).as_bytes()).unwrap();
    host.receive();
    // The send queue has 64 entries.
    (1..200).for_each(|cid| host.send(refused(cid).as_bytes()).unwrap());
    // All at once. Each response that found none would wait 655 ms on soft-RoCE, and the Connect timer runs.
    host.post_receives(199);
    for cid in 1..200 {
        assert_eq!(Completion::read_from_bytes(&host.receive()).unwrap().cid.get(), cid);
    }
}

#[test]
fn a_bad_key_address_or_capsule_ends_only_its_connection() {
    let Some(_alone) = alone() else { return };
    let node = Node::start(NEAR);
    let bystander = node.connect(address(NEAR, 4420), Duration::from_secs(600));
    for mistake in ["key", "address", "short capsule", "long capsule", "RDMA READ"] {
        let started = Instant::now();
        let mut host = knock(request()).0;
        let data = host.expose(connect_data().as_bytes());
        let keyed = |address, key| connect(KeyedSgl::new(SglKind::KEYED, address, 1024, key).into(), &[]);
        match mistake {
            "key" => drop(host.send(&keyed(data.address, data.rkey ^ 1))),
            "address" => drop(host.send(&keyed(data.address + (1 << 20), data.rkey))),
            "short capsule" => drop(host.send(&[0; 63])),
            "long capsule" => assert!(host.send(&[0; 64 + 4097]).is_err()),
            _ => assert!(host.read(data, 8).is_err()),
        }
        let event = host.event();
        assert!(matches!(event, Event::Disconnected), "{mistake}: {event:?}");
        assert!(started.elapsed() < CONNECT_TIMEOUT, "{mistake} is not what ended the connection");
        let device = bystander.clone();
        node.threads.block_on(|reactor| async move { round_trip(&reactor, &device, 1, 7).await }).unwrap();
    }
    assert!(bystander.report().counters.contains(&("connects", 1)));
    settles(|| node.target.report().connections, 2);
}

#[test]
fn a_silent_host_without_keep_alive_loses_its_connection() {
    let Some(_alone) = alone() else { return };
    let node = Node::start(NEAR);
    let command = connect(Sgl::new(SglKind::IN_CAPSULE, 1024), connect_data().as_bytes());
    let [mut idle, mut silent] = [(); 2].map(|()| {
        let mut host = knock(request()).0;
        host.send(&command).unwrap();
        assert!(Completion::read_from_bytes(&host.receive()).unwrap().status().is_success());
        host
    });
    // The reactor is held, so that its response finds the host silent already.
    let gate = Arc::new(Barrier::new(2));
    let held = gate.clone();
    node.threads.handles()[0].send(move |_| {
        held.wait();
        held.wait();
    });
    gate.wait();
    let sent = silent.send(&command);
    silent.fall_silent();
    gate.wait();
    sent.unwrap();
    assert!(matches!(silent.event(), Event::Disconnected));
    settles(|| node.target.report().connections, 1);
    idle.send(&command).unwrap();
    assert_eq!(idle.receive().len(), size_of::<Completion>());
}
