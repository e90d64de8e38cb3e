//! The streams of events and of statistics.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use forebay_control::v1::watch_events_response::Event;
use forebay_control::v1::*;
use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::time::MissedTickBehavior;
use tonic::Status;

use crate::access::view::scope_of;
use crate::access::{Authorizer, Caller, RequiredRole, Role};
use crate::error::Error;
use crate::live::MAX_EVENT_BACKLOG;
use crate::support::{PerCallerLimit, Permit};
use crate::telemetry::activity::activity;
use crate::telemetry::status;

/// For each [`Caller::principal`].
// limit: watch.streams
const MAX_STREAMS: usize = 32;
// limit: watch.intervals
const INTERVALS: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(3600);

pub(super) type Watch<T> = BoxStream<'static, Result<T, Status>>;

pub(super) struct Watchers {
    authorizer: Authorizer,
    started: Instant,
    limit: PerCallerLimit<String>,
}

/// One open stream.
struct Subscriber {
    authorizer: Authorizer,
    caller: Caller,
    _permit: Permit,
}

impl Subscriber {
    /// Comes before each message, since a stream may outlast its caller's role.
    fn authorize(&self, method: &str, required: RequiredRole) -> Result<Option<Role>, Error> {
        let role = self.authorizer.authorize(&self.caller, required);
        self.authorizer.audit.log_failure(&self.caller, method, role)
    }
}

impl Watchers {
    pub fn new(authorizer: Authorizer, started: Instant) -> Self {
        Self { authorizer, started, limit: PerCallerLimit::new(MAX_STREAMS, "streams for each party") }
    }

    fn subscribe(&self, caller: &Caller) -> Result<Subscriber, Error> {
        let _permit = self.limit.take(self.authorizer.principal(caller))?;
        Ok(Subscriber { authorizer: self.authorizer.clone(), caller: caller.clone(), _permit })
    }

    pub fn events(&self, caller: &Caller) -> Result<Watch<WatchEventsResponse>, Error> {
        let live = &self.authorizer.live;
        let first = Some(live.stamp(Event::Started(WatchStarted {})));
        let state = (self.subscribe(caller)?, live.watch_events(), first);
        let events = stream::try_unfold(state, |(subscriber, mut events, first)| async move {
            let event = match first {
                Some(first) => first,
                None => {
                    Arc::unwrap_or_clone(events.recv().await.or(Err(Error::FellBehind(MAX_EVENT_BACKLOG)))?)
                }
            };
            subscriber.authorize("WatchEvents", RequiredRole::Viewer)?;
            Ok(Some((event, (subscriber, events, None))))
        });
        Ok(events.boxed())
    }

    pub fn statistics(
        &self,
        caller: &Caller,
        request: WatchStatisticsRequest,
    ) -> Result<Watch<WatchStatisticsResponse>, Error> {
        let period = match Duration::from_nanos(request.interval_nanos) {
            Duration::ZERO => Duration::from_secs(1),
            period if INTERVALS.contains(&period) => period,
            _ => return Err(Error::Invalid("interval_nanos must be from 100 ms to an hour".into())),
        };
        let started = self.started;
        let mut ticks = tokio::time::interval(period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let state = (self.subscribe(caller)?, ticks);
        let samples = stream::try_unfold(state, move |(subscriber, mut ticks)| async move {
            ticks.tick().await;
            let role = subscriber.authorize("WatchStatistics", RequiredRole::Tenant)?;
            let scope = scope_of(role.as_ref());
            let snapshot = subscriber.authorizer.live.snapshot();
            let ActivityResponse { uptime_nanos, tenants, pools, .. } = activity(&snapshot, started, scope);
            let volumes = status::volumes(&snapshot, scope);
            let sample = WatchStatisticsResponse { uptime_nanos, tenants, pools, volumes };
            Ok(Some((sample, (subscriber, ticks))))
        });
        Ok(samples.boxed())
    }
}

#[cfg(test)]
mod tests {
    use futures_util::TryStreamExt;

    use super::*;
    use crate::access::Audit;
    use crate::live::Live;
    use crate::state::{State, StateDir};

    #[tokio::test]
    async fn a_reader_may_lag_1024_events_behind() {
        let folder = tempfile::tempdir().unwrap();
        let live = Arc::new(Live::new(StateDir::lock(folder.path()).unwrap(), State::new()));
        let authorizer =
            Authorizer { live: live.clone(), tls: None, audit: Audit::open(folder.path(), 0).into() };
        let watchers = Watchers::new(authorizer, Instant::now());
        let [prompt, late] = [(); 2].map(|()| watchers.events(&Caller::own()).unwrap());
        let happen = || live.emit(|| Event::Attachment(AttachmentChanged::default()));
        (0..1024).for_each(|_| happen());
        // Each stream starts with an event of its own.
        assert_eq!(prompt.take(1 + 1024).try_collect::<Vec<_>>().await.unwrap().len(), 1 + 1024);
        happen();
        let refusal = late.skip(1).next().await.unwrap().unwrap_err();
        assert!(refusal.message().contains("more than 1024 events behind"), "{refusal}");
    }
}
