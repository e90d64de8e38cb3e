//! Fences our own controllers that were lost, by a failed path or by a crash of the last process. Until then
//! their writes could still land, so new ones wait. Runs on the device's home reactor.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use forebay_reactor::{Instant, Reactor};

use super::path::Path;
use super::state::DeviceState;
use crate::initiator::controller::{Admin, Association};

pub(crate) struct LostControllers {
    pub reactor: Reactor,
    pub device: Arc<DeviceState>,
    /// The admin queues of the live controllers, any of which may be able to fence a lost one.
    pub admins: RefCell<Vec<Rc<Admin>>>,
}

impl LostControllers {
    /// Fences the controllers of a process that crashed by time.
    pub fn outwait_crash(&self, path: &Path, admin: &Admin) {
        let expiry = self.device.host.crashed.get().map(|crashed| *crashed + admin.longest_life());
        let Some(expiry) = expiry.filter(|expiry| *expiry > self.reactor.now()) else { return };
        let mut crash_guards = self.device.crash_guards.lock();
        let Some(guards) = &mut *crash_guards else { return };
        path.note("writes wait until the controllers of the process that crashed are fenced");
        guards.push((expiry, self.device.barrier.raise()));
        let device = self.device.clone();
        let reactor = self.reactor.clone();
        self.reactor.spawn(async move {
            reactor.sleep_until(expiry).await;
            if let Some(guards) = &mut *device.crash_guards.lock() {
                guards.retain(|(until, _)| *until > expiry);
            }
        });
    }

    /// Lets writes go on once a lost controller can change no more data: when its target confirms that,
    /// or at `expiry`.
    pub async fn fence(&self, path: &Path, lost: &Association, expiry: Instant) {
        let counters = &self.device.counters;
        let asked = self.reactor.timeout(expiry - self.reactor.now(), self.ask_to_fence(lost)).await;
        let (counter, how) = match asked {
            Ok(()) => (&counters.fenced_by_command, "its target has fenced it"),
            Err(_) => (&counters.fenced_by_time, "its keep-alive time has run out"),
        };
        if lost.note_fenced() {
            counter.fetch_add(1, Ordering::Relaxed);
            let cntlid = lost.info.queue.cntlid;
            path.note(&format!("writes go on after the loss of controller {cntlid}: {how}"));
        }
    }

    async fn ask_to_fence(&self, lost: &Association) {
        let Some(fence) = lost.info.fence else { return std::future::pending().await };
        let mut changes = self.device.watch();
        loop {
            let is_sibling = |admin: &&Rc<Admin>| {
                admin.vendor_data().is_some_and(|vendor| vendor.target_token == fence.target_token)
            };
            let siblings: Vec<_> = self.admins.borrow().iter().filter(is_sibling).cloned().collect();
            // All at once, since any of them may be on a path that has died unnoticed.
            let attempts = siblings.iter().map(|admin| Box::pin(admin.run("Fence", fence.command())));
            if !siblings.is_empty() && futures_util::future::select_ok(attempts).await.is_ok() {
                return;
            }
            let _ = changes.changed().await;
        }
    }
}
