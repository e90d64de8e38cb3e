//! Posts completion words, never ahead of the payloads that they announce. Runs on the queues' reactor.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use forebay_block::IoBuf;
use forebay_nvme::Status;
use forebay_queue::DataPointer;

use crate::Place;
use crate::queues::Queues;

pub(crate) struct Completion {
    /// The index among this reactor's queues.
    pub queue: usize,
    pub slot: u16,
    pub sequence: u64,
    pub status: Status,
}

#[derive(Default)]
struct Batch {
    completions: Vec<Completion>,
    /// A place in each region that the batch's payloads went to.
    regions: Vec<DataPointer>,
}

/// Reads whose payloads may not be visible yet, on a link that does not order its writes.
#[derive(Default)]
pub(crate) struct Completions {
    waiting: RefCell<Batch>,
    spare: Cell<Batch>,
    flushing: Cell<bool>,
}

pub(crate) fn complete(queues: &Rc<Queues>, completion: Completion, delivered: Option<DataPointer>) {
    let Some(data) = delivered.filter(|_| !queues.link.orders_writes()) else {
        return post(queues, &completion);
    };
    let mut batch = queues.completions.waiting.borrow_mut();
    batch.completions.push(completion);
    if !batch.regions.iter().any(|known| known.region == data.region) {
        batch.regions.push(data);
    }
    if !queues.completions.flushing.replace(true) {
        queues.reactor.spawn(flush(queues.clone()));
    }
}

/// Reading a region back pushes earlier writes into it. One read serves a whole batch.
async fn flush(queues: Rc<Queues>) {
    let Completions { waiting, spare, flushing } = &queues.completions;
    let mut probe = IoBuf::new(1);
    while !waiting.borrow().completions.is_empty() {
        let mut batch = waiting.replace(spare.take());
        for data in batch.regions.drain(..) {
            if let Err(down) = queues.link.read(Place::Data(data), &mut probe).await {
                return queues.end(down.into());
            }
        }
        batch.completions.drain(..).for_each(|completion| post(&queues, &completion));
        spare.set(batch);
    }
    flushing.set(false);
}

fn post(queues: &Queues, completion: &Completion) {
    let queue = &queues.queues[completion.queue];
    queue.release(completion.slot);
    let word = forebay_queue::completion(completion.sequence, completion.status);
    queues.link.post(queues.layout.completion(queue.id, completion.slot.into()), word);
}
