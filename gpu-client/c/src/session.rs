//! What a `forebay_client` holds: the attachment, and the buffers and queues that C names by address.

use std::collections::{BTreeMap, BTreeSet};

use forebay_gpu_client::{Buffer, Client, DataPointer};
use parking_lot::Mutex;
use zerocopy::IntoBytes;

use crate::failure::{Failure, invalid};
use crate::store::{Stores, Target};

/// One of the attachment's 255 holds the queues.
const MAX_BUFFERS: usize = 254;
// limit: session.queues
const MAX_QUEUES: usize = 4096;
/// The most threads that a block has.
// limit: session.depth
const MAX_DEPTH: u32 = 1024;
/// The size of a `forebay_queue`: the client's address, and the depth.
const QUEUE_BYTES: usize = 16;

pub struct Session {
    pub(crate) client: Client,
    pub(crate) stores: Stores,
    pid: u32,
    buffers: Mutex<BTreeMap<usize, Buffer>>,
    queues: Mutex<Queues>,
}

/// One table holds them all, because freeing GPU memory would wait for the kernels of other queues.
struct Queues {
    table: Buffer,
    in_use: BTreeSet<usize>,
}

fn check_room(buffers: &BTreeMap<usize, Buffer>) -> Result<(), Failure> {
    match buffers.len() < MAX_BUFFERS {
        true => Ok(()),
        false => Err(invalid(format!("a client has at most {MAX_BUFFERS} buffers"))),
    }
}

impl Session {
    pub(crate) fn new(target: Target) -> Result<Self, Failure> {
        let client = Client::attach(&target.control, &target.tenant, target.options.clone())?;
        let stores = Stores::new(target, &client);
        let queues = Queues { table: client.alloc(MAX_QUEUES * QUEUE_BYTES)?, in_use: BTreeSet::new() };
        Ok(Self { client, stores, pid: std::process::id(), buffers: Mutex::default(), queues: queues.into() })
    }

    pub(crate) fn in_this_process(&self) -> Result<&Self, Failure> {
        let forked = "the client belongs to the process that this one was forked from; attach anew";
        if self.pid == std::process::id() { Ok(self) } else { Err(invalid(forked)) }
    }

    pub(crate) fn alloc(&self, len_bytes: usize) -> Result<usize, Failure> {
        if len_bytes == 0 {
            return Err(invalid("a buffer cannot be empty"));
        }
        check_room(&self.buffers.lock())?;
        let buffer = self.client.alloc(len_bytes)?;
        let address = buffer.address() as usize;
        self.buffers.lock().insert(address, buffer);
        Ok(address)
    }

    /// # Safety
    /// As for [`Client::register`].
    pub(crate) unsafe fn register(&self, address: usize, len_bytes: usize) -> Result<(), Failure> {
        let end = address.checked_add(len_bytes).filter(|end| address != 0 && *end > address);
        let end = end.ok_or_else(|| invalid(format!("{len_bytes} bytes at {address:#x} are no buffer")))?;
        let mut buffers = self.buffers.lock();
        let below = buffers.range(..end).next_back();
        if let Some((start, _)) = below.filter(|(start, buffer)| *start + buffer.len_bytes() > address) {
            let message = format!("it overlaps the buffer at {start:#x}");
            return Err(Failure { errno: libc::EEXIST, message });
        }
        check_room(&buffers)?;
        // SAFETY: the caller's promise.
        buffers.insert(address, unsafe { self.client.register(address as u64, len_bytes)? });
        Ok(())
    }

    pub(crate) fn release(&self, address: usize) -> Result<(), Failure> {
        // Dropped outside the lock, since freeing it can wait for kernels.
        let buffer = self.buffers.lock().remove(&address);
        buffer.map(drop).ok_or_else(|| invalid(format!("no buffer starts at {address:#x}")))
    }

    pub(crate) fn data_pointer(&self, address: usize) -> Result<DataPointer, Failure> {
        match self.buffers.lock().range(..=address).next_back() {
            Some((start, buffer)) if address - start < buffer.len_bytes() => {
                Ok(buffer.data_pointer((address - start) as u64))
            }
            _ => Err(invalid(format!("{address:#x} is in no registered buffer"))),
        }
    }

    pub(crate) fn create_queue(&self, depth: u32) -> Result<usize, Failure> {
        if !(1..=MAX_DEPTH).contains(&depth) {
            return Err(invalid(format!("a queue's depth is 1 to {MAX_DEPTH}, not {depth}")));
        }
        let Queues { table, in_use } = &mut *self.queues.lock();
        let start = table.address() as usize;
        let vacant =
            (0..MAX_QUEUES).map(|index| start + index * QUEUE_BYTES).find(|queue| !in_use.contains(queue));
        let full =
            || Failure { errno: libc::ENOSPC, message: format!("a client has at most {MAX_QUEUES} queues") };
        let queue = vacant.ok_or_else(full)?;
        table.upload(queue - start, [self.client.address(), depth.into()].as_bytes())?;
        in_use.insert(queue);
        Ok(queue)
    }

    pub(crate) fn destroy_queue(&self, queue: usize) -> Result<(), Failure> {
        let Queues { table, in_use } = &mut *self.queues.lock();
        if !in_use.remove(&queue) {
            return Err(invalid(format!("{queue:#x} is no queue of this client")));
        }
        // With a depth of zero, a kernel that still has the pointer gets errors.
        Ok(table.upload(queue - table.address() as usize + 8, &[0; 8])?)
    }
}
