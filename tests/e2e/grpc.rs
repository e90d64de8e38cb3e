//! The API as a gRPC client other than ours meets it.

use forebay_control::Address;
use forebay_control::v1::control_service_client::ControlServiceClient;
use forebay_control::v1::{ApplyRequest, FormatRequest};
use tonic::Code;
use tonic::transport::Channel;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;

use crate::harness::{Service, document, eventually};

pub async fn connect(service: &Service) -> Channel {
    Address::unix(service.socket()).unwrap().connect().await.unwrap()
}

#[tokio::test]
async fn refusals_have_standard_codes() {
    let service = Service::with("[tenants.t]");
    let mut client = ControlServiceClient::new(connect(&service).await);
    let good = ApplyRequest { document: b"[tenants.u]".into(), folder: "/".into(), ..Default::default() };
    for (request, code) in [
        (ApplyRequest { document: b"[tenant.u]".into(), ..good.clone() }, Code::InvalidArgument),
        (ApplyRequest { document: vec![b'x'; (4 << 20) + 1], ..good.clone() }, Code::InvalidArgument),
        (ApplyRequest { folder: "here".into(), ..good.clone() }, Code::InvalidArgument),
        (ApplyRequest { if_generation: Some(0), ..good.clone() }, Code::Aborted),
    ] {
        assert_eq!(client.apply(request).await.unwrap_err().code(), code);
    }
    assert_eq!(client.format(FormatRequest::default()).await.unwrap_err().code(), Code::NotFound);
    assert_eq!(client.apply(good).await.unwrap().into_inner().generation, 2);
}

#[test]
fn the_health_service_tells_a_running_service_from_healthy_storage() {
    let service =
        Service::with(&document(&[("a", "backend = 'ram:'; size = '1MiB'; key = 'file:late.key'")]));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut client = HealthClient::new(runtime.block_on(connect(&service)));
    let mut check = |name: &str| {
        runtime
            .block_on(client.check(HealthCheckRequest { service: name.into() }))
            .unwrap()
            .into_inner()
            .status()
    };
    assert_eq!((check(""), check("storage")), (ServingStatus::Serving, ServingStatus::NotServing));
    service.run(&["key", "new", "late.key"]).ok();
    eventually("storage is reported healthy", || (check("storage") == ServingStatus::Serving).then_some(()));
}

#[tokio::test]
async fn reflection_lists_the_services() {
    let service = Service::with("[tenants.t]");
    let request = ServerReflectionRequest {
        host: String::new(),
        message_request: Some(MessageRequest::ListServices(String::new())),
    };
    let mut client = ServerReflectionClient::new(connect(&service).await);
    let mut replies = client.server_reflection_info(tokio_stream::once(request)).await.unwrap().into_inner();
    let reply = replies.message().await.unwrap().unwrap().message_response;
    let Some(MessageResponse::ListServicesResponse(list)) = reply else { panic!("{reply:?}") };
    for name in ["forebay.v1.ControlService", "grpc.health.v1.Health"] {
        assert!(list.service.iter().any(|service| service.name == name), "{list:?}");
    }
}
