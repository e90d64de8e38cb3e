//! How commands reach the service.

use std::io::ErrorKind;

use anyhow::{Context, Result, anyhow};
use forebay_control::v1::control_service_client::ControlServiceClient;
use forebay_control::v1::{
    ActivityRequest, ActivityResponse, AttachmentStatus, StatusRequest, StatusResponse, VolumeStatus,
};
use forebay_control::{Address, ConnectError, MAX_MESSAGE_BYTES, TlsFiles};
use forebay_gpu_client::{Client as Attached, Options, Volume};
use forebay_service::TlsOptions;
use tonic::transport::Channel;
use tonic::{Response, Status};

pub type Client = ControlServiceClient<Channel>;

#[derive(clap::Args)]
pub struct Control {
    /// The service's control address, such as unix:DIR/control.sock
    #[arg(long, env = "FOREBAY_CONTROL", value_name = "unix:PATH|HOST:PORT", help_heading = TlsOptions::HEADING)]
    control: Option<Address>,
    #[command(flatten)]
    tls: TlsOptions,
}

impl Control {
    pub fn at(address: Address) -> Self {
        Self { control: Some(address), tls: TlsOptions::default() }
    }

    pub fn is_given(&self) -> bool {
        self.control.is_some()
    }

    pub fn status(&self) -> Result<StatusResponse> {
        self.call(async |client| client.status(StatusRequest {}).await)
    }

    pub fn activity(&self) -> Result<ActivityResponse> {
        self.call(async |client| client.activity(ActivityRequest {}).await)
    }

    /// What the service has counted for `client`.
    pub fn attachment(&self, client: &Attached) -> Result<AttachmentStatus> {
        let found = self.status()?.attachments.into_iter().find(|attachment| attachment.id == client.id());
        found.context("the service has ended the attachment")
    }

    /// Attaches as `tenant`, or else as the owner of `volume` or, for a tenant that reads it, as that.
    pub fn attach(&self, tenant: Option<&str>, volume: &str, options: Options) -> Result<(Attached, Volume)> {
        let owner = || anyhow::Ok(find_volume(&self.status()?, volume)?.tenant.clone());
        let tenant = tenant.map_or_else(owner, |tenant| Ok(tenant.into()))?;
        let client = self.attach_as(&tenant, options)?;
        let volume = client.volume(volume)?;
        Ok((client, volume))
    }

    pub fn attach_as(&self, tenant: &str, options: Options) -> Result<Attached> {
        Ok(Attached::attach(&self.address()?.to_string(), tenant, self.with_tls(options))?)
    }

    pub fn with_tls(&self, options: Options) -> Options {
        match self.tls.files() {
            Some(TlsFiles { cert, key, ca }) => options.tls(cert, key, ca),
            None => options,
        }
    }

    pub fn address(&self) -> Result<Address> {
        let address = self.control.clone().map(|address| address.with_tls(self.tls.files()));
        address.context(
            "name the service with --control or FOREBAY_CONTROL, as in unix:DIR/control.sock; the packaged one is \
             at /run/forebay/control.sock",
        )
    }

    /// Connects and makes one call. A refusal by the service is a [`Refusal`].
    pub fn call<T>(&self, call: impl AsyncFnOnce(&mut Client) -> Result<Response<T>, Status>) -> Result<T> {
        let address = self.address()?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async {
            let channel = address.connect().await.map_err(|error| with_remedy(error, &address))?;
            let mut client = Client::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
            call(&mut client).await.map(Response::into_inner).map_err(|status| {
                // Only a status that was made on our side has a source.
                match std::error::Error::source(&status) {
                    Some(cause) => anyhow!(
                        "lost the service at {address} ({cause}); a change may or may not have been made, so look at \
                         `forebay status` once it is back"
                    ),
                    None => Refusal(status).into(),
                }
            })
        })
    }
}

/// Adds what to do, where that lies in our flags.
fn with_remedy(error: ConnectError, address: &Address) -> anyhow::Error {
    match (&error, address.path()) {
        (ConnectError::NoService(_), Some(path)) if path.is_dir() => {
            anyhow!("{path:?} is a folder; name the service's socket, as in {:?}", path.join("control.sock"))
        }
        (ConnectError::Socket(_, cause), None) if cause.kind() == ErrorKind::InvalidData => anyhow!(
            "{error}: {cause}; check that --control is a name in the service's certificate, and that --tls-ca \
             and --tls-cert are from its authority"
        ),
        _ => error.into(),
    }
}

pub fn find_volume<'a>(status: &'a StatusResponse, name: &str) -> Result<&'a VolumeStatus> {
    let found = status.volumes.iter().find(|found| found.name == name);
    found.with_context(|| format!("there is no volume {name:?}; `forebay status` lists them"))
}

#[derive(Debug, thiserror::Error)]
#[error("{}", .0.message())]
pub struct Refusal(pub Status);
