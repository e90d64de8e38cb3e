//! Limits on calls in flight: how many a principal has, and how long a request takes to arrive. Runs on Tokio.

use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use tonic::body::Body;

use crate::error::Error;
use crate::support::{PerCallerLimit, Permit};

// limit: call.calls
const MAX_CALLS: usize = 64;
/// These have small replies, and many attachments of a tenant may call at once. Those that resume try again.
// limit: call.attach-calls
const MAX_ATTACH_CALLS: usize = 128;
// limit: call.request-time
pub(crate) const REQUEST_TIME: Duration = Duration::from_secs(60);
/// gRPC's flag and length before each message.
const PREFIX_BYTES: usize = 5;

/// Counted apart, so that a tenant's other calls do not keep its attachments from resuming.
pub(crate) struct Calls {
    attaching: PerCallerLimit<String>,
    others: PerCallerLimit<String>,
}

impl Default for Calls {
    fn default() -> Self {
        Self {
            attaching: PerCallerLimit::new(MAX_ATTACH_CALLS, "calls of AttachService for each party"),
            others: PerCallerLimit::new(MAX_CALLS, "calls for each party"),
        }
    }
}

impl Calls {
    pub fn permit(&self, principal: String, method: &str) -> Result<Permit, Error> {
        let is_attach = method.starts_with("/forebay.v1.AttachService/");
        Ok(if is_attach { &self.attaching } else { &self.others }.take(principal)?)
    }
}

/// Waits for the whole of a request, or for enough of it to show that it exceeds `max_bytes`.
pub(crate) async fn receive(mut body: Body, max_bytes: usize, limit: Duration) -> Result<Body, Error> {
    let receiving = async {
        let mut bytes = Vec::new();
        while bytes.len() <= PREFIX_BYTES + max_bytes
            && let Some(frame) = body.frame().await
        {
            let broken = |status: tonic::Status| {
                Error::Invalid(format!("the request broke off: {}", status.message()))
            };
            bytes.extend_from_slice(&frame.map_err(broken)?.into_data().unwrap_or_default());
        }
        Ok(Body::new(Full::new(Bytes::from(bytes))))
    };
    tokio::time::timeout(limit, receiving).await.unwrap_or(Err(Error::Late(limit)))
}

struct Unsent {
    data: Bytes,
    _permit: Arc<Permit>,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

/// Keeps the permit until all of a reply is sent. Its bytes hold it too, since the connection drops the body
/// once it has queued them, whether or not the client reads.
pub(crate) fn hold_until_sent(reply: Body, permit: Permit) -> Body {
    let permit = Arc::new(permit);
    Body::new(reply.map_frame(move |frame| {
        frame.map_data(|data| Bytes::from_owner(Unsent { data, _permit: permit.clone() }))
    }))
}

#[cfg(test)]
mod tests {
    use futures_util::stream;
    use http_body_util::StreamBody;
    use hyper::body::Frame;

    use super::*;

    type Piece = Result<Frame<Bytes>, tonic::Status>;

    #[tokio::test]
    async fn a_request_that_never_ends_is_cut_short() {
        let silent = Body::new(StreamBody::new(stream::pending::<Piece>()));
        assert!(matches!(receive(silent, 100, Duration::from_millis(1)).await, Err(Error::Late(_))));
        let endless = stream::repeat_with(|| Piece::Ok(Frame::data(Bytes::from_static(b"x"))));
        let received = receive(Body::new(StreamBody::new(endless)), 100, REQUEST_TIME).await.unwrap();
        assert_eq!(received.collect().await.unwrap().to_bytes().len(), PREFIX_BYTES + 101);
    }

    #[tokio::test]
    async fn a_reply_that_is_queued_but_unsent_keeps_its_permit() {
        let permits = PerCallerLimit::new(1, "calls");
        let mut reply =
            hold_until_sent(Body::new(Full::new(Bytes::from_static(b"x"))), permits.take(()).unwrap());
        let queued = reply.frame().await;
        drop(reply);
        assert!(permits.take(()).is_err());
        drop(queued);
        assert!(permits.take(()).is_ok());
    }

    #[test]
    fn a_principal_has_64_calls_and_another_128_that_attach() {
        let calls = Calls::default();
        let mut held = Vec::new();
        for (service, most) in [("ControlService", 64), ("AttachService", 128)] {
            let permit = || calls.permit("party".into(), &format!("/forebay.v1.{service}/Method"));
            held.extend((0..most).map(|_| permit().unwrap()));
            assert!(permit().unwrap_err().to_string().contains(&format!("limit of {most} calls")));
        }
    }
}
