//! The fuzzer's end of a connection, on which it plays steps and keeps all that it hears.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io::IoSliceMut;
use std::rc::Rc;
use std::time::Duration;

use forebay_doubles::wire::write_all;
use forebay_net::{Network, Stream};
use forebay_reactor::Reactor;

use crate::node::{address, assert_not_stale};
use crate::script::Step;

/// Time enough for the other end to say all that it has to.
pub const PAUSE: Duration = Duration::from_millis(5);
pub const LINES: usize = 8;

pub struct Line {
    stream: Box<dyn Stream>,
    reactor: Reactor,
    pub heard: RefCell<Vec<u8>>,
    pub is_closed: Cell<bool>,
}

impl Line {
    pub fn new(reactor: &Reactor, stream: Box<dyn Stream>) -> Rc<Self> {
        let (heard, is_closed) = Default::default();
        let this = Rc::new(Self { stream, reactor: reactor.clone(), heard, is_closed });
        let line = this.clone();
        reactor.spawn(async move {
            let mut buf = [0; 8192];
            while let Ok(len @ 1..) =
                poll_fn(|cx| line.stream.poll_read(cx, &mut [IoSliceMut::new(&mut buf)])).await
            {
                line.heard.borrow_mut().extend_from_slice(&buf[..len]);
            }
            line.is_closed.set(true);
        });
        this
    }

    /// Connects to the node's target.
    pub async fn dial(reactor: &Reactor, net: &impl Network) -> Rc<Self> {
        Self::new(reactor, net.connect(reactor, address(1), Default::default()).await.unwrap())
    }

    /// The line that a step is for.
    pub fn index(step: &Step) -> usize {
        usize::from(step.tag) % LINES
    }

    /// Sends `bytes`. The upper bits of `tag` say what follows: mostly a pause.
    pub async fn play(&self, tag: u8, bytes: &[u8]) {
        let _ = self.reactor.timeout(PAUSE * 20, write_all(&*self.stream, bytes)).await;
        match usize::from(tag) / LINES {
            1..8 => {}
            8 => self.stream.finish(),
            9 => self.reactor.sleep(Duration::from_secs(3)).await,
            10 => self.reactor.sleep(Duration::from_secs(20)).await,
            _ => self.reactor.sleep(PAUSE).await,
        }
    }

    pub fn assert_nothing_stale(&self) {
        assert_not_stale(&self.heard.borrow());
    }
}

/// Parts what a sound peer has sent into PDUs. The last may have been cut short.
pub fn pdus(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let len = u32::from_le_bytes(*bytes.get(4..)?.first_chunk()?);
        bytes.split_off(..len.max(8) as usize)
    })
}
