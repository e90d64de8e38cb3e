//! An I/O queue's way to its tenant's namespaces. Runs on the queue's reactor.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Deref;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use forebay_volume::{Namespace, TenantIo};

use super::calls::Calls;
use crate::target::state::{HostWriter, Subsystem};
use crate::write_barrier::WriteBarrier;

/// What an I/O queue's commands share.
pub(crate) struct IoContext {
    pub subsystem: Arc<Subsystem>,
    pub barrier: Arc<WriteBarrier>,
    pub tenant: Rc<TenantIo>,
    /// The namespaces that have been found to be the ones that the host means.
    pub checked: RefCell<BTreeMap<u32, Rc<CheckedNamespace>>>,
    pub calls: Calls,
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
