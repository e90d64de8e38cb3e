//! Keeps the marks of unflushed writes in the client's rings, where they outlive the service. Each reactor
//! writes those of its own queues.
//!
//! A mark is posted before its write's completion, and so is visible first. It may stay for a moment too long.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use forebay_queue::{MARKS_PER_QUEUE, Mark};
use forebay_volume::Volume;

use super::shared::Shared;
use crate::link::interface::Link;

pub(crate) struct Marks {
    link: Rc<dyn Link>,
    shared: Arc<Shared>,
    first_queue: u32,
    /// What has been posted to each place.
    places: RefCell<Vec<Option<Mark>>>,
    /// The volume of the latest write to each NSID that has a mark.
    volumes: RefCell<BTreeMap<u16, Arc<Volume>>>,
    clearings: Cell<u64>,
}

impl Marks {
    pub fn new(link: Rc<dyn Link>, shared: Arc<Shared>, queues: Range<u32>) -> Self {
        Self {
            link,
            shared,
            first_queue: queues.start,
            places: vec![None; queues.len() * MARKS_PER_QUEUE as usize].into(),
            volumes: RefCell::default(),
            clearings: Cell::new(0),
        }
    }

    fn post(&self, place: usize, mark: Option<Mark>) {
        let queue = self.first_queue + place as u32 / MARKS_PER_QUEUE;
        let offset = self.shared.layout.mark(queue, place as u32 % MARKS_PER_QUEUE);
        self.link.post(offset, mark.map_or(Mark::NONE, Mark::to_word));
    }

    /// Marks a write that began at this count of losses. Says whether there was a place for it.
    pub fn set(&self, nsid: u32, volume: &Arc<Volume>, losses: u64) -> bool {
        let Ok(nsid) = u16::try_from(nsid) else { return false };
        let mut places = self.places.borrow_mut();
        let own = places.iter().position(|mark| mark.is_some_and(|mark| mark.nsid == nsid));
        let Some(place) = own.or_else(|| places.iter().position(Option::is_none)) else { return false };
        if places[place].is_none_or(|mark| mark.losses > losses) {
            places[place] = Some(Mark { nsid, losses });
            self.post(place, places[place]);
        }
        let mut volumes = self.volumes.borrow_mut();
        if !volumes.get(&nsid).is_some_and(|known| Arc::ptr_eq(known, volume)) {
            volumes.insert(nsid, volume.clone());
        }
        true
    }

    pub fn nsids(&self) -> BTreeSet<u32> {
        self.places.borrow().iter().flatten().map(|mark| mark.nsid.into()).collect()
    }

    /// Forgets the writes that a volume's close has made durable. If it was dropped, no flush could.
    pub fn forget_closed(&self) {
        self.volumes.borrow_mut().retain(|nsid, volume| {
            if !volume.is_closed() {
                return true;
            }
            let binding = self.shared.bindings.get((*nsid).into());
            let coverage = binding.unflushed.start_flush(0);
            // Asked again, since it may have opened and been written meanwhile.
            if volume.is_closed() && coverage.oldest == Some(volume.losses()) {
                self.shared.bindings.clear(&binding, coverage.flushes);
            }
            false
        });
    }

    /// Takes back the marks of writes that have been forgotten, on any reactor.
    pub fn refresh(&self) {
        let clearings = self.shared.bindings.clearings();
        if self.clearings.replace(clearings) == clearings {
            return;
        }
        for (place, posted) in self.places.borrow_mut().iter_mut().enumerate() {
            let Some(Mark { nsid, .. }) = *posted else { continue };
            let oldest = self.shared.bindings.get(nsid.into()).unflushed.oldest();
            let current = oldest.map(|losses| Mark { nsid, losses });
            if std::mem::replace(posted, current) != current {
                self.post(place, current);
            }
            if current.is_none() {
                self.volumes.borrow_mut().remove(&nsid);
            }
        }
    }

    /// Takes over the marks of all queues, whose `bytes` an earlier attachment has left.
    pub fn restore(&self, bytes: &[u8]) {
        self.shared.bindings.restore(Mark::places(bytes).flatten());
        let ours = Mark::places(bytes).skip((self.first_queue * MARKS_PER_QUEUE) as usize);
        for (place, mark) in self.places.borrow_mut().iter_mut().zip(ours) {
            *place = mark;
        }
    }
}
