//! Notices a host that neither takes our output nor sends the data we asked for. Its commands hold their
//! tenant's memory, and it may have turned keep-alive off.

use std::io;
use std::time::Duration;

use forebay_reactor::Reactor;

/// A host is dropped after one to two of these.
// limit: target.stall
const STALL: Duration = Duration::from_secs(30);

/// Waits until one of the counts of `progress` stands still. A count is `None` while nothing is owed.
pub(crate) async fn stalled<const N: usize>(
    reactor: &Reactor,
    progress: impl Fn() -> [Option<u64>; N],
) -> io::Error {
    loop {
        let before = progress();
        reactor.sleep(STALL).await;
        if before.into_iter().zip(progress()).any(|(before, now)| now.is_some() && now == before) {
            return io::Error::other("the host has stopped moving its commands' data");
        }
    }
}
