//! The calls that another service has on one I/O queue, and the replies that it has yet to fetch. Runs on the
//! queue's reactor.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use forebay_nvme::key_value::{Answer, PARKED_REPLIES};
use tokio::sync::Semaphore;

pub(crate) struct Calls {
    /// A call has a permit from before its bytes arrive, which bounds the queue's memory.
    pub turns: Semaphore,
    /// By tag, oldest first.
    parked: RefCell<VecDeque<(u32, Vec<u8>)>>,
    last_tag: Cell<u32>,
}

impl Default for Calls {
    fn default() -> Self {
        Self { turns: Semaphore::new(PARKED_REPLIES), parked: RefCell::default(), last_tag: Cell::new(0) }
    }
}

impl Calls {
    /// Parks a reply that is too long for a result, in the place of the oldest if there are too many.
    pub fn answer(&self, reply: &[u8]) -> Answer {
        let mut bytes = [0; Answer::INLINE_BYTES];
        if let Some(place) = bytes.get_mut(..reply.len()) {
            place.copy_from_slice(reply);
            return Answer::Inline { len: reply.len() as u8, bytes };
        }
        let mut parked = self.parked.borrow_mut();
        if parked.len() == PARKED_REPLIES {
            parked.pop_front();
        }
        self.last_tag.update(|tag| tag.wrapping_add(1));
        parked.push_back((self.last_tag.get(), reply.into()));
        Answer::Parked { len_bytes: reply.len() as u32, tag: self.last_tag.get() }
    }

    pub fn take(&self, tag: u32) -> Option<Vec<u8>> {
        let mut parked = self.parked.borrow_mut();
        let position = parked.iter().position(|(its_tag, _)| *its_tag == tag)?;
        parked.remove(position).map(|(_, reply)| reply)
    }
}
