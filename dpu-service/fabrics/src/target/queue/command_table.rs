//! The commands that a queue is working on: which can still be aborted, and which are changing data.

use std::task::Waker;

use forebay_nvme::Command;
use slab::Slab;
use tokio::sync::oneshot;

#[derive(Default)]
pub(crate) struct CommandState {
    cid: u16,
    nsid: u32,
    /// Set while the command waits for something that it may be taken out of.
    pub waker: Option<Waker>,
    pub abortable: bool,
    pub aborted: bool,
    pub storing: bool,
    /// Whether someone waits for its store to end.
    awaited: bool,
}

impl CommandState {
    /// A command that waits for its data notices only when that has come.
    fn abort(&mut self) {
        self.aborted = true;
        if std::mem::take(&mut self.abortable) {
            self.waker.take().into_iter().for_each(Waker::wake);
        }
    }
}

#[derive(Default)]
pub(crate) struct CommandTable {
    pub states: Slab<CommandState>,
    /// How many stores `settlers` wait for.
    awaited: usize,
    settlers: Vec<oneshot::Sender<()>>,
}

impl CommandTable {
    /// Gives the command's slot, unless `depth` commands are here already.
    pub fn enter(&mut self, command: &Command, depth: usize) -> Option<usize> {
        let state =
            CommandState { cid: command.cid.get(), nsid: command.nsid.get(), ..CommandState::default() };
        (self.states.len() < depth).then(|| self.states.insert(state))
    }

    fn all(&mut self) -> impl Iterator<Item = &mut CommandState> {
        self.states.iter_mut().map(|(_, state)| state)
    }

    /// Aborts a command that has not started, and says whether there was one.
    pub fn abort(&mut self, cid: u16) -> bool {
        self.all().find(|state| state.abortable && state.cid == cid).map(CommandState::abort).is_some()
    }

    pub fn abort_namespace(&mut self, nsid: u32) {
        self.all().filter(|state| state.nsid == nsid).for_each(CommandState::abort);
    }

    pub fn wake_all(&mut self) {
        self.all().filter_map(|state| state.waker.take()).for_each(Waker::wake);
    }

    /// Keeps `settled` until the stores that are under way have ended, and says whether there are any.
    pub fn settle(&mut self, settled: oneshot::Sender<()>) -> bool {
        self.all().for_each(|state| state.awaited = state.storing);
        self.awaited = self.all().filter(|state| state.awaited).count();
        if self.awaited > 0 {
            self.settlers.push(settled);
        }
        self.awaited > 0
    }

    pub fn end_store(&mut self, slot: usize) {
        self.states[slot].storing = false;
        if std::mem::take(&mut self.states[slot].awaited) {
            self.awaited -= 1;
            if self.awaited == 0 {
                self.settlers.clear();
            }
        }
    }
}
