//! Tells a service manager that the service is ready, alive or stopping. Runs on Tokio, and says nothing
//! unless `NOTIFY_SOCKET` is set.

use std::sync::Arc;
use std::time::Duration;

use forebay_reactor::Handle;
use futures_util::future::join_all;
use sd_notify::NotifyState;

/// Signs of life in each period of the watchdog.
const PINGS: u32 = 4;

pub(crate) fn ready(reactors: &Arc<[Handle]>) {
    notify(NotifyState::Ready);
    if let Some(period) = sd_notify::watchdog_enabled().filter(|period| !period.is_zero()) {
        tokio::spawn(ping_watchdog(reactors.clone(), period / PINGS, || notify(NotifyState::Watchdog)));
    }
}

pub(crate) fn stopping() {
    notify(NotifyState::Stopping);
}

/// A service that has lost a task or a thread is restarted rather than left to limp, in any profile.
pub(crate) fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(std::slice::from_ref(&state)) {
        tracing::warn!("cannot send {state} to the service manager: {error}");
    }
}

/// Each ping needs the control plane and every reactor to have run a task since the one before.
async fn ping_watchdog(reactors: Arc<[Handle]>, pause: Duration, mut alive: impl FnMut()) {
    loop {
        let turns = reactors.iter().map(|reactor| async {
            let mut turn = std::pin::pin!(reactor.call(|_| async {}));
            if let Ok(turned) = tokio::time::timeout(pause, &mut turn).await {
                return turned;
            }
            tracing::warn!("reactor {} has not turned for {pause:?}", reactor.index());
            turn.await
        });
        if join_all(turns).await.contains(&None) {
            return;
        }
        alive();
        tokio::time::sleep(pause).await;
    }
}

#[cfg(test)]
mod tests {
    use forebay_reactor::{Threads, allowed_cores};

    use super::*;

    #[tokio::test]
    async fn one_stuck_reactor_holds_back_the_watchdog_ping() {
        const PAUSE: Duration = Duration::from_millis(1);
        let threads = Threads::start(&[allowed_cores().unwrap()[0]; 2], PAUSE).unwrap();
        let (release, stuck) = std::sync::mpsc::channel::<()>();
        threads.handles()[1].send(move |_| stuck.recv().unwrap_or(()));
        let (alive, mut pings) = tokio::sync::mpsc::unbounded_channel();
        let pinging =
            tokio::spawn(ping_watchdog(threads.handles().clone(), PAUSE, move || alive.send(()).unwrap()));
        assert!(tokio::time::timeout(200 * PAUSE, pings.recv()).await.is_err());
        drop(release);
        for _ in 0..3 {
            pings.recv().await.unwrap();
        }
        drop(threads);
        pinging.await.unwrap();
    }
}
