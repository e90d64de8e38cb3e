//! Several operations at once, without an allocation.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;

use forebay_block::{IoError, IoOp};

/// How many operations start before the reactor's other tasks get a turn, beyond the first `N`.
const BUDGET: usize = 8;

/// Runs `ops`, up to `N` at a time, and gives the first error. It always waits for those it has started,
/// but starts none after an error.
pub(crate) async fn all<'a, const N: usize>(ops: impl Iterator<Item = IoOp<'a>>) -> Result<(), IoError> {
    let mut ops = ops.fuse();
    let mut running = [const { None::<IoOp<'a>> }; N];
    let mut result = Ok(());
    poll_fn(|cx| {
        let mut budget = N + BUDGET;
        for place in &mut running {
            loop {
                if place.is_none() && result.is_ok() && budget > 0 {
                    *place = ops.next();
                    budget -= usize::from(place.is_some());
                }
                let Some(Poll::Ready(outcome)) = place.as_mut().map(|op| Pin::new(op).poll(cx)) else {
                    break;
                };
                *place = None;
                result = result.and(outcome);
            }
        }
        if budget == 0 {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        if running.iter().all(Option::is_none) { Poll::Ready(result) } else { Poll::Pending }
    })
    .await
}
