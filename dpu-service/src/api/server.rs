//! Serves a control address: admits each call, and routes it to its gRPC service. Runs on Tokio.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use forebay_control::v1::control_service_server::ControlServiceServer;
use forebay_document::MAX_DOCUMENT_BYTES;
use futures_util::stream;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;
use tonic::body::Body;
use tonic::codegen::http;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::{Code, Status};
use tonic_health::server::health_reporter;
use tower::ServiceExt;

use super::call::{self, Calls};
use super::control::Control;
use super::request::unknown_caller;
use super::watch::Watchers;
use super::{attach, config};
use crate::access::{Authorizer, Caller, Role, required_role};
use crate::attach::Attachments;
use crate::connections::Connection;
use crate::error::{Error, clip};
use crate::maintenance::Maintenance;
use crate::reconcile::Reconciler;
use crate::telemetry::{Telemetry, health};

/// The largest message from an admin, and from anybody else.
const MAX_REQUEST_BYTES: [usize; 2] = [MAX_DOCUMENT_BYTES + ENVELOPE_BYTES, SMALL_REQUEST_BYTES];
// limit: rpc.envelope-bytes
const ENVELOPE_BYTES: usize = 64 << 10;
// limit: rpc.small-request-bytes
const SMALL_REQUEST_BYTES: usize = 4096;
// limit: rpc.calls-per-connection
const MAX_CALLS_PER_CONNECTION: u32 = 64;
/// How much a connection may send that no method has read.
const WINDOW_BYTES: u32 = 64 << 10;
/// Over TCP: how long a peer may be silent before it is asked for a sign of life, and then dropped.
// limit: rpc.keep-alive
const KEEP_ALIVE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct Api {
    authorizer: Authorizer,
    /// For each of [`MAX_REQUEST_BYTES`].
    routes: [Routes; 2],
    calls: Arc<Calls>,
}

impl Api {
    pub fn start(
        reconciler: &Arc<Reconciler>,
        maintenance: Maintenance,
        attachments: &Arc<Attachments>,
        telemetry: &Arc<Telemetry>,
    ) -> Self {
        let authorizer = reconciler.authorizer.clone();
        let control = Arc::new(Control {
            reconciler: reconciler.clone(),
            maintenance: maintenance.into(),
            telemetry: telemetry.clone(),
            watchers: Watchers::new(authorizer.clone(), telemetry.started),
        });
        let (reporter, health) = health_reporter();
        tokio::spawn(health::run(telemetry.clone(), reporter));
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(forebay_control::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let reflection_v1 = reflection().build_v1().expect("the descriptors are our own");
        let reflection_alpha = reflection().build_v1alpha().expect("the descriptors are our own");
        let routes = MAX_REQUEST_BYTES.map(|max_bytes| {
            Routes::new(ControlServiceServer::from_arc(control.clone()).max_decoding_message_size(max_bytes))
                .add_service(config::server(reconciler).max_decoding_message_size(max_bytes))
                .add_service(attach::server(attachments))
                .add_service(health.clone().max_decoding_message_size(max_bytes))
                .add_service(reflection_v1.clone().max_decoding_message_size(max_bytes))
                .add_service(reflection_alpha.clone().max_decoding_message_size(max_bytes))
                .prepare()
        });
        Self { authorizer, routes, calls: Arc::default() }
    }

    pub async fn serve<S: AsyncRead + AsyncWrite + Unpin + Send + 'static>(
        self,
        mut connections: mpsc::Receiver<Connection<S>>,
        over_tcp: bool,
    ) {
        let server = Server::builder()
            .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .http2_keepalive_interval(over_tcp.then_some(KEEP_ALIVE))
            .http2_keepalive_timeout(Some(KEEP_ALIVE));
        let connections =
            stream::poll_fn(move |cx| connections.poll_recv(cx).map(|it| it.map(Ok::<_, Infallible>)));
        let answer = tower::service_fn(move |request| self.clone().answer(request));
        if let Err(error) = server.serve_with_incoming(answer, connections).await {
            tracing::error!("a control address has failed: {error}");
        }
    }

    async fn answer(self, request: http::Request<Body>) -> Result<http::Response<Body>, Infallible> {
        let Some(caller) = request.extensions().get().cloned() else {
            return Ok(unknown_caller().into_http());
        };
        let method = clip(request.uri().path());
        let answered = self.dispatch(&caller, &method, request).await;
        let answered = self.authorizer.audit.log_failure(&caller, &method, answered);
        Ok(answered.unwrap_or_else(|error| Status::from(error).into_http()))
    }

    async fn dispatch(
        &self,
        caller: &Caller,
        method: &str,
        request: http::Request<Body>,
    ) -> Result<http::Response<Body>, Error> {
        let authorize = || self.authorizer.authorize(caller, required_role(method));
        let rank = |role: &Option<Role>| usize::from(*role != Some(Role::Admin));
        let mut role = authorize()?;
        let permit = self.calls.permit(self.authorizer.principal(caller), method)?;
        let (mut head, mut body) = request.into_parts();
        // Only reflection takes a stream of requests.
        if !method.starts_with("/grpc.reflection.") {
            let max_bytes = match method.starts_with("/forebay.v1.AttachService/") {
                true => attach::MAX_REQUEST_BYTES,
                false => MAX_REQUEST_BYTES[rank(&role)],
            };
            body = call::receive(body, max_bytes, call::REQUEST_TIME).await?;
            role = authorize()?;
        }
        let routes = self.routes[rank(&role)].clone();
        if let Some(role) = role {
            head.extensions.insert(role);
        }
        let Ok(response) = routes.oneshot(http::Request::from_parts(head, body)).await;
        if let Some(reason) = refusal_before_any_method(&response) {
            self.authorizer.audit.rejected(caller, method, &Error::Invalid(reason));
        }
        Ok(response.map(|reply| call::hold_until_sent(reply, permit)))
    }
}

/// Why a request reached no method that could log its refusal.
fn refusal_before_any_method(response: &http::Response<Body>) -> Option<String> {
    let status = Status::from_header_map(response.headers())?;
    let is_ours = response.extensions().get::<Status>().and_then(std::error::Error::source).is_some();
    match status.code() {
        Code::Unimplemented if status.message().is_empty() => Some("there is no such method".into()),
        Code::Unimplemented | Code::OutOfRange | Code::Internal if !is_ours => Some(status.message().into()),
        _ => None,
    }
}
