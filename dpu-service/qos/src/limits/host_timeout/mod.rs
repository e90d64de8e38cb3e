//! Keeps a tenant's limits from holding an NVMe-oF host's command until Linux times it out, after 30 s. Ring clients
//! need none of this: their deadlines stand still while they are throttled.
//!
//! 1. Connect sizes each controller so that a full [`Backlog`] drains within 10 s.
//! 2. The [`TimeoutGuard`] lets a command go ahead of its turn once it has waited for as long as that backlog takes.
//! 3. A lowered limit can leave hosts with more queued than drains in time. Then the guard grants an *overdraft*: the
//!    commands that wait pass at once, and their tokens become [`debt::Debt`], which later commands pay off.

mod backlog;
pub(super) mod debt;
mod guard;

pub use backlog::Backlog;
pub use guard::TimeoutGuard;
