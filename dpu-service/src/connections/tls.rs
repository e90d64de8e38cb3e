//! The service's certificate and its clients' authorities, which follow their files. Runs on Tokio.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use forebay_control::{Pem, TlsError, TlsFiles};
use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use serde_json::json;
use tokio::signal::unix::Signal;
use tokio::sync::watch;

use crate::access::caller::{Caller, Holder};
use crate::access::certificate;
use crate::service::blocking;
use crate::{Error, Service};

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
        let (verifier, now) = (self.current().verifier, UnixTime::now());
        let mut last = holder.verdict.lock().expect("nothing panics here");
        last.take_if(|last| !last.stands(&verifier, now));
        let verdict = last.get_or_insert_with(|| Verdict::new(verifier, &holder.chain, now));
        let refusal = |error| Error::Unauthenticated(format!("the certificate no longer holds: {error}"));
        verdict.result.clone().map_err(refusal)
    }
}

/// What the last check of a connection's chain found.
#[derive(Debug)]
pub(crate) struct Verdict {
    verifier: Arc<dyn ClientCertVerifier>,
    /// In Unix time: from the check until the next of the chain's certificates expires.
    lasts: RangeInclusive<u64>,
    result: Result<(), rustls::Error>,
}

impl Verdict {
    fn new(verifier: Arc<dyn ClientCertVerifier>, chain: &[CertificateDer], now: UnixTime) -> Self {
        let (own, intermediates) = chain.split_first().expect("the handshake asks for one");
        let (result, now) = (verifier.verify_client_cert(own, intermediates, now).map(drop), now.as_secs());
        let ends = chain.iter().map(|it| certificate::not_after(it).map_or(now, |end| end.max(0) as u64));
        let end = ends.filter(|end| *end >= now && result.is_ok()).min().unwrap_or(now);
        Self { verifier, lasts: now..=end, result }
    }

    fn stands(&self, verifier: &Arc<dyn ClientCertVerifier>, now: UnixTime) -> bool {
        Arc::ptr_eq(&self.verifier, verifier) && self.lasts.contains(&now.as_secs())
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

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, KeyPair, date_time_ymd};

    use super::*;

    #[test]
    fn a_verdict_stands_until_the_certificate_expires_or_the_files_change() {
        let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
        params.not_after = date_time_ymd(2030, 1, 1);
        let chain = [CertificateDer::from(params.self_signed(&key).unwrap())];
        let load = || {
            let mut roots = rustls::RootCertStore::empty();
            roots.add(chain[0].clone()).unwrap();
            let provider = rustls::crypto::aws_lc_rs::default_provider().into();
            rustls::server::WebPkiClientVerifier::builder_with_provider(roots.into(), provider)
                .build()
                .unwrap()
        };
        let (verifier, end) = (load(), 1_893_456_000);
        let at = |seconds| UnixTime::since_unix_epoch(Duration::from_secs(seconds));
        let verdict = Verdict::new(verifier.clone(), &chain, at(end - 100));
        assert!(verdict.result.is_ok() && verdict.stands(&verifier, at(end)));
        assert!(!verdict.stands(&verifier, at(end + 1)) && !verdict.stands(&load(), at(end)));
        assert!(Verdict::new(verifier, &chain, at(end + 1)).result.is_err());
    }
}
