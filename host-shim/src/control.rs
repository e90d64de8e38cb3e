//! The shim's gRPC calls, made blocking.

use forebay_control::Address;
use forebay_control::v1::attach_service_client::AttachServiceClient;
use forebay_control::v1::{AttachRequest, AttachResponse, Namespace, NamespacesRequest};
use tonic::transport::Channel;

use crate::{Error, PATIENCE};

pub(crate) fn attach(
    control: &Address,
    tenant: &str,
    queues: u32,
    depth: u32,
) -> Result<AttachResponse, Error> {
    let request =
        AttachRequest { tenant: tenant.into(), ring_versions: vec![forebay_queue::VERSION], queues, depth };
    call(control, async |mut client| client.attach(request).await)
}

pub(crate) fn namespaces(control: &Address, tenant: &str) -> Result<Vec<Namespace>, Error> {
    let request = NamespacesRequest { tenant: tenant.into() };
    Ok(call(control, async |mut client| client.namespaces(request).await)?.namespaces)
}

/// Runs on a thread of its own, since the caller may be inside a Tokio runtime.
fn call<T: Send>(
    control: &Address,
    rpc: impl AsyncFnOnce(AttachServiceClient<Channel>) -> tonic::Result<tonic::Response<T>> + Send,
) -> Result<T, Error> {
    let body = || {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::Runtime)?;
        let exchange = async {
            let reply = rpc(AttachServiceClient::new(control.connect().await?)).await;
            reply.map(tonic::Response::into_inner).map_err(|status| Error::Refused(status.message().into()))
        };
        runtime.block_on(async {
            tokio::time::timeout(PATIENCE, exchange).await.unwrap_or(Err(Error::NoAnswer))
        })
    };
    std::thread::scope(|scope| scope.spawn(body).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
