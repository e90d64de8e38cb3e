//! How commands reach the service.

use anyhow::{Context, Result, anyhow};
use forebay_control::v1::control_service_client::ControlServiceClient;
use forebay_control::v1::{StatusRequest, StatusResponse};
use forebay_control::{Address, MAX_MESSAGE_BYTES, TlsFiles};
use forebay_gpu_client::{Client as Attached, Options, Volume};
use forebay_service::TlsOptions;
use tonic::transport::Channel;
use tonic::{Response, Status};

pub type Client = ControlServiceClient<Channel>;

#[derive(clap::Args)]
pub struct Control {
    /// The service's control address, such as unix:DIR/control.sock
    #[arg(long, env = "FOREBAY_CONTROL", value_name = "unix:PATH|HOST:PORT")]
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

    /// Attaches as `tenant`, or else as the owner of `volume` or, for a tenant that reads it, as that.
    pub fn attach(&self, tenant: Option<&str>, volume: &str, options: Options) -> Result<(Attached, Volume)> {
        let owner = || {
            let status = self.status()?;
            let found = status.volumes.into_iter().find(|found| found.name == volume);
            found
                .map(|found| found.tenant)
                .with_context(|| format!("there is no volume {volume:?}; `forebay status` lists them"))
        };
        let tenant = tenant.map_or_else(owner, |tenant| Ok(tenant.into()))?;
        let client = self.attach_as(&tenant, options)?;
        let volume = client.volume(volume)?;
        Ok((client, volume))
    }

    pub fn attach_as(&self, tenant: &str, mut options: Options) -> Result<Attached> {
        if let Some(TlsFiles { cert, key, ca }) = self.tls.files() {
            options = options.tls(cert, key, ca);
        }
        Ok(Attached::attach(&self.address()?.to_string(), tenant, options)?)
    }

    pub fn address(&self) -> Result<Address> {
        let address = self.control.clone().map(|address| address.with_tls(self.tls.files()));
        address.context("name the service with --control or FOREBAY_CONTROL, as in unix:DIR/control.sock")
    }

    /// Connects and makes one call. A refusal by the service is a [`Refusal`].
    pub fn call<T>(&self, call: impl AsyncFnOnce(&mut Client) -> Result<Response<T>, Status>) -> Result<T> {
        let address = self.address()?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async {
            let mut client =
                Client::new(address.connect().await?).max_decoding_message_size(MAX_MESSAGE_BYTES);
            call(&mut client).await.map(Response::into_inner).map_err(|status| {
                // Only a status that was made on our side has a source.
                match std::error::Error::source(&status) {
                    Some(cause) => anyhow!(
                        "lost the service at {address} ({cause}); a change may or may not have been made"
                    ),
                    None => Refusal(status).into(),
                }
            })
        })
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{}", .0.message())]
pub struct Refusal(pub Status);
