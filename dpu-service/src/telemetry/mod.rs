//! Reports on the running service.

pub(crate) mod activity;
pub(crate) mod health;
pub(crate) mod metrics;
pub(crate) mod status;
pub(crate) mod watch;
