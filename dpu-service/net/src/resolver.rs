//! Name resolution, on short-lived threads because the C library's blocks.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

const MAX_LOOKUPS: usize = 64;

type Answer = Option<Result<Vec<SocketAddr>, Arc<io::Error>>>;

/// Look-ups in progress. Callers share one, so retries against a silent name server add no threads.
static LOOKUPS: Mutex<BTreeMap<String, watch::Receiver<Answer>>> = Mutex::new(BTreeMap::new());

pub(crate) async fn resolve(host: String, port: u16) -> io::Result<Vec<SocketAddr>> {
    if let Ok(ip) = host.parse() {
        return Ok(vec![SocketAddr::new(ip, port)]);
    }
    let mut answer = join_lookup(&host)?;
    let answer = answer.wait_for(Option::is_some).await.map_err(io::Error::other)?.clone();
    match answer {
        Some(Ok(mut addresses)) if !addresses.is_empty() => {
            addresses.iter_mut().for_each(|address| address.set_port(port));
            Ok(addresses)
        }
        Some(Err(cause)) => Err(io::Error::other(format!("cannot resolve {host:?}: {cause}"))),
        _ => Err(io::Error::other(format!("{host:?} has no address"))),
    }
}

fn join_lookup(host: &str) -> io::Result<watch::Receiver<Answer>> {
    let mut lookups = LOOKUPS.lock();
    if let Some(answer) = lookups.get(host) {
        return Ok(answer.clone());
    }
    if lookups.len() >= MAX_LOOKUPS {
        return Err(io::Error::other(format!("{MAX_LOOKUPS} other names are waiting for the name server")));
    }
    let (reply, answer) = watch::channel(None);
    let name = host.to_owned();
    std::thread::Builder::new().name("resolver".into()).spawn(move || {
        let found = (name.as_str(), 0).to_socket_addrs();
        LOOKUPS.lock().remove(&name);
        reply.send_replace(Some(found.map(Iterator::collect).map_err(Arc::new)));
    })?;
    lookups.insert(host.to_owned(), answer.clone());
    Ok(answer)
}
