//! A controller's I/O queues, which all of its devices share. Each reactor connects its own at first use.
//!
//! A reactor goes without one if the controller grants too few, or if a device at either end has no queue pair
//! left. It then hands each command to a reactor that has one, as Linux's cores share a queue.

use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_block::IoBuf;
use forebay_nvme::Command;
use forebay_reactor::{Op, Reactor};
use tokio::sync::{Semaphore, watch};

use super::association::Association;
use super::auth_policy::Authenticator;
use super::shared::{Controller, ControllerInfo, ReactorQueue};
use crate::initiator::error::PathError;
use crate::security::Credentials;
use crate::transport::{self, Lost, QueuePair, QueueSetup, Response, Room};

const NEWCOMERS: usize = 8;
/// How often a queue is tried while queue pairs are short, and how far apart. Old ones may be just closing.
const SHORTAGE_ATTEMPTS: u32 = 30;
const SHORTAGE_PAUSE: Duration = Duration::from_millis(100);

type Published = watch::Sender<Option<Rc<ReactorQueue>>>;

impl Controller {
    /// Waits until this reactor's commands can reach the controller, unless that ends first.
    pub async fn queue_on(self: &Arc<Self>, reactor: &Reactor) -> Option<Rc<ReactorQueue>> {
        let queue = self.queues.get_or_init(reactor, || {
            let (published, queue) = watch::channel(None);
            reactor.spawn(run(self.clone(), reactor.clone(), published));
            Rc::new(queue)
        });
        watch::Receiver::clone(&queue).wait_for(Option::is_some).await.ok()?.clone()
    }
}

impl ReactorQueue {
    /// Room in this reactor's own queue, if a command of the association can be sent there at once.
    #[inline]
    pub fn try_reserve(&self, association: &Association) -> Option<Room<'_>> {
        self.pair.as_ref().filter(|_| !association.has_ended())?.try_reserve()
    }

    /// As [`QueuePair::submit`], but the command is not sent once the association has ended.
    pub async fn submit(
        &self,
        reactor: &Reactor,
        association: &Arc<Association>,
        command: Command,
        buf: &mut IoBuf,
    ) -> Result<Response, Lost> {
        match &self.pair {
            Some(pair) => submit_to(pair, association, command, buf).await,
            None => Op::new(self.hand_over(reactor, association.clone(), command, buf)).await,
        }
    }

    async fn hand_over(
        &self,
        reactor: &Reactor,
        association: Arc<Association>,
        command: Command,
        buf: &mut IoBuf,
    ) -> Result<Response, Lost> {
        let len = buf.len();
        let mut lent = std::mem::take(buf);
        let outcome = reactor.peers()[self.owner].call(move |there| async move {
            let queue = association.controller.queue_on(&there).await;
            let result = match queue.as_ref().and_then(|queue| queue.pair.as_ref()) {
                Some(pair) => submit_to(pair, &association, command, &mut lent).await,
                None => Err(Lost::dropped(false)),
            };
            (result, lent)
        });
        let (result, lent) = outcome.await.unwrap_or_else(|| (Err(Lost::dropped(true)), IoBuf::zeroed(len)));
        *buf = lent;
        result
    }
}

async fn submit_to(
    pair: &QueuePair,
    association: &Association,
    command: Command,
    buf: &mut IoBuf,
) -> Result<Response, Lost> {
    let result = pair.submit_if(command, buf, || !association.has_ended()).await;
    result.inspect_err(|lost| association.note_lost_command(lost))
}

/// A queue and its controller end together, whichever fails first.
async fn run(controller: Arc<Controller>, reactor: Reactor, published: Published) {
    tokio::select! {
        biased;
        _ = controller.ended() => {}
        Err(cause) = serve(&controller, &reactor, &published) => controller.end(cause),
    }
    if let Some(queue) = published.send_replace(None) {
        queue.pair.iter().for_each(QueuePair::close);
    }
}

async fn serve(
    controller: &Arc<Controller>,
    reactor: &Reactor,
    published: &Published,
) -> Result<Infallible, PathError> {
    let publish = |owner, pair| {
        let queue = Rc::new(ReactorQueue { owner, pair, newcomers: Semaphore::new(NEWCOMERS) });
        published.send_replace(Some(queue.clone()));
        queue
    };
    let Controller { connector, info: ControllerInfo { nqn, .. }, .. } = &**controller;
    match find_queue(controller, reactor).await? {
        Found::Elsewhere(owner) => {
            publish(owner, None);
            std::future::pending().await
        }
        Found::Here { pair, authenticates, credentials } => {
            controller.owners.lock().push(reactor.index());
            let shared = publish(reactor.index(), Some(pair));
            let queue = shared.pair.as_ref().expect("it was just put there");
            let authenticator = Authenticator { reactor, connector, queue, nqn, authenticates };
            tokio::select! {
                biased;
                cause = queue.closed() => Err(cause.into()),
                cause = authenticator.follow(credentials, drop) => Err(cause),
            }
        }
    }
}

enum Found {
    Here { pair: QueuePair, authenticates: bool, credentials: Credentials },
    Elsewhere(usize),
}

async fn find_queue(controller: &Arc<Controller>, reactor: &Reactor) -> Result<Found, PathError> {
    let ControllerInfo { home, queue_count, .. } = controller.info;
    let reactors = reactor.peers().len();
    // Counted from the home reactor, so that controllers with few queues do not all load the same reactors.
    let position = (reactor.index() + reactors - home) % reactors;
    if position >= queue_count {
        let controller = controller.clone();
        let ask = |there| async move { controller.queue_on(&there).await.map(|queue| queue.owner) };
        let owner = reactor.peers()[(home + position % queue_count) % reactors].call(ask).await.flatten();
        return owner.map(Found::Elsewhere).ok_or_else(|| Lost::dropped(false).into());
    }
    let mut attempts = 0;
    loop {
        let connecting = connect(controller, reactor, position as u16 + 1);
        let connected = reactor.timeout(controller.connector.options.connect_timeout(), connecting).await;
        attempts += 1;
        let cause = match connected.map_err(|_| PathError::QueueTimeout)? {
            Err(cause) if cause.is_shortage() && attempts < SHORTAGE_ATTEMPTS => cause,
            outcome => return outcome,
        };
        if attempts > 1 {
            let owners = controller.owners.lock().clone();
            if !owners.is_empty() {
                return Ok(Found::Elsewhere(owners[position % owners.len()]));
            } else if cause.lacks_queue_pair() {
                controller.all.free_queue_pairs(reactor.now());
            }
        }
        reactor.sleep(SHORTAGE_PAUSE).await;
    }
}

async fn connect(controller: &Controller, reactor: &Reactor, qid: u16) -> Result<Found, PathError> {
    let Controller { connector, info: ControllerInfo { nqn, queue: setup, psk, .. }, .. } = controller;
    let credentials = connector.credentials.borrow().clone();
    let setup = QueueSetup { qid, ..*setup };
    let pair = transport::open(reactor, &*connector.network, setup, psk.as_deref()).await?;
    let authenticates = connector.connect(&pair, nqn).await?.needs_authentication();
    Authenticator { reactor, connector, queue: &pair, nqn, authenticates }.prove(&credentials).await?;
    Ok(Found::Here { pair, authenticates, credentials })
}
