//! The HTTP server of `--metrics`. Runs on Tokio, and writes each page on a blocking thread.

mod families;
mod page;

use std::convert::Infallible;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use prometheus_client::encoding::prometheus_text;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;

use super::Telemetry;
use crate::connections::next_client;
use crate::support::{LimitReached, PerCallerLimit, blocking};

// limit: metrics.connections
const MAX_CONNECTIONS: usize = 64;
// limit: metrics.connections-per-ip
const MAX_CONNECTIONS_PER_IP: usize = 16;
// limit: metrics.request-bytes
const MAX_REQUEST_BYTES: usize = 16 << 10;
// limit: metrics.request-time
const REQUEST_TIME: Duration = Duration::from_secs(5);
/// A connection carries one request, and lasts no longer than this.
// limit: metrics.connection-time
const CONNECTION_TIME: Duration = Duration::from_secs(30);

/// So that scrapes take one core at most.
static SCRAPING: Mutex<()> = Mutex::const_new(());

pub(crate) async fn serve(telemetry: Arc<Telemetry>, listener: TcpListener) {
    let all = PerCallerLimit::new(MAX_CONNECTIONS, "connections");
    let each = PerCallerLimit::new(MAX_CONNECTIONS_PER_IP, "connections from one address");
    loop {
        let (stream, peer) = next_client(|| listener.accept()).await;
        let permits = match each.take(peer.ip()).and_then(|permit| Ok((permit, all.take(())?))) {
            Ok(permits) => permits,
            Err(full) => {
                refuse(stream, full);
                continue;
            }
        };
        let telemetry = telemetry.clone();
        let answer = hyper::service::service_fn(move |request| answer(telemetry.clone(), request));
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(REQUEST_TIME)
            .keep_alive(false)
            .max_buf_size(MAX_REQUEST_BYTES)
            .serve_connection(TokioIo::new(stream), answer);
        tokio::spawn(async move {
            let _permits = permits;
            let _ = tokio::time::timeout(CONNECTION_TIME, connection).await;
        });
    }
}

/// Answers without waiting for the request, so that the connection holds no descriptor.
fn refuse(stream: TcpStream, full: LimitReached) {
    let body = format!("{full}\n");
    let answer = format!(
        "HTTP/1.1 429 Too Many Requests\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    );
    let _ = stream.into_std().and_then(|mut stream| stream.write_all(answer.as_bytes()));
}

async fn answer(
    telemetry: Arc<Telemetry>,
    request: Request<Incoming>,
) -> Result<Response<String>, Infallible> {
    let (status, body) = match (matches!(*request.method(), Method::GET | Method::HEAD), request.uri().path())
    {
        (true, "/metrics") => {
            let scraping = SCRAPING.lock().await;
            let page = blocking(move || {
                let _scraping = scraping;
                families::gather(&telemetry).text()
            });
            (StatusCode::OK, page.await)
        }
        (true, "/health") if telemetry.is_healthy() => (StatusCode::OK, "healthy\n".into()),
        (true, "/health") => (StatusCode::SERVICE_UNAVAILABLE, "degraded\n".into()),
        _ => (StatusCode::NOT_FOUND, "there is only GET /metrics and GET /health\n".into()),
    };
    let response = Response::builder().status(status).header(CONTENT_TYPE, prometheus_text::CONTENT_TYPE);
    Ok(response.body(body).expect("the header is our own"))
}
