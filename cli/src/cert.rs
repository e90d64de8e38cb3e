//! `forebay cert`.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use forebay_control::HostPort;
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose};
use time::OffsetDateTime;

use crate::example;
use crate::output::print;

// limit: cert.days
const DAYS: std::ops::RangeInclusive<i64> = 1..=3650;

/// With the longest names, the certificate still fits the 64 KiB that a TLS peer takes in one message.
// limit: cert.hosts
const MAX_HOSTS: usize = 100;
const DAY: Duration = Duration::from_secs(86_400);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write a trial set into a folder, never over existing files, and print the document's lines for it
    #[command(after_help = example("cert new tls --tenant train", "docs/security.md#control-over-tcp"))]
    New {
        /// The folder, which is created if need be
        #[arg(value_name = "DIR")]
        folder: PathBuf,
        /// A name or IP address by which clients reach the service, besides localhost; may be repeated
        #[arg(long, value_name = "HOST")]
        host: Vec<String>,
        /// A tenant that gets a certificate; may be repeated
        #[arg(long, value_name = "NAME")]
        tenant: Vec<String>,
        /// How long the certificates last
        #[arg(long, value_name = "N", default_value_t = 90, value_parser = clap::value_parser!(u32).range(DAYS))]
        days: u32,
    },
}

pub fn run(Command::New { folder, host, tenant, days }: Command) -> Result<()> {
    let mut document = String::from("[access]\nadmins = [\"admin\"]\nviewers = [\"viewer\"]\n");
    let mut holders = vec![("admin".to_owned(), ClientAuth), ("viewer".into(), ClientAuth)];
    for name in &tenant {
        let client = format!("tenant-{name}");
        let key = if name.contains('.') { format!("{name:?}") } else { name.clone() };
        let table = format!("\n[tenants.{key}]\nclients = [{client:?}]\n");
        ensure!(
            is_host(&client) && !name.is_empty(),
            "no certificate can be named after the tenant {name:?}; choose a name that could be a host's"
        );
        ensure!(!document.contains(&table), "--tenant {name:?} is given twice; give it once");
        document += &table;
        holders.push((client, ClientAuth));
    }
    forebay_document::parse(document.as_bytes(), Path::new(""))
        .map_err(|error| anyhow!("--tenant: {}", error.message))?;
    ensure!(host.len() <= MAX_HOSTS, "--host may be given at most {MAX_HOSTS} times");
    let mut hosts = ["localhost", "127.0.0.1", "::1"].map(String::from).to_vec();
    for host in &host {
        let bare = host.trim_matches(['[', ']']);
        ensure!(is_host(bare), "--host {host:?} is not a host name or an IP address; leave out any port");
        hosts.push(bare.into());
    }

    let mut params = parameters("Forebay trial authority", Vec::new(), days)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
    let mut files = vec![("ca.pem".to_owned(), authority.pem(), 0o644)];
    for (holder, purpose) in holders.into_iter().chain([("service".into(), ServerAuth)]) {
        let names = if purpose == ServerAuth { hosts.clone() } else { vec![holder.clone()] };
        let (mut params, key) = (parameters(&holder, names, days)?, KeyPair::generate()?);
        (params.key_usages, params.extended_key_usages) =
            (vec![KeyUsagePurpose::DigitalSignature], vec![purpose]);
        (params.is_ca, params.use_authority_key_identifier_extension) = (IsCa::ExplicitNoCa, true);
        files.push((format!("{holder}.pem"), params.signed_by(&key, &authority)?.pem(), 0o644));
        files.push((format!("{holder}.key"), key.serialize_pem(), 0o600));
    }

    for path in files.iter().map(|(name, ..)| folder.join(name)) {
        ensure!(
            path.symlink_metadata().is_err(),
            "{path:?} exists, and is never overwritten; choose another folder"
        );
    }
    fs::create_dir_all(&folder).with_context(|| format!("cannot make {folder:?}"))?;
    for (name, text, mode) in files {
        let path = folder.join(name);
        let file = OpenOptions::new().write(true).create_new(true).mode(mode).open(&path);
        file.and_then(|mut file| file.write_all(text.as_bytes()))
            .with_context(|| format!("cannot write {path:?}"))?;
    }
    eprintln!("Wrote a trial set to {folder:?}, good for {days} days. The authority's key is not kept.");
    print(&document)
}

fn is_host(text: &str) -> bool {
    [format!("{text}:1"), format!("[{text}]:1")].iter().any(|address| address.parse::<HostPort>().is_ok())
}

fn parameters(common_name: &str, names: Vec<String>, days: u32) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name.push(DnType::CommonName, common_name);
    let now = OffsetDateTime::now_utc();
    // A DPU's clock may be behind.
    (params.not_before, params.not_after) = (now - DAY, now + days * DAY);
    Ok(params)
}
