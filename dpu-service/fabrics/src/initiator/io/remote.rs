//! A device's I/O queues on all reactors. Each reactor connects its own at first use, and then follows the
//! controllers as they come and go.

use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;

use forebay_reactor::{PerReactor, Reactor};

use crate::initiator::controller::{Association, Authenticator, ControllerInfo};
use crate::initiator::error::PathError;
use crate::initiator::fencing::RegistrationKeeper;
use crate::initiator::life::Life;
use crate::initiator::multipath::{DeviceState, IoQueue, IoQueues};
use crate::transport::{self, QueueSetup};

/// Dropping it ends the device's tasks, so channels hold it and the tasks do not.
pub(crate) struct RemoteDevice {
    pub device: Arc<DeviceState>,
    queues: PerReactor<IoQueues>,
}

impl RemoteDevice {
    pub fn new(device: Arc<DeviceState>) -> Self {
        Self { device, queues: PerReactor::default() }
    }

    pub fn queues_on(&self, reactor: &Reactor) -> Rc<IoQueues> {
        self.queues.get_or_init(reactor, || {
            let queues = Rc::new(IoQueues::new(reactor, self.device.clone()));
            reactor.spawn(follow_controllers(queues.clone()));
            queues
        })
    }
}

impl Drop for RemoteDevice {
    fn drop(&mut self) {
        self.device.advance_to(Life::Dropped);
    }
}

async fn follow_controllers(queues: Rc<IoQueues>) {
    let mut changes = queues.device.watch();
    let mut known = Vec::new();
    while queues.device.is_open() {
        let mut current = queues.device.associations();
        current.retain(|association| queues.is_served_by(association));
        for new in current.iter().filter(|it| !known.iter().any(|old| Arc::ptr_eq(old, it))) {
            queues.reactor.spawn(run_queue(queues.clone(), new.clone()));
        }
        known = current;
        queues.note_change();
        let _ = changes.changed().await;
    }
}

/// A queue and its controller end together, whichever fails first.
async fn run_queue(queues: Rc<IoQueues>, association: Arc<Association>) {
    let cause = tokio::select! {
        biased;
        cause = association.ended() => cause,
        Err(cause) = serve(&queues, &association) => cause,
    };
    queues.device.end(&association, cause);
    queues.remove(&association);
}

async fn serve(queues: &IoQueues, association: &Arc<Association>) -> Result<Infallible, PathError> {
    let IoQueues { reactor, device, .. } = queues;
    let connector = &device.connector;
    let ControllerInfo { nqn, reactors, queue: setup, psk, .. } = &association.info;
    let credentials = connector.credentials.borrow().clone();
    let connecting = async {
        let qid = (reactor.index() - reactors.start + 1) as u16;
        let setup = QueueSetup { qid, ..*setup };
        let pair = transport::open(reactor, &*connector.network, setup, psk.as_deref()).await?;
        let authenticates = connector.connect(&pair, nqn).await?.needs_authentication();
        let authenticator = Authenticator { reactor, connector, queue: &pair, nqn, authenticates };
        authenticator.prove(&credentials).await?;
        let queue = IoQueue::new(reactor, association, pair);
        // A path that is inaccessible refuses this, and must come up all the same. Its first write tries
        // again.
        if let Some(keeper) = RegistrationKeeper::of(queues) {
            let _ = keeper.renew(&queue, false).await;
        }
        Ok::<_, PathError>((queue, authenticates))
    };
    let connected = reactor.timeout(device.options.connect_timeout(), connecting).await;
    let (queue, authenticates) = connected.map_err(|_| PathError::QueueTimeout)??;
    queues.insert(queue.clone());
    let authenticator = Authenticator { reactor, connector, queue: &queue.pair, nqn, authenticates };
    tokio::select! {
        biased;
        cause = queue.pair.closed() => Err(cause.into()),
        cause = authenticator.follow(credentials, drop) => Err(cause),
    }
}
