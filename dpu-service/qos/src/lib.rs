//! The tenant scheduler. It delays commands and never fails them. `docs/qos.md` describes the contract.
//!
//! A command passes up to five stages, each of which costs a load or two while it has nothing to do:
//!
//! 1. The tenant's limits: one [`Budget`], which each reactor draws on through its [`Gate`].
//! 2. The capacity of its volume's [`Pool`], shared out by reservation, class and weight.
//! 3. The tenant's [`Memory`] on its reactor.
//! 4. While a higher class uses the pool, a window that bounds what is in flight at the back end.
//! 5. While a latency tenant uses the reactor or the pool, a turnstile that bounds the work of one turn.
//!
//! A [`Flow`] takes a command through those of the pool. Reactors draw on shared state in batches, so
//! the rate at which they take its locks does not grow with the rate of commands.

mod arbiter;
mod backlog;
mod budget;
mod capacity;
mod caps;
mod fair;
mod flow;
mod gate;
mod limits;
mod line;
mod memory;
mod meter;
mod pool;
mod share;
mod terms;
mod turnstile;
mod window;

pub use backlog::Backlog;
pub use budget::Budget;
pub use caps::{Claim, Holdings, Ledger, OverCap};
pub use flow::{Flow, Piece, SLICE_BYTES};
pub use gate::Gate;
pub use limits::{Cost, Direction};
pub use memory::{Allowance, FrontEnd, Held, Memory};
pub use pool::Pool;
pub use share::Member;
pub use terms::{Bandwidth, CapCount, Caps, Class, Limits, Ops, PinnedMemory, PooledMemory, Rates, Share};
pub use turnstile::TURN_BYTES;
