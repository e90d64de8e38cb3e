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

use crate::caller::{Caller, Holder};
use crate::service::blocking;
use crate::{Error, Service, certificate};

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
    pub not_after: Option<i64>,
    /// Whether the files have since changed into something unusable.
    pub is_stale: bool,
}

impl Loaded {
    fn new(pem: &Pem) -> Result<Self, TlsError> {
        let credentials = pem.parse()?;
        let (config, verifier) = credentials.server();
        Ok(Self {
            config,
            verifier,
            not_after: certificate::not_after(credentials.certificate()),
            is_stale: false,
        })
    }
}

impl Tls {
    /// Also gives what the files held.
    pub fn load(files: TlsFiles) -> Result<(Self, Pem), TlsError> {
        let pem = files.read()?;
        Ok((Self { files, current: watch::Sender::new(Loaded::new(&pem)?) }, pem))
    }

    pub fn current(&self) -> Loaded {
        self.current.borrow().clone()
    }

    /// A connection may outlast its certificate, or our trust in that one's authority.
    pub fn verify(&self, holder: &Holder) -> Result<(), Error> {
        let (own, intermediates) = holder.chain.split_first().expect("the handshake asks for one");
        let verified = self.current().verifier.verify_client_cert(own, intermediates, UnixTime::now());
        verified
            .map(drop)
            .map_err(|error| Error::Unauthenticated(format!("the certificate no longer holds: {error}")))
    }
}

/// Takes up the files whenever they differ from what they were. SIGHUP only makes it look at once.
pub(crate) async fn follow(service: Arc<Service>, loaded: Pem, mut hang_up: Signal) {
    let Some(tls) = service.tls.get() else { return };
    let mut seen = Ok(loaded);
    loop {
        let _ = tokio::time::timeout(PERIOD, hang_up.recv()).await;
        let files = tls.files.clone();
        let read = blocking(move || files.read()).await;
        if read == seen {
            continue;
        }
        seen = read;
        match seen.as_ref().map_err(TlsError::clone).and_then(Loaded::new) {
            Ok(loaded) => {
                tracing::info!("reloaded the certificates");
                service.audit.done(
                    &Caller::own(),
                    "reload certificates",
                    json!({ "not_after": loaded.not_after }),
                );
                tls.current.send_replace(loaded);
            }
            Err(error) => {
                tracing::warn!("the certificates of before stay in use, since {error}");
                service.audit.refused(
                    &Caller::own(),
                    "reload certificates",
                    &Error::Invalid(error.to_string()),
                );
                tls.current.send_modify(|loaded| loaded.is_stale = true);
            }
        }
    }
}
