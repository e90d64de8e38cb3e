//! The tenant scheduler: admission control for reads, writes and other commands. It delays commands and never
//! fails them. `docs/qos.md` gives the contract, and [`Limits`], [`Share`] and [`Caps`] are a tenant's part of it.
//!
//! # A command's way
//!
//! `forebay-volume` takes each read and write through three stages before it grants it:
//!
//! 1. **The tenant's limits** (`limits/`). Each limit is a *token bucket*, and a command takes tokens from every
//!    bucket that applies to it. The buckets are the tenant's [`Quota`], which all reactors share. A command
//!    that finds one empty waits, first in first out, at its reactor's [`RateLimiter`].
//! 2. **The pool's capacity** (`pool/capacity.rs`). A [`Pool`] is a set of back ends that contend, and has token
//!    buckets of its own. When they run empty, *weighted fair queueing* (`pool/fair_queue.rs`) decides who is
//!    next: tenants that are behind their reserved rate, then the classes at 16 : 4 : 1, and within a class the
//!    tenants by weight.
//! 3. **The tenant's buffer memory** (`memory.rs`), a *counting semaphore* of bytes on each reactor.
//!
//! A granted command may still delay a higher class, by filling the back end's queue or by keeping the reactor
//! busy. So while a higher class is present, each call to the back end passes two more stages. Beside a latency
//! tenant, commands are also cut into chunks.
//!
//! 4. **The pool's congestion window** (`pool/window.rs`) bounds the bytes that lower classes have in
//!    flight. `pool/congestion_control.rs` steers it like TCP's AIMD window, with the higher class's latency in the
//!    place of packet loss: a slow start, a multiplicative decrease at each slow command, and a small increase at each
//!    quick one.
//! 5. **The reactor's turn budget** (`pool/turn_budget.rs`) bounds the bytes that they copy or encrypt in one turn.
//!
//! Both hand out their room by the same weighted fair queueing. A [`Flow`], which is one tenant's traffic into one
//! pool from one reactor, takes commands through stages 2, 4 and 5.
//!
//! GCM holds a write back until its tags are stored, and adds traffic of its own. So its writes are only *staged* at
//! stage 4, which shares them out, and what it sends to the back end passes a second window of the same size, the
//! *back-end window*, through a [`BackEndFlow`].
//!
//! # Threads
//!
//! A stage that has nothing to do costs a few loads. Reactors take tokens and room from shared state in batches and
//! spend them locally, so the rate at which they take locks does not grow with the rate of commands. The scheduler
//! has no thread of its own: a queue has a task on its reactor for as long as commands wait in it.
//!
//! # Beside the scheduler
//!
//! - Linux times a command out after 30 s, so a limit must not hold an NVMe-oF host's command for that long. All
//!   that follows from this, including debt, is in `limits/host_timeout/`.
//! - The [`Ledger`] caps what a tenant holds while it is connected. It refuses rather than delays.

#![forbid(unsafe_code)]

mod cost;
mod fleet;
mod flow;
mod ledger;
mod limits;
mod memory;
mod pool;
mod terms;
mod token_bucket;
mod wait_queue;

pub use cost::{CHUNK_BYTES, Cost, Direction, MIN_CHUNK_BYTES};
pub use fleet::{Consumption, FleetTerms, Lease};
pub use flow::{BackEndFlow, Flow, WindowPermit};
pub use ledger::{CapPermit, Holdings, Ledger, OverCap};
pub use limits::{Backlog, Quota, RateLimiter, TimeoutGuard};
pub use memory::{Allowance, FrontEnd, Memory, MemoryPermit};
pub use pool::{Member, Pool, TURN_BYTES};
pub use terms::{
    Bandwidth, CapCount, Caps, Class, IndexMemoryCap, Limits, Ops, PinnedMemory, PooledMemory, Rates, Share,
};
pub use wait_queue::Throttled;
