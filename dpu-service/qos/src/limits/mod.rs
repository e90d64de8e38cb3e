//! The first stage: a tenant's own limits, across all its volumes and reactors.

mod host_timeout;
mod quota;
mod rate_limiter;

pub use host_timeout::{Backlog, TimeoutGuard};
pub use quota::Quota;
pub use rate_limiter::RateLimiter;
