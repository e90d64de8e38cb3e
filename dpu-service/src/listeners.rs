//! NVMe-oF listeners, which this version refuses.

use std::sync::Arc;

use forebay_block::Health;
use forebay_document::{Endpoint, Fault};
use forebay_reactor::Handle;

use crate::live::Live;
use crate::state::State;

pub(crate) struct Listeners;

pub(crate) struct Reserved;

impl Listeners {
    pub fn new(_: &Arc<[Handle]>) -> Self {
        Self
    }

    pub async fn reserve(&self, _: &State, next: &mut State) -> Result<Reserved, Fault> {
        match next.document.listeners.is_empty() {
            true => Ok(Reserved),
            false => Err(Fault::new("listeners", "not supported by this version")),
        }
    }

    pub async fn revoke(&self, _: &Live, _: &State) {}

    pub async fn update(&self, _: &Live, _: Reserved) {}

    pub fn report<'a>(&self, _: &'a State) -> Vec<(&'a Endpoint, String, Health)> {
        Vec::new()
    }

    pub async fn shut_down(&self) {}
}
