//! The flags that say how to reach the service.

use anyhow::{Context, Result};
use forebay_admin::Control;
use forebay_control::Address;
use forebay_service::TlsOptions;

#[derive(clap::Args)]
pub struct ControlFlags {
    /// The service's control address, such as unix:DIR/control.sock
    #[arg(long, env = "FOREBAY_CONTROL", value_name = "unix:PATH|HOST:PORT", help_heading = TlsOptions::HEADING)]
    pub control: Option<Address>,
    #[command(flatten)]
    tls: TlsOptions,
}

impl ControlFlags {
    pub fn service(&self) -> Result<Control> {
        let address = self.control.clone().context(
            "name the service with --control or FOREBAY_CONTROL, as in unix:DIR/control.sock; the packaged one is \
             at /run/forebay/control.sock",
        )?;
        Ok(Control { address, tls: self.tls.files() })
    }
}
