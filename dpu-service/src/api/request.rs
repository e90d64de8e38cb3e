//! What the methods share: the caller that the server has put on a request, and how a change is run.

use tonic::{Request, Response, Status};

use crate::access::Caller;
use crate::access::view::{Scope, scope_of};
use crate::error::Error;

pub(super) type Reply<T> = Result<Response<T>, Status>;

pub(super) fn unknown_caller() -> Status {
    Status::unauthenticated("the caller is unknown")
}

pub(super) fn caller<T>(request: &Request<T>) -> Result<Caller, Status> {
    request.extensions().get().cloned().ok_or_else(unknown_caller)
}

/// What the caller may see, by the role that it had once its whole request was there.
pub(super) fn scope<T>(request: &Request<T>) -> Scope<'_> {
    scope_of(request.extensions().get())
}

/// Runs a change to its end, even if the caller hangs up.
pub(super) async fn detached<T: Send + 'static>(
    change: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Reply<T> {
    let result = tokio::spawn(change).await.map_err(|error| Status::internal(error.to_string()))?;
    Ok(Response::new(result?))
}
