//! A file as a [`Device`]: its geometry, its health and its closing. Any thread may ask.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use forebay_block::{Channel, Device, Geometry, Health, IoOp, Report};
use forebay_reactor::{Op, Reactor};

use super::File;
use super::channel::FileChannel;
use super::descriptor::Damage;
use crate::BackendError;
use crate::health::health_of;

impl File {
    fn health(&self) -> Health {
        let path = &self.path;
        if let Some(damage) = self.descriptor.damage() {
            return Health::Failed(match damage {
                Damage::CutShort => BackendError::CutShort(path.clone()).to_string(),
                Damage::Deleted => format!(
                    "{path:?} has been deleted or replaced, so writes fail; copy the data out before the volume \
                     is closed"
                ),
            });
        }
        if let Some(cause) = self.descriptor.sync_failure() {
            return Health::Failed(format!(
                "a sync of {path:?} failed ({cause}), so unflushed writes may be lost and every flush \
                 fails; mend the disk and restart the service"
            ));
        }
        let problem = self.resident.as_ref().and_then(|it| it.problem());
        match (health_of(format_args!("{path:?}"), &self.failures), problem) {
            (Health::Healthy, Some(problem)) => {
                Health::Degraded(format!("{path:?} is not resident: {problem}"))
            }
            (health, _) => health,
        }
    }
}

impl Device for File {
    fn geometry(&self) -> Geometry {
        Geometry {
            size_bytes: self.len_bytes().next_multiple_of(self.block_size.into()),
            block_size: self.block_size,
            read_only: self.read_only,
            discard_zeroes: !self.descriptor.is_block_device,
            // A file system promises no more than the disk under it does.
            atomic_4k: self.descriptor.is_block_device && self.block_size == 4096,
        }
    }

    fn channel(self: Arc<Self>, reactor: &Reactor) -> Rc<dyn Channel> {
        Rc::new(FileChannel::new(self, reactor))
    }

    fn report(&self) -> Report {
        let engine = self.no_uring.get().map_or("io_uring".into(), |why| format!("thread pool ({why})"));
        let cache =
            self.descriptor.no_direct().map_or("O_DIRECT".into(), |why| format!("page cache ({why})"));
        let mut counters = vec![
            ("backend_errors", self.failures.total()),
            ("backend_retries", self.retries.load(Ordering::Relaxed)),
        ];
        counters.extend(self.resident.as_ref().map(|it| ("resident_bytes", it.locked_bytes() as u64)));
        Report { engine: format!("{engine}, {cache}"), health: self.health(), paths: Vec::new(), counters }
    }

    fn loss_count(&self) -> u64 {
        u64::from(self.descriptor.sync_failure().is_some() || self.descriptor.damage().is_some())
    }

    fn close(self: Arc<Self>, reactor: &Reactor) -> IoOp<'static> {
        let channel = self.clone().channel(reactor);
        Op::new(async move {
            let flushed = channel.flush().await;
            self.descriptor.unlock();
            flushed
        })
    }
}
