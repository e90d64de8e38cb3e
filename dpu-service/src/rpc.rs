//! The gRPC services on a control socket, and who may call them.

use std::sync::Arc;

use forebay_control::v1::control_service_server::{ControlService, ControlServiceServer};
use forebay_control::v1::*;
use forebay_document::MAX_DOCUMENT_BYTES;
use tonic::service::Routes;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::UdsConnectInfo;
use tonic::{Request, Response, Status};
use tonic_health::server::health_reporter;

use crate::audit::Caller;
use crate::service::own_uid;
use crate::{Error, Service, apply, attach, format, health, scheduling, status, upkeep};

/// Health and reflection are open to all who can reach the socket.
pub(crate) fn routes(service: &Arc<Service>) -> Routes {
    let control = ControlServiceServer::new(Control(service.clone()))
        .max_decoding_message_size(MAX_DOCUMENT_BYTES + (64 << 10));
    let guarded = service.clone();
    let (reporter, health) = health_reporter();
    tokio::spawn(health::run(service.clone(), reporter));
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(forebay_control::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    Routes::new(InterceptedService::new(control, move |request| admit_admin(&guarded, request)))
        .add_service(attach::server(service))
        .add_service(health)
        .add_service(reflection().build_v1().expect("the descriptors are our own"))
        .add_service(reflection().build_v1alpha().expect("the descriptors are our own"))
}

/// The process at the other end of the socket, as the kernel vouches for it.
pub(crate) fn caller<T>(request: &Request<T>) -> Result<Caller, Status> {
    let peer = request.extensions().get::<UdsConnectInfo>().and_then(|connection| connection.peer_cred);
    let peer = peer.ok_or_else(|| Status::unauthenticated("the caller's user is unknown"))?;
    Ok(Caller { uid: peer.uid(), pid: peer.pid() })
}

/// Runs before any method, and before its message is read.
fn admit_admin(service: &Service, request: Request<()>) -> Result<Request<()>, Status> {
    let caller = caller(&request)?;
    if caller.uid != 0 && caller.uid != own_uid() {
        service.audit.denied(caller, "control", &Error::NotAdmin);
        return Err(Error::NotAdmin.into());
    }
    Ok(request)
}

/// Runs a change to its end, even if the caller hangs up.
async fn detached<T: Send + 'static>(
    change: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<Response<T>, Status> {
    let result = tokio::spawn(change).await.map_err(|error| Status::internal(error.to_string()))?;
    Ok(Response::new(result?))
}

struct Control(Arc<Service>);

#[tonic::async_trait]
impl ControlService for Control {
    async fn apply(&self, request: Request<ApplyRequest>) -> Result<Response<ApplyResponse>, Status> {
        let (service, caller) = (self.0.clone(), caller(&request)?);
        detached(async move { apply::apply(&service, caller, request.into_inner()).await }).await
    }

    async fn export(&self, _: Request<ExportRequest>) -> Result<Response<ExportResponse>, Status> {
        let state = &self.0.live().state;
        Ok(Response::new(ExportResponse {
            document: state.document.to_string(),
            generation: state.generation,
        }))
    }

    async fn status(&self, _: Request<StatusRequest>) -> Result<Response<StatusResponse>, Status> {
        Ok(Response::new(status::status(&self.0)))
    }

    async fn activity(&self, _: Request<ActivityRequest>) -> Result<Response<ActivityResponse>, Status> {
        Ok(Response::new(scheduling::activity(&self.0)))
    }

    async fn format(&self, request: Request<FormatRequest>) -> Result<Response<FormatResponse>, Status> {
        let (service, caller) = (self.0.clone(), caller(&request)?);
        detached(async move { format::format(&service, caller, request.into_inner()).await }).await
    }

    async fn rotate(&self, request: Request<RotateRequest>) -> Result<Response<RotateResponse>, Status> {
        let (service, caller) = (self.0.clone(), caller(&request)?);
        detached(async move { upkeep::rotate(&service, caller, request.into_inner()).await }).await
    }

    async fn scrub(&self, request: Request<ScrubRequest>) -> Result<Response<ScrubResponse>, Status> {
        let service = self.0.clone();
        detached(async move { upkeep::scrub(&service, request.into_inner()).await }).await
    }

    async fn erase(&self, request: Request<EraseRequest>) -> Result<Response<EraseResponse>, Status> {
        let (service, caller) = (self.0.clone(), caller(&request)?);
        detached(async move { upkeep::erase(&service, caller, request.into_inner()).await }).await
    }
}
