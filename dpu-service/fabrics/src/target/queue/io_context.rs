//! An I/O queue's way to its tenant's namespaces. Runs on the queue's reactor.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Deref;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use forebay_block::Lead;
use forebay_nvme::nvm::Blocks;
use forebay_nvme::{Command, Opcode};
use forebay_reactor::Reactor;
use forebay_volume::{Namespace, TenantIo};

use crate::target::state::{HostWriter, Subsystem};
use crate::write_barrier::WriteBarrier;

/// What an I/O queue's commands share.
pub(crate) struct IoContext {
    pub subsystem: Arc<Subsystem>,
    pub barrier: Arc<WriteBarrier>,
    pub tenant: Rc<TenantIo>,
    /// The namespaces that have been found to be the ones that the host means.
    pub checked: RefCell<BTreeMap<u32, Rc<CheckedNamespace>>>,
}

pub(crate) struct CheckedNamespace {
    /// Any change of the tenant's volumes makes another.
    pub namespace: Weak<Namespace>,
    pub writer: HostWriter,
}

/// A namespace that is the one which the host means.
pub(crate) struct HostNamespace {
    pub namespace: Rc<Namespace>,
    pub checked: Rc<CheckedNamespace>,
}

impl Deref for HostNamespace {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.namespace
    }
}

impl IoContext {
    pub fn new(reactor: &Reactor, subsystem: &Arc<Subsystem>, barrier: &Arc<WriteBarrier>) -> Self {
        let tenant = subsystem.tenant.host_io(reactor);
        Self { subsystem: subsystem.clone(), barrier: barrier.clone(), tenant, checked: RefCell::default() }
    }

    pub fn prefetch(&self, command: &Command) {
        if matches!(command.opcode, Opcode::READ | Opcode::WRITE)
            && let Ok(namespace) = self.tenant.namespace(command.nsid.get())
        {
            namespace.prefetch(Blocks::parse(command).lba, Lead::Next);
        }
    }
}
