//! The streams of events and of statistics. Runs on Tokio.

use std::ops::RangeInclusive;
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use forebay_control::v1::watch_events_response::Event;
use forebay_control::v1::*;
use futures_util::{Stream, stream};
use tokio::sync::broadcast;
use tokio::time::MissedTickBehavior;
use tonic::Status;

use crate::access::caller::Caller;
use crate::access::policy::{self as guard, Need};
use crate::access::view;
use crate::support::limit::{Seat, Seats};
use crate::telemetry::activity as scheduling;
use crate::telemetry::status;
use crate::{Error, Service};

// limit: watch.backlog
const MAX_BACKLOG: usize = 1024;
/// For each [`Caller::party`].
// limit: watch.streams
const MAX_STREAMS: usize = 32;
// limit: watch.intervals
const INTERVALS: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(3600);

pub(crate) type Watch<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

pub(crate) struct Watchers {
    events: broadcast::Sender<Arc<WatchEventsResponse>>,
    seats: Seats<String>,
}

impl Default for Watchers {
    fn default() -> Self {
        Self {
            events: broadcast::Sender::new(MAX_BACKLOG),
            seats: Seats::new(MAX_STREAMS, "streams for each party"),
        }
    }
}

fn stamped(service: &Service, event: Event) -> WatchEventsResponse {
    let unix_nanos = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    WatchEventsResponse { unix_nanos, generation: service.live().state.generation, event: Some(event) }
}

/// `event` runs only if somebody watches.
pub(crate) fn announce(service: &Service, event: impl FnOnce() -> Event) {
    let events = &service.watchers.events;
    if events.receiver_count() > 0 {
        let _ = events.send(stamped(service, event()).into());
    }
}

fn seat(service: &Service, caller: &Caller) -> Result<Seat, Error> {
    Ok(service.watchers.seats.take(caller.party(&service.live().state.document))?)
}

pub(crate) fn events(service: Arc<Service>, caller: Caller) -> Result<Watch<WatchEventsResponse>, Error> {
    let (seat, events) = (seat(&service, &caller)?, service.watchers.events.subscribe());
    let first = Some(stamped(&service, Event::Started(WatchStarted {})));
    let state = (service, caller, seat, events, first);
    Ok(Box::pin(stream::try_unfold(state, |(service, caller, seat, mut events, first)| async move {
        let event = match first {
            Some(first) => first,
            None => Arc::unwrap_or_clone(events.recv().await.map_err(|_| Error::FellBehind(MAX_BACKLOG))?),
        };
        guard::admit(&service, &caller, "WatchEvents", Need::Viewer)?;
        Ok(Some((event, (service, caller, seat, events, None))))
    })))
}

pub(crate) fn statistics(
    service: Arc<Service>,
    caller: Caller,
    request: WatchStatisticsRequest,
) -> Result<Watch<WatchStatisticsResponse>, Error> {
    let period = match Duration::from_nanos(request.interval_nanos) {
        Duration::ZERO => Duration::from_secs(1),
        period if INTERVALS.contains(&period) => period,
        _ => return Err(Error::Invalid("interval_nanos must be from 100 ms to an hour".into())),
    };
    let (seat, mut ticks) = (seat(&service, &caller)?, tokio::time::interval(period));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    Ok(Box::pin(stream::try_unfold(
        (service, caller, seat, ticks),
        |(service, caller, seat, mut ticks)| async move {
            ticks.tick().await;
            let role = guard::admit(&service, &caller, "WatchStatistics", Need::Tenant)?;
            let (live, scope) = (service.live(), view::narrowed(role.as_ref()));
            let (mut activity, mut volumes) =
                (scheduling::activity(&service, scope), status::volumes(&live, scope));
            if let Some(own) = scope {
                activity = view::activity(activity, own);
                volumes = volumes
                    .into_iter()
                    .filter_map(|it| view::volume_status(it, &live.state.document, own))
                    .collect();
            }
            let ActivityResponse { uptime_nanos, tenants, pools, .. } = activity;
            Ok(Some((
                WatchStatisticsResponse { uptime_nanos, tenants, pools, volumes },
                (service, caller, seat, ticks),
            )))
        },
    )))
}

#[cfg(test)]
mod tests {
    use forebay_reactor::{Threads, allowed_cores};
    use futures_util::{StreamExt, TryStreamExt};

    use super::*;
    use crate::state::saved::{State, StateDir};

    #[tokio::test]
    async fn a_reader_may_lag_1024_events_behind() {
        let (folder, cores) = (tempfile::tempdir().unwrap(), allowed_cores().unwrap()[..1].to_vec());
        let threads = Threads::start(&cores, Duration::from_millis(1)).unwrap();
        let state_dir = StateDir::lock(folder.path()).unwrap();
        let service =
            Service::new(state_dir, State::new(), None, "unused".into(), cores, threads.handles().clone());
        let [prompt, late] = [(); 2].map(|()| events(service.clone(), Caller::own()).unwrap());
        let happen = || announce(&service, || Event::Attachment(AttachmentChanged::default()));
        (0..1024).for_each(|_| happen());
        // Each stream starts with an event of its own.
        assert_eq!(prompt.take(1 + 1024).try_collect::<Vec<_>>().await.unwrap().len(), 1 + 1024);
        happen();
        let refusal = late.skip(1).next().await.unwrap().unwrap_err();
        assert!(refusal.message().contains("more than 1024 events behind"), "{refusal}");
    }
}
