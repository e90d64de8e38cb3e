//! Serves a control address: admits each call, and routes it to its gRPC service. Runs on Tokio.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use forebay_document::MAX_DOCUMENT_BYTES;
use futures_util::Stream;
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::body::Body;
use tonic::codegen::http;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::{Code, Request, Response, Status};
use tonic_health::server::health_reporter;
use tower::ServiceExt;

use crate::access::caller::{Caller, Role};
use crate::access::policy as guard;
use crate::api::call::{self, Calls};
use crate::api::config;
use crate::api::control;
use crate::connections::connection::Connection;
use crate::error::clip;
use crate::telemetry::health;
use crate::{Error, Service, attach};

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
    service: Arc<Service>,
    /// For each of [`MAX_REQUEST_BYTES`].
    routes: [Routes; 2],
    calls: Arc<Calls>,
}

impl Api {
    pub fn start(service: &Arc<Service>) -> Self {
        let (reporter, health) = health_reporter();
        tokio::spawn(health::run(service.clone(), reporter));
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(forebay_control::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let reflection_v1 = reflection().build_v1().expect("the descriptors are our own");
        let reflection_alpha = reflection().build_v1alpha().expect("the descriptors are our own");
        let routes = MAX_REQUEST_BYTES.map(|most| {
            Routes::new(control::server(service).max_decoding_message_size(most))
                .add_service(config::server(service).max_decoding_message_size(most))
                .add_service(attach::server(service))
                .add_service(health.clone().max_decoding_message_size(most))
                .add_service(reflection_v1.clone().max_decoding_message_size(most))
                .add_service(reflection_alpha.clone().max_decoding_message_size(most))
                .prepare()
        });
        Self { service: service.clone(), routes, calls: Arc::default() }
    }

    pub async fn serve<S: AsyncRead + AsyncWrite + Unpin + Send + 'static>(
        self,
        connections: impl Stream<Item = io::Result<Connection<S>>>,
        over_tcp: bool,
    ) {
        let server = Server::builder()
            .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .http2_keepalive_interval(over_tcp.then_some(KEEP_ALIVE))
            .http2_keepalive_timeout(Some(KEEP_ALIVE));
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
        Ok(audited(&self.service, &caller, &method, answered)
            .unwrap_or_else(|error| Status::from(error).into_http()))
    }

    async fn dispatch(
        &self,
        caller: &Caller,
        method: &str,
        request: http::Request<Body>,
    ) -> Result<http::Response<Body>, Error> {
        let judge = || guard::judge(&self.service, caller, guard::need(method));
        let rank = |role: &Option<Role>| usize::from(*role != Some(Role::Admin));
        let mut role = judge()?;
        let seat = self.calls.seat(caller.party(&self.service.live().state.document), method)?;
        let (mut head, mut body) = request.into_parts();
        // Only reflection takes a stream of requests.
        if !method.starts_with("/grpc.reflection.") {
            let most = match method.starts_with("/forebay.v1.AttachService/") {
                true => attach::MAX_REQUEST_BYTES,
                false => MAX_REQUEST_BYTES[rank(&role)],
            };
            body = call::receive(body, most, call::REQUEST_TIME).await?;
            role = judge()?;
        }
        let routes = self.routes[rank(&role)].clone();
        if let Some(role) = role {
            head.extensions.insert(role);
        }
        let Ok(response) = routes.oneshot(http::Request::from_parts(head, body)).await;
        if let Some(reason) = refusal_before_any_method(&response) {
            self.service.audit.turned_away(caller, method, &Error::Invalid(reason));
        }
        Ok(response.map(|reply| call::seated(reply, seat)))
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

fn unknown_caller() -> Status {
    Status::unauthenticated("the caller is unknown")
}

pub(crate) fn caller<T>(request: &Request<T>) -> Result<Caller, Status> {
    request.extensions().get().cloned().ok_or_else(unknown_caller)
}

/// That which the caller had once its whole request was there.
pub(crate) fn role<T>(request: &Request<T>) -> Option<&Role> {
    request.extensions().get()
}

/// Puts the refusal of a call that is not only for admins into the audit log.
pub(crate) fn audited<T>(
    service: &Service,
    caller: &Caller,
    action: &str,
    result: Result<T, Error>,
) -> Result<T, Error> {
    result.inspect_err(|error| service.audit.turned_away(caller, action, error))
}

/// Runs a change to its end, even if the caller hangs up.
pub(crate) async fn detached<T: Send + 'static>(
    change: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<Response<T>, Status> {
    let result = tokio::spawn(change).await.map_err(|error| Status::internal(error.to_string()))?;
    Ok(Response::new(result?))
}
