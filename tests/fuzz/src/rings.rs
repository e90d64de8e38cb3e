//! Any entries in a client's rings, and any scribbles over them, on a mapped link and on a remote one.

use std::time::Duration;

use forebay_doubles::ring::RingClient;
use forebay_nvme::Status;
use forebay_queue::{Command, DataPointer, Layout};
use forebay_rings::{Place, Resumption};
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

fn slot_of(sequence: u64) -> u16 {
    ((sequence - 1) % u64::from(DEPTH)) as u16
}

/// The step's slot and sequence number are how far they are off. Says whether they are right.
fn submit(client: &RingClient, step: &Step) -> bool {
    let queue = u32::from(step.tag & 1);
    let sequence = client.tail(queue) + 1;
    let slot = slot_of(sequence);
    let mut command = Command { slot: slot.into(), sequence: sequence.into(), ..Command::new_zeroed() };
    step.flip(command.as_mut_bytes());
    client.submit_as_is(queue, slot, command);
    (command.slot.get(), command.sequence.get()) == (slot, sequence)
}

/// While the protocol is kept, any entry gets a status. The input gets through if all of them succeed.
pub fn run(input: &[u8]) -> bool {
    let node = Node::new();
    let (settings, steps) = script::decode(input);
    let layout = Layout::new(2, DEPTH).unwrap();
    let client = match settings & REMOTE {
        0 => RingClient::shared(layout),
        _ => RingClient::remote(layout, 1, &[DATA_BYTES], false),
    };
    let reactor = node.reactor.clone();
    let tenant = node.tenant.clone();
    node.run(async move {
        let attach = |resumption| client.attach(reactor.peers(), &tenant, resumption);
        let mut attachment = attach(None);
        let mut is_orderly = true;
        let mut all_succeeded = true;
        for step in steps {
            match step.tag & 6 {
                SUBMIT => {
                    is_orderly &= submit(&client, &step);
                    let queue = u32::from(step.tag & 1);
                    let sequence = client.tail(queue);
                    let mut status = None;
                    for _ in 0..if is_orderly { 100 } else { 1 } {
                        reactor.sleep(PAUSE).await;
                        status = client.status(queue, slot_of(sequence), sequence);
                        if status.is_some() {
                            break;
                        }
                    }
                    assert!(status.is_some() || !is_orderly, "an entry got no status");
                    all_succeeded &= status == Some(Status::SUCCESS);
                    continue;
                }
                SUBMIT_AND_GO_ON => _ = submit(&client, &step),
                SCRIBBLE => {
                    let (first, words) = step.bytes.split_first().unwrap_or((&0, &[]));
                    let offset = u64::from(*first) * 8;
                    let room = (layout.ring_bytes() - offset) as usize;
                    client.store(Place::Rings(offset), &words[..words.len().min(room)]);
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
        assert_not_stale(&client.load(Place::Data(client.data(0)), DATA_BYTES / 4));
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
