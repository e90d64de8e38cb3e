//! The service's certificate and its clients' authorities, which follow their files. Runs on Tokio.

use std::sync::Arc;
use std::time::Duration;

use forebay_control::{Pem, TlsError, TlsFiles};
use rustls::ServerConfig;
use rustls::pki_types::UnixTime;
use rustls::server::danger::ClientCertVerifier;
use serde_json::json;
use tokio::signal::unix::Signal;
use tokio::sync::watch;

use super::certificate::{self, ClientCertificate};
use super::{Audit, Caller};
use crate::error::Error;
use crate::support::blocking;

const PERIOD: Duration = Duration::from_secs(1);

pub(crate) struct Tls {
    files: TlsFiles,
    current: watch::Sender<Loaded>,
}

#[derive(Clone)]
pub(crate) struct Loaded {
    pub config: Arc<ServerConfig>,
    verifier: Arc<dyn ClientCertVerifier>,
    /// When our certificate expires, in Unix time.
    pub not_after: Option<u64>,
    /// Whether the files have since changed into something unusable.
    pub is_stale: bool,
}

impl Loaded {
    fn new(pem: &Pem) -> Result<Self, TlsError> {
        let credentials = pem.parse()?;
        let (config, verifier) = credentials.server();
        let not_after = certificate::not_after(credentials.certificate());
        Ok(Self { config, verifier, not_after, is_stale: false })
    }
}

impl Tls {
    /// Also gives what the files held.
    pub fn load(files: TlsFiles) -> Result<(Arc<Self>, Pem), TlsError> {
        let pem = files.read()?;
        Ok((Arc::new(Self { files, current: watch::Sender::new(Loaded::new(&pem)?) }), pem))
    }

    pub fn current(&self) -> Loaded {
        self.current.borrow().clone()
    }

    /// A connection may outlast its certificate, or our trust in that one's authority.
    pub fn verify(&self, client: &ClientCertificate) -> Result<(), Error> {
        let verified = client.verify(self.current().verifier, UnixTime::now());
        verified.map_err(|error| Error::Unauthenticated(format!("the certificate no longer holds: {error}")))
    }

    /// Reloads the files whenever they differ from what they were. SIGHUP only makes it look at once.
    pub async fn follow(self: Arc<Self>, audit: Arc<Audit>, loaded: Pem, mut hang_up: Signal) {
        const ACTION: &str = "reload certificates";
        let mut seen = Ok(loaded);
        loop {
            let _ = tokio::time::timeout(PERIOD, hang_up.recv()).await;
            let files = self.files.clone();
            let read = blocking(move || files.read()).await;
            if read == seen {
                continue;
            }
            seen = read;
            match seen.as_ref().map_err(TlsError::clone).and_then(Loaded::new) {
                Ok(loaded) => {
                    tracing::info!("reloaded the certificates");
                    audit.done(&Caller::own(), ACTION, json!({ "not_after": loaded.not_after }));
                    self.current.send_replace(loaded);
                }
                Err(error) => {
                    tracing::warn!("the certificates of before stay in use, since {error}");
                    audit.refused(&Caller::own(), ACTION, &Error::Invalid(error.to_string()));
                    self.current.send_modify(|loaded| loaded.is_stale = true);
                }
            }
        }
    }
}
