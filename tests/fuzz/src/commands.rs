//! Any admin, Fabrics and I/O commands, soundly framed, to the running controllers of two hosts.

use std::collections::BTreeMap;
use std::rc::Rc;

use forebay_doubles::wire::pdu;
use forebay_nvme::admin::{Feature, Fence, GetLog, Identify};
use forebay_nvme::fabrics::{ANY_CONTROLLER, Connect, ConnectData, DISCOVERY_NQN, Property};
use forebay_nvme::identify::Cns;
use forebay_nvme::log::LogId;
use forebay_nvme::nvm::{Blocks, DatasetManagement, DatasetRange};
use forebay_nvme::tcp::{DataRange, Initialize, PduFlags, PduKind};
use forebay_nvme::{Command, Completion, Opcode, Sgl, SglKind, Status, Text, auth};
use zerocopy::{FromBytes, IntoBytes};

use crate::line::{LINES, Line, PAUSE, pdus};
use crate::node::{HOSTS, NQN, Node};
use crate::script::{self, Step};

/// The lines that are connected beforehand. On the others, Connect is left to the input.
const ADMIN: [u8; 2] = [0, 1];
const IO: [u8; 2] = [2, 3];
const DISCOVERY: u8 = 4;
const FREE: u8 = 5;
/// In a tag: the next step follows at once.
const AT_ONCE: u8 = LINES as u8;

struct Queue {
    line: Rc<Line>,
    sent: u16,
    outstanding: BTreeMap<u16, Opcode>,
    successes: usize,
    last_result: u64,
}

impl Queue {
    /// A step is a command and its data. The command's ID, and the length of data in a capsule, are ours.
    async fn play(&mut self, step: &Step) {
        let mut command = Command::default();
        step.flip(command.as_mut_bytes());
        let data = step.bytes.get(size_of::<Command>()..).unwrap_or_default();
        if !data.is_empty() {
            command.sgl =
                Sgl { address: command.sgl.address, ..Sgl::new(SglKind::IN_CAPSULE, data.len() as u32) };
        }
        self.sent += 1;
        command.cid = self.sent.into();
        self.outstanding.insert(self.sent, command.opcode);
        // A host that has finished sending may lose its answers.
        let tag = if step.tag / AT_ONCE == 8 { 0 } else { step.tag };
        self.line.play(tag, &pdu(PduKind::CAPSULE_CMD, 0, command.as_bytes(), data)).await;
        self.listen().await;
    }

    /// Takes completions, and sends zeros when it is asked for data.
    async fn listen(&mut self) {
        self.line.assert_nothing_stale();
        loop {
            let Some(heard) = pdus(&self.line.heard.borrow()).next().map(Vec::from) else { return };
            self.line.heard.borrow_mut().drain(..heard.len());
            let range = DataRange::read_from_prefix(&heard[8..]).unwrap().0;
            match PduKind(heard[0]) {
                PduKind::CAPSULE_RESP => self.complete(Completion::read_from_bytes(&heard[8..]).unwrap()),
                PduKind::C2H_DATA if PduFlags::from_bits(heard[1]).success() => {
                    self.complete(Completion::new(range.cid.get(), Status::SUCCESS, 0))
                }
                PduKind::R2T => {
                    let last = PduFlags::new().with_last(true);
                    let zeros = vec![0; range.len_bytes.get() as usize];
                    self.line.play(0, &pdu(PduKind::H2C_DATA, last.into(), range.as_bytes(), &zeros)).await;
                }
                _ => {}
            }
        }
    }

    fn complete(&mut self, completion: Completion) {
        self.outstanding.remove(&completion.cid.get()).expect("a command completes once");
        self.successes += usize::from(completion.status() == Status::SUCCESS);
        self.last_result = completion.result.get();
    }

    fn owes_answers(&self) -> bool {
        !self.line.is_closed.get() && self.outstanding.values().any(|it| *it != Opcode::ASYNC_EVENT_REQUEST)
    }
}

fn giving(tag: u8, command: Command, data: &[u8]) -> Step {
    Step::new(tag, [command.as_bytes(), data].concat())
}

fn moving(tag: u8, command: Command, len_bytes: u32) -> Step {
    giving(tag, Command { sgl: Sgl::new(SglKind::TRANSPORT, len_bytes), ..command }, &[])
}

fn connect(tag: u8, host: usize, nqn: &str, qid: u16, cntlid: u16) -> Step {
    let subnqn = Text::terminated(nqn);
    let hostnqn = Text::terminated(HOSTS[host]);
    let host_id = [host as u8 + 1; 16];
    let data = ConnectData { host_id, cntlid: cntlid.into(), subnqn, hostnqn, ..Default::default() };
    giving(tag, Connect { qid, entries: 32, ..Connect::default() }.command(), data.as_bytes())
}

fn enable(tag: u8) -> Step {
    moving(tag, Property::CONFIGURATION.set(0x46_0001), 0)
}

