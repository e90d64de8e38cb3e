//! An honest tenant: a ring client and a host, whose lanes run random commands past the oracle.

use std::cell::Cell;
use std::rc::Rc;

use forebay_nvme::Status;

use crate::host::Host;
use crate::oracle::Writer;
use crate::plan::{HONEST_VOLUMES, ms};
use crate::random::Random;
use crate::request::{Kind, LONGEST_BLOCKS, Request};
use crate::ring::{self, Ring};
use crate::service::Service;
use crate::stamps::BLOCK_CELLS;
use crate::world::World;

/// The first are the ring's, and the rest the host's.
pub const LANES: usize = 2 * ring::LANES;
const LAST_LANE: usize = LANES - 1;

pub struct Client {
    pub ring: Rc<Ring>,
    pub host: Host,
    world: Rc<World>,
    tenant: usize,
    busy: [Cell<bool>; LANES],
}

impl Client {
    pub fn new(world: &Rc<World>, tenant: usize, service: &Service) -> Rc<Self> {
        let ring = Ring::attach(world, tenant, service);
        let host = Host::new(world, tenant);
        Rc::new(Self { ring, host, world: world.clone(), tenant, busy: Default::default() })
    }

    pub fn is_idle(&self) -> bool {
        !self.busy.iter().any(Cell::get)
    }

    /// Gives `lane` this work, unless it has some.
    pub fn start(self: &Rc<Self>, lane: usize, work: impl AsyncFnOnce(&Self) + 'static) {
        let this = self.clone();
        if !self.busy[lane].replace(true) {
            self.world.reactor.spawn(async move {
                work(&this).await;
                this.busy[lane].set(false);
            });
        }
    }

    pub async fn run_random(&self, lane: usize, random: &Random, count: u64) {
        for _ in 0..count {
            self.run(lane, self.choose(random, lane < ring::LANES)).await;
        }
    }

    fn own_volumes(&self) -> [usize; 2] {
        [2 * self.tenant, 2 * self.tenant + 1]
    }

    fn choose(&self, random: &Random, splits_blocks: bool) -> Request {
        let volume =
            if random.one_in(8) { random.index(HONEST_VOLUMES) } else { random.pick(&self.own_volumes()) };
        let kind = match random.below(24) {
            0..10 => Kind::Write { fua: random.one_in(6) },
            10 => random.pick(&[Kind::Zeroes, Kind::Trim]),
            11 if self.own_volumes().contains(&volume) => Kind::Flush,
            _ => Kind::Read,
        };
        // Commands collide at the start, across GCM's first two pages of tags, and at the end, which moves.
        let size = self.world.oracle.borrow().accounts[volume].blocks;
        let first = random.pick(&[0, 58, size - 8]) + random.below(8);
        let end = size.min(first + random.pick(&[1, 1, 1, 2, 3, 5, LONGEST_BLOCKS]));
        let mut cells = first * BLOCK_CELLS..end * BLOCK_CELLS;
        if splits_blocks && matches!(kind, Kind::Read | Kind::Write { .. }) && random.one_in(2) {
            cells.start += random.below(BLOCK_CELLS);
            cells.end = (cells.end - random.below(BLOCK_CELLS)).max(cells.start + 1);
        }
        Request { volume, kind, cells, version: 0 }
    }

    async fn run(&self, lane: usize, request: Request) -> Option<Status> {
        let World { oracle, reactor, trace, plan, .. } = &*self.world;
        let writer = if lane < ring::LANES { Writer::Rings } else { Writer::Host };
        if writer == Writer::Host {
            self.host.connect().await;
        }
        let ticket = oracle.borrow_mut().begin(self.tenant, writer, request, reactor.now());
        trace.log(format!("{}.{lane} {:?}", self.tenant, ticket.request));
        let outcome = match writer {
            Writer::Rings => self.ring.run(lane, &ticket.request).await,
            Writer::Host => self.host.run(lane, &ticket.request).await,
        };
        let status = outcome.as_ref().map(|(status, _)| *status);
        trace.log(format!("{}.{lane} {status:?}", self.tenant));
        oracle.borrow_mut().end(&ticket, &outcome, &plan.borrow(), reactor.now(), trace);
        status
    }

    /// With all faults mended: has both writers flush each of its volumes, after which none may fail, and reads it whole.
    pub fn audit(self: &Rc<Self>) {
        for (volume, lane) in self.own_volumes().into_iter().zip([LAST_LANE, LAST_LANE - 1]) {
            self.start(lane, async move |this| {
                let request = |kind, cells| Request { volume, kind, cells, version: 0 };
                for lane in [lane, lane - ring::LANES] {
                    let mut failures = 0;
                    while this.run(lane, request(Kind::Flush, 0..1)).await != Some(Status::SUCCESS) {
                        failures += 1;
                        assert!(failures < 4, "volume {volume} cannot be flushed, though all is mended");
                        this.world.reactor.sleep(ms(1)).await;
                    }
                }
                this.world.oracle.borrow_mut().accounts[volume].is_troubled = false;
                let cells = this.world.oracle.borrow().accounts[volume].blocks * BLOCK_CELLS;
                let step = LONGEST_BLOCKS * BLOCK_CELLS;
                for first in (0..cells).step_by(step as usize) {
                    while this.run(lane, request(Kind::Read, first..cells.min(first + step))).await.is_none()
                    {
                    }
                }
            });
        }
    }
}
