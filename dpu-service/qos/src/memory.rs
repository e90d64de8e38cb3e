//! The payloads that one tenant may have in flight on one reactor. Runs on that reactor's thread.
//!
//! Commands can keep their memory for long: at a back end that hangs, or while a host sends no data. So no
//! volume and no front end gets all of it. A command takes room under four bounds, the narrowest first, and
//! so keeps nothing from the others while it waits for its own kind.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use forebay_reactor::Op;

use crate::line::{Line, Ticket};

/// Eighths of the cap: for one volume through one front end, for a front end, for a volume, and for all.
const EIGHTHS: [u64; 4] = [6, 7, 7, 8];

#[derive(Clone, Copy)]
pub enum FrontEnd {
    Rings,
    Hosts,
}

#[derive(Default)]
struct Room {
    held_bytes: Cell<u64>,
    line: Line<u64>,
}

#[derive(Default)]
struct Rooms {
    by_front_end: [Room; 2],
    both: Room,
}

#[derive(Default)]
pub struct Memory {
    cap_bytes: Cell<u64>,
    all: Rooms,
    volumes: RefCell<BTreeMap<u32, Weak<Rooms>>>,
}

impl Memory {
    /// Three quarters of it must hold the largest command. A lower cap takes nothing away.
    pub fn set_cap(&self, cap_bytes: u64) {
        self.cap_bytes.set(cap_bytes);
    }

    /// What earlier allowances for the same namespace still hold counts against this one.
    pub fn allowance(self: &Rc<Self>, nsid: u32, front_end: FrontEnd) -> Allowance {
        let mut volumes = self.volumes.borrow_mut();
        let volume = volumes.get(&nsid).and_then(Weak::upgrade).unwrap_or_else(|| {
            let rooms = Rc::default();
            volumes.retain(|_, rooms| rooms.strong_count() > 0);
            volumes.insert(nsid, Rc::downgrade(&rooms));
            rooms
        });
        Allowance { memory: self.clone(), volume, front_end }
    }
}

/// One front end's way to the memory, for one volume.
pub struct Allowance {
    memory: Rc<Memory>,
    volume: Rc<Rooms>,
    front_end: FrontEnd,
}

impl Allowance {
    #[inline]
    fn bounds(&self) -> [Bound<'_>; 4] {
        let (all, volume, end) = (&self.memory.all, &self.volume, self.front_end as usize);
        let rooms = [&volume.by_front_end[end], &all.by_front_end[end], &volume.both, &all.both];
        std::array::from_fn(|it| Bound {
            room: rooms[it],
            cap_bytes: &self.memory.cap_bytes,
            eighths: EIGHTHS[it],
        })
    }

    /// Dropping the future takes the command out of the line.
    pub async fn take(&self, len_bytes: u64) -> Held<'_> {
        if self.bounds().iter().all(|bound| bound.room.line.is_empty() && bound.fits(len_bytes)) {
            self.bounds().iter().for_each(|bound| bound.add(len_bytes));
        } else {
            Op::new(self.wait(len_bytes)).await;
        }
        Held { allowance: self, len_bytes }
    }

    async fn wait(&self, len_bytes: u64) {
        let mut places = [const { None }; 4];
        for (place, bound) in places.iter_mut().zip(self.bounds()) {
            let place = place.insert(Place { bound, len_bytes, ticket: None });
            let ticket = place.ticket.insert(bound.room.line.join(len_bytes));
            bound.pass_all_that_fit();
            ticket.passed().await;
        }
        // From here on, `Held` answers for the room.
        std::mem::forget(places);
    }
}

#[derive(Clone, Copy)]
struct Bound<'a> {
    room: &'a Room,
    cap_bytes: &'a Cell<u64>,
    eighths: u64,
}

impl Bound<'_> {
    #[inline]
    fn fits(self, len_bytes: u64) -> bool {
        8 * (self.room.held_bytes.get() + len_bytes) <= self.cap_bytes.get() * self.eighths
    }

    #[inline]
    fn add(self, len_bytes: u64) {
        self.room.held_bytes.set(self.room.held_bytes.get() + len_bytes);
    }

    #[inline]
    fn give_back(self, len_bytes: u64) {
        self.room.held_bytes.set(self.room.held_bytes.get() - len_bytes);
        if !self.room.line.is_empty() {
            self.pass_all_that_fit();
        }
    }

    fn pass_all_that_fit(self) {
        while let Some(len_bytes) = self.room.line.front().filter(|len_bytes| self.fits(*len_bytes)) {
            self.add(len_bytes);
            self.room.line.pass_front();
        }
    }
}

/// A waiting command's place under one bound, or its room there once the ticket has passed.
struct Place<'a> {
    bound: Bound<'a>,
    len_bytes: u64,
    ticket: Option<Ticket<'a, u64>>,
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let has_room = self.ticket.take().is_some_and(|ticket| ticket.has_passed());
        // Even without room, its leaving may let a smaller command pass.
        self.bound.give_back(if has_room { self.len_bytes } else { 0 });
    }
}

#[must_use = "dropping it gives the memory back"]
pub struct Held<'a> {
    allowance: &'a Allowance,
    len_bytes: u64,
}

impl Drop for Held<'_> {
    #[inline]
    fn drop(&mut self) {
        self.allowance.bounds().iter().for_each(|bound| bound.give_back(self.len_bytes));
    }
}