/// Each command must complete once, unless its connection ends. The input gets through if one succeeds.
pub fn run(input: &[u8]) -> bool {
    let node = Node::new();
    let (_, steps) = script::decode(input);
    let target = node.serve();
    let reactor = node.reactor.clone();
    let net = node.net.clone();
    let succeeded = node.run(async move {
        let mut queues = Vec::new();
        for _ in 0..=FREE {
            let line = Line::dial(&reactor, &net).await;
            let outstanding = BTreeMap::new();
            line.play(0, &pdu(PduKind::IC_REQ, 0, Initialize::default().as_bytes(), &[])).await;
            queues.push(Queue { line, sent: 0, outstanding, successes: 0, last_result: 0 });
        }
        for (tag, host, nqn) in [(ADMIN[0], 0, NQN), (ADMIN[1], 1, NQN), (DISCOVERY, 0, DISCOVERY_NQN)] {
            let admin = &mut queues[usize::from(tag)];
            admin.play(&connect(0, host, nqn, 0, ANY_CONTROLLER)).await;
            let cntlid = admin.last_result as u16;
            admin.play(&enable(0)).await;
            if nqn == NQN {
                queues[usize::from(IO[host])].play(&connect(0, host, nqn, 1, cntlid)).await;
            }
        }
        assert_eq!(queues.iter_mut().map(|queue| std::mem::take(&mut queue.successes)).sum::<usize>(), 8);
        for step in steps {
            queues[Line::index(&step).min(FREE.into())].play(&step).await;
        }
        for attempt in 0.. {
            for queue in &mut queues {
                queue.listen().await;
            }
            if !queues.iter().any(Queue::owes_answers) {
                break;
            }
            assert!(attempt < 20, "a command never completed");
            reactor.sleep(PAUSE * (1 << attempt.min(13))).await;
        }
        queues.iter().any(|queue| queue.successes > 0)
    });
    target.report();
    node.stop(target);
    succeeded
}

pub fn seeds() -> Vec<Vec<u8>> {
    let admin = |command, len_bytes| moving(ADMIN[0], command, len_bytes);
    let with = |opcode, nsid, cdw10: u32| Command { cdw10: cdw10.into(), ..Command::new(opcode, nsid) };
    let blocks = |opcode, count| Blocks { lba: 1, count, fua: false, deallocate: false }.command(opcode, 1);
    let log = |id| GetLog { id: LogId(id), len_bytes: 512, ..GetLog::default() }.command(u32::MAX);
    let keys = |host: usize, opcode, action, keys: [u64; 2]| {
        giving(IO[host], with(opcode, 1, action), keys.as_bytes())
    };
    let events = admin(Command::new(Opcode::ASYNC_EVENT_REQUEST, 0), 0);
    let range = DatasetRange { blocks: 2.into(), ..Default::default() };
    let features = [1, 2, 4, 5, 6, 7, 0xa, 0xb, 0xf, 0x81, 0x82, 0x83];
    let scripts = [
        (0..9).map(|cns| admin(Identify { cns: Cns(cns), nsid: 1, csi: 0 }.command(), 4096)).collect(),
        [0, 1, 2, 3, 4, 5, 0xc, 0x12, 0x13, 0x80].map(|id| admin(log(id), 512)).into(),
        features.map(|id| admin(with(Opcode::GET_FEATURES, 1, id), 0)).into(),
        features.map(|id| admin(Command { nsid: 1.into(), ..Feature(id as u8).set(1) }, 0)).into(),
        vec![moving(DISCOVERY, log(0x70), 512), moving(DISCOVERY, with(Opcode::IDENTIFY, 0, 1), 4096)],
        vec![
            events.clone(),
            admin(with(Opcode::ABORT, 0, 3 << 16), 0),
            admin(Command::new(Opcode::KEEP_ALIVE, 0), 0),
            admin(Fence { target_token: 0, controller_token: 1 }.command(), 0),
            admin(Property::STATUS.get(), 0),
            admin(Property::CONFIGURATION.set(0x46_4001), 0),
        ],
        vec![connect(FREE, 0, NQN, 2, 1), connect(FREE, 1, NQN, 0, ANY_CONTROLLER), enable(FREE)],
        vec![
            connect(FREE, 3, NQN, 0, ANY_CONTROLLER),
            giving(FREE, auth::send(8), &[0; 8]),
            moving(FREE, auth::receive(4096), 4096),
        ],
        vec![
            giving(IO[0] | AT_ONCE, blocks(Opcode::WRITE, 1), &[0; 4096]),
            moving(IO[0], blocks(Opcode::WRITE, 2), 8192),
            moving(IO[1] | AT_ONCE, blocks(Opcode::READ, 2), 8192),
            moving(IO[1], Command { nsid: 4.into(), ..blocks(Opcode::READ, 1) }, 4096),
            moving(IO[1], blocks(Opcode::WRITE_ZEROES, 2), 0),
            giving(IO[0], DatasetManagement { ranges: 1, deallocate: true }.command(1), range.as_bytes()),
            moving(IO[0], Command::new(Opcode::FLUSH, 1), 0),
        ],
        vec![
            events,
            keys(0, Opcode::RESERVATION_REGISTER, 0, [0, 1]),
            keys(1, Opcode::RESERVATION_REGISTER, 0, [0, 2]),
            keys(0, Opcode::RESERVATION_ACQUIRE, 0x100, [1, 0]),
            keys(1, Opcode::RESERVATION_ACQUIRE, 0x202, [2, 1]),
            moving(IO[0], blocks(Opcode::READ, 1), 4096),
            moving(IO[1], Command { cdw11: 1.into(), ..with(Opcode::RESERVATION_REPORT, 1, 63) }, 256),
            giving(IO[1], with(Opcode::RESERVATION_RELEASE, 1, 0x200), 2u64.as_bytes()),
            admin(log(0x80), 512),
        ],
    ];
    scripts.map(|steps: Vec<Step>| script::encode(0, steps)).into()
}
