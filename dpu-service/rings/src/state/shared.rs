//! What an attachment's reactors and the control plane share. Any thread may use it.

use forebay_queue::Layout;
use forebay_volume::{SessionId, Shards};
use tokio::sync::watch;

use super::bindings::Bindings;
use super::end::End;
use super::traffic::Counters;

pub(crate) struct Shared {
    pub layout: Layout,
    pub session: SessionId,
    pub has_lapsed: bool,
    pub bindings: Bindings,
    pub counters: Shards<Counters>,
    /// Each reactor holds a receiver until its last command has finished.
    pub ending: watch::Sender<Option<End>>,
}

impl Shared {
    pub fn new(layout: Layout, session: SessionId, has_lapsed: bool) -> Self {
        Self {
            layout,
            session,
            has_lapsed,
            bindings: Bindings::default(),
            counters: Shards::default(),
            ending: Default::default(),
        }
    }

    /// The first reason stands.
    pub fn end(&self, reason: End) {
        self.ending.send_if_modified(|end| end.is_none() && end.replace(reason).is_none());
    }
}
