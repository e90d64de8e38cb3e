//! A TCP relay on loopback that stands for one network path, and fails in the middle of a transfer.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Condition {
    #[default]
    Open,
    /// Bytes stay where they are, and go on if the path is mended.
    BlackHole,
    Cut,
}

#[derive(Default)]
struct State {
    condition: Condition,
    /// The path becomes a black hole after this many more bytes.
    fuse: Option<usize>,
    sockets: Vec<TcpStream>,
    dropped: bool,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

pub struct Relay {
    pub address: SocketAddr,
    shared: Arc<Shared>,
}

impl Relay {
    pub fn to(target: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self { address: listener.local_addr().unwrap(), shared: Arc::default() };
        let shared = relay.shared.clone();
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let mut state = shared.state.lock().unwrap();
                if state.dropped {
                    return;
                }
                let (Condition::Open, Ok(far)) = (state.condition, TcpStream::connect(target)) else {
                    continue;
                };
                for (from, to) in [(&near, &far), (&far, &near)] {
                    let shared = shared.clone();
                    let from = from.try_clone().unwrap();
                    let to = to.try_clone().unwrap();
                    to.set_nodelay(true).unwrap();
                    thread::spawn(move || shared.carry(from, to));
                }
                state.sockets.extend([near, far]);
            }
        });
        relay
    }

    /// Makes the path a black hole once it has carried `len_bytes` more.
    pub fn stall_after(&self, len_bytes: usize) {
        self.shared.state.lock().unwrap().fuse = Some(len_bytes);
    }

    pub fn has_stalled(&self) -> bool {
        self.shared.state.lock().unwrap().condition == Condition::BlackHole
    }

    /// Closes its connections at both ends, and any new one.
    pub fn cut(&self) {
        let mut state = self.shared.state.lock().unwrap();
        state.sockets.drain(..).for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
        state.condition = Condition::Cut;
        self.shared.changed.notify_all();
    }

    pub fn mend(&self) {
        self.shared.state.lock().unwrap().condition = Condition::Open;
        self.shared.changed.notify_all();
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.cut();
        self.shared.state.lock().unwrap().dropped = true;
        let _wakes_the_listener = TcpStream::connect(self.address);
    }
}

impl Shared {
    fn carry(&self, mut from: TcpStream, mut to: TcpStream) {
        let mut bytes = vec![0; 64 << 10];
        loop {
            let len = from.read(&mut bytes).unwrap_or(0);
            let mut state = self.state.lock().unwrap();
            state.fuse = state.fuse.map(|left| left.saturating_sub(len));
            if state.fuse.take_if(|left| *left == 0).is_some() {
                state.condition = Condition::BlackHole;
            }
            drop(self.changed.wait_while(state, |state| state.condition == Condition::BlackHole));
            if len == 0 || to.write_all(&bytes[..len]).is_err() {
                let _ = to.shutdown(Shutdown::Both);
                return;
            }
        }
    }
}
