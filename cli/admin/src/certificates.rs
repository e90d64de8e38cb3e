//! A trial set of certificates for control over TCP. The authority's key is never written, so the set is closed.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose};
use time::OffsetDateTime;

use crate::error::{Error, Result};

const DAY: Duration = Duration::from_secs(86_400);

/// Writes `ca.pem`, and a certificate and key for each of `clients` and for a service with the names `hosts`.
pub fn write_trial_set(folder: &Path, clients: &[String], hosts: &[String], days: u32) -> Result<()> {
    let mut params = parameters("Forebay trial authority", &[], days)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
    let mut files = vec![(folder.join("ca.pem"), authority.pem(), 0o644)];

    let holders = clients.iter().map(|client| (client.as_str(), std::slice::from_ref(client), ClientAuth));
    for (holder, names, purpose) in holders.chain([("service", hosts, ServerAuth)]) {
        let key = KeyPair::generate()?;
        let mut params = parameters(holder, names, days)?;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![purpose];
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        files.push((folder.join(format!("{holder}.pem")), params.signed_by(&key, &authority)?.pem(), 0o644));
        files.push((folder.join(format!("{holder}.key")), key.serialize_pem(), 0o600));
    }

    if let Some((path, ..)) = files.iter().find(|(path, ..)| path.symlink_metadata().is_ok()) {
        return Err(Error::Exists(path.clone()));
    }
    fs::create_dir_all(folder).map_err(|cause| Error::Folder(folder.into(), cause))?;
    for (path, text, mode) in files {
        let file = OpenOptions::new().write(true).create_new(true).mode(mode).open(&path);
        file.and_then(|mut file| file.write_all(text.as_bytes()))
            .map_err(|cause| Error::Write(path, cause))?;
    }
    Ok(())
}

fn parameters(common_name: &str, names: &[String], days: u32) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name.push(DnType::CommonName, common_name);
    let now = OffsetDateTime::now_utc();
    // A DPU's clock may be behind.
    params.not_before = now - DAY;
    params.not_after = now + days * DAY;
    Ok(params)
}
