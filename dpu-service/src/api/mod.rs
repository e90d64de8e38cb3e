//! The gRPC services. `server` authorizes and limits each call; `control`, `config` and `attach` hand it to the
//! part that does the work. Runs on Tokio.

mod attach;
mod call;
mod config;
mod control;
mod request;
mod server;
mod watch;

pub(crate) use server::Api;
