//! Serves one reactor's queues of one attachment. All of it runs on that reactor.
//!
//! The `poller` fetches entries, `batch` decodes a turn's worth, `parking` holds back those whose volume is not online
//! yet, and `command` runs them. Those for a volume's store go on to `objects`. A resumed attachment begins with
//! `recovery`.

#![forbid(unsafe_code)]

mod batch;
mod command;
mod flush;
mod objects;
mod parking;
mod payload;
pub(crate) mod poller;
mod recovery;
