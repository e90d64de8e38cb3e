//! Any entries in a client's rings, and any scribbles over them, on a mapped link and on a remote one.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_block::IoBuf;
use forebay_doubles::link::Client;
use forebay_nvme::Status;
use forebay_queue::{Command, DataPointer, Layout};
use forebay_reactor::Reactor;
use forebay_rings::{Attachment, Link, Place, Resumption, SharedMemory};
use zerocopy::{FromZeros, IntoBytes};

use crate::node::{Node, assert_not_stale};
use crate::script::{self, Step};

const DEPTH: u32 = 4;
const DATA_BYTES: usize = 64 << 10;
const PAUSE: Duration = Duration::from_millis(5);
/// In the settings.
const REMOTE: u8 = 1;
/// Tags, whose lowest bit is the queue. A scribble has its first word's number in its first byte.
const SUBMIT: u8 = 0;
const SUBMIT_AND_GO_ON: u8 = 2;
const SCRIBBLE: u8 = 4;
const RESUME: u8 = 6;

type NewLink = dyn Fn(&Reactor) -> Rc<dyn Link> + Send + Sync;

/// It reaches its own memory as the service does.
struct Kernel {
    link: Rc<dyn Link>,
    layout: Layout,
    tails: [u32; 2],
}

impl Kernel {
    fn store(&self, offset: u64, bytes: &[u8]) {
        for (word, at) in bytes.as_chunks().0.iter().zip((offset..self.layout.ring_bytes()).step_by(8)) {
            self.link.post(at, u64::from_le_bytes(*word));
        }
    }

    async fn load(&self, place: Place, len_bytes: usize) -> IoBuf {
        let mut buf = IoBuf::zeroed(len_bytes);
        self.link.read(place, &mut buf).await.unwrap();
        buf
    }

    /// The step's slot and sequence number are how far they are off. Says whether they are right.
    fn submit(&mut self, step: &Step) -> bool {
        let queue = u32::from(step.tag & 1);
        let mut command = Command::new_zeroed();
        let position = self.tails[queue as usize];
        self.tails[queue as usize] += 1;
        let slot = (position % DEPTH) as u16;
        let sequence = u64::from(position) + 1;
        (command.slot, command.sequence) = (slot.into(), sequence.into());
        step.flip(command.as_mut_bytes());
        self.store(self.layout.held(queue, slot.into()), command.as_bytes());
        self.store(self.layout.entry(queue, position.into()), command.as_bytes());
        self.store(self.layout.doorbell(0), self.tails.map(u32::to_le_bytes).as_flattened());
        (command.slot.get(), command.sequence.get()) == (slot, sequence)
    }

    /// The status of the queue's last command.
    async fn status(&self, queue: u32) -> Option<Status> {
        let tail = self.tails[queue as usize];
        let word = self.load(Place::Rings(self.layout.completion(queue, (tail - 1) % DEPTH)), 8).await;
        let word = u64::from_le_bytes(word.as_chunks().0[0]);
        (word >> 16 == u64::from(tail)).then_some(Status(word as u16))
    }
}

/// While the protocol is kept, any entry gets a status. The input gets through if all of them succeed.
pub fn run(input: &[u8]) -> bool {
    let node = Node::new();
    let (settings, steps) = script::decode(input);
    let layout = Layout::new(2, DEPTH).unwrap();
    let region = (settings & REMOTE).into();
    let link: Arc<NewLink> = if settings & REMOTE != 0 {
        let client = Client::new(1, &[layout.ring_bytes() as usize, DATA_BYTES], false);
        Arc::new(move |reactor| client.link(reactor))
    } else {
        let (memory, _) = SharedMemory::create(layout).unwrap();
        Arc::new(move |_| memory.link())
    };
    let reactor = node.reactor.clone();
    let tenant = node.tenant.clone();
    node.run(async move {
        let mut kernel = Kernel { link: link(&reactor), layout, tails: [0; 2] };
        let attach = |resumption| {
            let link = link.clone();
            Attachment::resume(reactor.peers(), &tenant, layout, resumption, move |reactor| link(reactor))
        };
        let mut attachment = attach(None);
        let mut is_orderly = true;
        let mut all_succeeded = true;
        for step in steps {
            match step.tag & 6 {
                SUBMIT => {
                    is_orderly &= kernel.submit(&step);
                    let mut status = None;
                    for _ in 0..if is_orderly { 100 } else { 1 } {
                        reactor.sleep(PAUSE).await;
                        status = kernel.status((step.tag & 1).into()).await;
                        if status.is_some() {
                            break;
                        }
                    }
                    assert!(status.is_some() || !is_orderly, "an entry got no status");
                    all_succeeded &= status == Some(Status::SUCCESS);
                    continue;
                }
                SUBMIT_AND_GO_ON => _ = kernel.submit(&step),
                SCRIBBLE => {
                    let (first, words) = step.bytes.split_first().unwrap_or((&0, &[]));
                    kernel.store(u64::from(*first) * 8, words);
                }
                _ => {
                    attachment.suspend();
                    attachment.drained().await;
                    attachment = attach(Some(Resumption::default()));
                }
            }
            is_orderly = false;
        }
        reactor.sleep(PAUSE).await;
        attachment.detach();
        reactor.timeout(Duration::from_secs(10), attachment.drained()).await.expect("the attachment drains");
        assert_not_stale(&kernel.load(Place::Data(DataPointer { region, offset: 0 }), DATA_BYTES / 4).await);
        all_succeeded
    })
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seeds = |settings: u8| {
        let data = DataPointer { region: settings.into(), offset: 4096 };
        let read = Command::read(1, 3, 2, data);
        let write = Command::write(1, 3, 2, data);
        let submit = |commands: &[Command]| -> Vec<_> {
            commands.iter().map(|command| Step::new(SUBMIT, command.as_bytes())).collect()
        };
        let resumed = vec![
            Step::new(SUBMIT_AND_GO_ON, write.as_bytes()),
            Step::new(SUBMIT_AND_GO_ON | 1, read.as_bytes()),
            Step::new(SCRIBBLE, [24; 9]),
            Step::new(RESUME, []),
        ];
        [
            submit(&[write.force_unit_access(), read, Command::flush(1), Command::read(2, 0, 1, data)]),
            submit(&[write.only_bytes(100, 5000), read.only_bytes(4095, 2)]),
            submit(&[Command::read(4, 3, 2, data), Command::read(4, 0, 1, data).only_bytes(8, 512)]),
            submit(&[Command::write_zeroes(1, 2, 3), Command::trim(1, 2, 3)]),
            [resumed, submit(&[read])].concat(),
        ]
        .map(|steps| script::encode(settings, steps))
    };
    [0, REMOTE].into_iter().flat_map(seeds).collect()
}
