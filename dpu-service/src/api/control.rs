//! `ControlService`: hands each call to the module that does its work. Runs on Tokio.

use std::sync::Arc;

use forebay_control::v1::control_service_server::{ControlService, ControlServiceServer};
use forebay_control::v1::*;
use tonic::{Request, Response, Status};

use crate::Service;
use crate::access::view;
use crate::api::server::{audited, caller, detached, role};
use crate::maintenance::format;
use crate::maintenance::operation as upkeep;
use crate::reconcile as apply;
use crate::telemetry::activity as scheduling;
use crate::telemetry::status;
use crate::telemetry::watch::{self, Watch};

pub(crate) struct Control(Arc<Service>);

pub(crate) fn server(service: &Arc<Service>) -> ControlServiceServer<Control> {
    ControlServiceServer::new(Control(service.clone()))
}

#[tonic::async_trait]
impl ControlService for Control {
    async fn apply(&self, request: Request<ApplyRequest>) -> Result<Response<ApplyResponse>, Status> {
        let (service, caller) = (self.0.clone(), caller(&request)?);
        detached(async move { apply::apply(&service, &caller, request.into_inner(), None).await }).await
    }

    async fn export(&self, _: Request<ExportRequest>) -> Result<Response<ExportResponse>, Status> {
        let state = &self.0.live().state;
        Ok(Response::new(ExportResponse {
            document: state.document.to_string(),
            generation: state.generation,
        }))
    }

    async fn status(&self, request: Request<StatusRequest>) -> Result<Response<StatusResponse>, Status> {
        let scope = view::narrowed(role(&request));
        let all = status::status(&self.0, scope);
        Ok(Response::new(match scope {
            Some(own) => view::status(all, &self.0.live().state.document, own),
            None => all,
        }))
    }

    async fn activity(
        &self,
        request: Request<ActivityRequest>,
    ) -> Result<Response<ActivityResponse>, Status> {
        let scope = view::narrowed(role(&request));
        let all = scheduling::activity(&self.0, scope);
        Ok(Response::new(match scope {
            Some(own) => view::activity(all, own),
            None => all,
        }))
    }

    type WatchEventsStream = Watch<WatchEventsResponse>;

    async fn watch_events(
        &self,
        request: Request<WatchEventsRequest>,
    ) -> Result<Response<Self::WatchEventsStream>, Status> {
        let caller = caller(&request)?;
        let stream = watch::events(self.0.clone(), caller.clone());
        Ok(Response::new(audited(&self.0, &caller, "watch events", stream)?))
    }

    type WatchStatisticsStream = Watch<WatchStatisticsResponse>;

    async fn watch_statistics(
        &self,
        request: Request<WatchStatisticsRequest>,
    ) -> Result<Response<Self::WatchStatisticsStream>, Status> {
        let caller = caller(&request)?;
        let stream = watch::statistics(self.0.clone(), caller.clone(), request.into_inner());
        Ok(Response::new(audited(&self.0, &caller, "watch statistics", stream)?))
    }

    async fn format(&self, request: Request<FormatRequest>) -> Result<Response<FormatResponse>, Status> {
        let (service, caller) = (self.0.clone(), caller(&request)?);
        detached(async move { format::format(&service, &caller, request.into_inner()).await }).await
    }

    async fn rotate(&self, request: Request<RotateRequest>) -> Result<Response<RotateResponse>, Status> {
        let (service, caller) = (self.0.clone(), caller(&request)?);
        detached(async move { upkeep::rotate(&service, &caller, request.into_inner()).await }).await
    }

    async fn scrub(&self, request: Request<ScrubRequest>) -> Result<Response<ScrubResponse>, Status> {
        let (service, caller) = (self.0.clone(), caller(&request)?);
        detached(async move { upkeep::scrub(&service, &caller, request.into_inner()).await }).await
    }

    async fn erase(&self, request: Request<EraseRequest>) -> Result<Response<EraseResponse>, Status> {
        let (service, caller) = (self.0.clone(), caller(&request)?);
        detached(async move { upkeep::erase(&service, &caller, request.into_inner()).await }).await
    }
}
