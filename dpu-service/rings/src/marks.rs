//! Keeps the marks of unflushed writes in the client's rings, where they outlive the service. Each reactor
//! writes those of its own queues.
//!
//! A mark is posted before its write's completion, and so is visible first. It may stay for a moment too long.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use forebay_queue::{MARKS_PER_QUEUE, Mark};
use forebay_volume::Volume;

use crate::queues::Queues;

pub(crate) struct Marks {
    /// What has been posted to each place.
    places: RefCell<Vec<Option<Mark>>>,
    /// The volume of the latest write to each NSID that has a mark.
    volumes: RefCell<BTreeMap<u16, Arc<Volume>>>,
    clearings: Cell<u64>,
}

impl Marks {
    pub fn new(queues: usize) -> Self {
        Self {
            places: vec![None; queues * MARKS_PER_QUEUE as usize].into(),
            volumes: RefCell::default(),
            clearings: Cell::new(0),
        }
    }
}

fn post(queues: &Queues, place: usize, mark: Option<Mark>) {
    let queue = queues.queues[0].id + place as u32 / MARKS_PER_QUEUE;
    let offset = queues.layout.mark(queue, place as u32 % MARKS_PER_QUEUE);
    queues.link.post(offset, mark.map_or(Mark::NONE, Mark::to_word));
}

/// Marks a write that began at this count of losses. Says whether there was a place for it.
pub(crate) fn set(queues: &Queues, nsid: u32, volume: &Arc<Volume>, losses: u64) -> bool {
    let Ok(nsid) = u16::try_from(nsid) else { return false };
    let mut places = queues.marks.places.borrow_mut();
    let own = places.iter().position(|mark| mark.is_some_and(|mark| mark.nsid == nsid));
    let Some(place) = own.or_else(|| places.iter().position(Option::is_none)) else { return false };
    if places[place].is_none_or(|mark| mark.losses > losses) {
        places[place] = Some(Mark { nsid, losses });
        post(queues, place, places[place]);
    }
    let mut volumes = queues.marks.volumes.borrow_mut();
    if !volumes.get(&nsid).is_some_and(|known| Arc::ptr_eq(known, volume)) {
        volumes.insert(nsid, volume.clone());
    }
    true
}

pub(crate) fn nsids(queues: &Queues) -> BTreeSet<u32> {
    queues.marks.places.borrow().iter().flatten().map(|mark| mark.nsid.into()).collect()
}

/// Forgets the writes that a volume's close has made durable. If it was dropped, no flush could.
pub(crate) fn forget_closed(queues: &Queues) {
    let bindings = &queues.bindings.shared;
    queues.marks.volumes.borrow_mut().retain(|nsid, volume| {
        if !volume.is_closed() {
            return true;
        }
        let binding = bindings.get((*nsid).into());
        let coverage = binding.unflushed.start_flush(0);
        // Asked again, since it may have opened and been written meanwhile.
        if volume.is_closed() && coverage.oldest == Some(volume.losses()) {
            bindings.clear(&binding, coverage.flushes);
        }
        false
    });
}

/// Takes back the marks of writes that have been forgotten, on any reactor.
pub(crate) fn refresh(queues: &Queues) {
    let bindings = &queues.bindings.shared;
    let clearings = bindings.clearings();
    if queues.marks.clearings.replace(clearings) == clearings {
        return;
    }
    for (place, posted) in queues.marks.places.borrow_mut().iter_mut().enumerate() {
        let Some(Mark { nsid, .. }) = *posted else { continue };
        let current = bindings.get(nsid.into()).unflushed.oldest().map(|losses| Mark { nsid, losses });
        if std::mem::replace(posted, current) != current {
            post(queues, place, current);
        }
        if current.is_none() {
            queues.marks.volumes.borrow_mut().remove(&nsid);
        }
    }
}

/// Takes over the marks of all queues, whose `bytes` an earlier attachment has left.
pub(crate) fn restore(queues: &Queues, bytes: &[u8]) {
    queues.bindings.shared.restore(Mark::places(bytes).flatten());
    let ours = Mark::places(bytes).skip((queues.queues[0].id * MARKS_PER_QUEUE) as usize);
    for (place, mark) in queues.marks.places.borrow_mut().iter_mut().zip(ours) {
        *place = mark;
    }
}
