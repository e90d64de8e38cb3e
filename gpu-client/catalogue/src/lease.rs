//! Lets writers take turns, with nothing but reads and writes. A thread keeps the holder's lease alive.
//!
//! A writer marks eight random cells of one block, and backs off as soon as it sees another's mark. Of two that
//! try at once, at least one sees the other, unless both drew the same cells.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::disk::BLOCK;
use crate::{Disk, Error};

/// The offset of the block.
pub(crate) const LEASE: u64 = BLOCK;
const CELL_BYTES: usize = 16;
const CELLS: usize = BLOCK as usize / CELL_BYTES;
const TAG: [u8; 4] = *b"FBLS";
const HEARTBEAT: Duration = Duration::from_millis(250);
/// A holder is dead once this many looks, about 50 ms apart, have found the block unchanged. Counting looks
/// rather than time gives more to a holder whose I/O is as slow as ours.
const DEAD_AFTER_LOOKS: u32 = 100;

/// The tag, the writer's number and a count of its heartbeats; or zeros.
type Cell = [u8; CELL_BYTES];
const VACANT: Cell = [0; CELL_BYTES];

/// The operating system supplies it, so forked processes draw different ones.
pub(crate) fn random() -> u64 {
    let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
    high ^ low
}

pub(crate) fn is_plausible(block: &[u8]) -> bool {
    block.as_chunks().0.iter().all(|cell: &Cell| *cell == VACANT || cell.starts_with(&TAG))
}

#[derive(Clone)]
struct Contender {
    disk: Arc<dyn Disk>,
    writer: u64,
    places: [usize; 8],
}

fn read_cells(disk: &dyn Disk) -> io::Result<[Cell; CELLS]> {
    let mut cells = [VACANT; CELLS];
    disk.read(LEASE, cells.as_flattened_mut())?;
    Ok(cells)
}

fn write_cell(disk: &dyn Disk, place: usize, cell: &[u8]) -> io::Result<()> {
    disk.write(LEASE + (place * CELL_BYTES) as u64, cell)
}

impl Contender {
    fn new(disk: &Arc<dyn Disk>) -> Self {
        loop {
            let places = random().to_le_bytes().map(usize::from);
            if BTreeSet::from(places).len() == places.len() {
                return Self { disk: disk.clone(), writer: random(), places };
            }
        }
    }

    fn mark(&self, place: usize, beat: u32) -> io::Result<()> {
        write_cell(&*self.disk, place, &[&TAG[..], &self.writer.to_le_bytes(), &beat.to_le_bytes()].concat())
    }

    fn owns(&self, cell: &Cell) -> bool {
        cell[4..12] == self.writer.to_le_bytes()
    }

    /// The places that still have our mark.
    fn marks(&self) -> io::Result<Vec<usize>> {
        let cells = read_cells(&*self.disk)?;
        Ok(self.places.into_iter().filter(|place| self.owns(&cells[*place])).collect())
    }

    /// One of our places, while we hold the lease. A latecomer can wipe one mark before it backs off, and a
    /// late beat can restore one after a waiter has cleared them all.
    fn held_place(&self) -> io::Result<Option<usize>> {
        Ok(self.marks()?.get(1).copied())
    }

    fn try_acquire(&self) -> io::Result<bool> {
        for place in self.places {
            self.mark(place, 0)?;
            if read_cells(&*self.disk)?.iter().any(|cell| *cell != VACANT && !self.owns(cell)) {
                return Ok(false);
            }
        }
        Ok(self.marks()?.len() == self.places.len())
    }

    fn withdraw(&self) -> io::Result<()> {
        self.marks()?.into_iter().try_for_each(|place| write_cell(&*self.disk, place, &VACANT))
    }
}

pub(crate) struct Lease {
    contender: Contender,
    heartbeat: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Lease {
    pub fn take(disk: &Arc<dyn Disk>, keep_waiting: &mut dyn FnMut() -> bool) -> Result<Self, Error> {
        let mut before = [VACANT; CELLS];
        let mut unchanged = 0;
        loop {
            let cells = read_cells(&**disk)?;
            unchanged = if cells == before { unchanged + 1 } else { 0 };
            before = cells;
            if cells == [VACANT; CELLS] {
                let mut lease = Self { contender: Contender::new(disk), heartbeat: None };
                if lease.contender.try_acquire()? {
                    lease.start_beating()?;
                    return Ok(lease);
                }
            } else if unchanged >= DEAD_AFTER_LOOKS || !is_plausible(cells.as_flattened()) && unchanged > 0 {
                let mut stale = (0..CELLS).filter(|place| cells[*place] != VACANT);
                stale.try_for_each(|place| write_cell(&**disk, place, &VACANT))?;
            }
            if !keep_waiting() {
                return Err(Error::GaveUp(disk.name().into()));
            }
            std::thread::sleep(Duration::from_millis(35 + random() % 30));
        }
    }

    fn start_beating(&mut self) -> io::Result<()> {
        let contender = self.contender.clone();
        let (stop, stopped) = mpsc::channel();
        let thread = std::thread::Builder::new().name("forebay-lease".into()).spawn(move || {
            let is_wanted = || stopped.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout);
            for beat in (1..).take_while(|_| is_wanted()) {
                // Whatever goes wrong here, the holder learns of it from `check`.
                if let Ok(Some(place)) = contender.held_place() {
                    let _ = contender.mark(place, beat);
                }
            }
        })?;
        self.heartbeat = Some((stop, thread));
        Ok(())
    }

    pub fn check(&self) -> Result<(), Error> {
        let is_held = self.contender.held_place()?.is_some();
        if is_held { Ok(()) } else { Err(Error::LostLease(self.contender.disk.name().into())) }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.heartbeat.take() {
            drop(stop);
            let _ = thread.join();
        }
        // If this fails, the lease runs out by itself.
        let _ = self.contender.withdraw();
    }
}
