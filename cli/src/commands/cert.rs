//! `forebay cert`.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use forebay_admin::certificates::write_trial_set;
use forebay_control::HostPort;

use crate::flags::example;
use crate::output::print;

// limit: cert.days
const DAYS: std::ops::RangeInclusive<i64> = 1..=3650;

/// With the longest names, the certificate still fits the 64 KiB that a TLS peer takes in one message.
// limit: cert.hosts
const MAX_HOSTS: usize = 100;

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
    let mut clients = vec!["admin".to_owned(), "viewer".into()];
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
        clients.push(client);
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
    write_trial_set(&folder, &clients, &hosts, days)?;
    eprintln!("Wrote a trial set to {folder:?}, good for {days} days. The authority's key is not kept.");
    print(&document)
}

fn is_host(text: &str) -> bool {
    [format!("{text}:1"), format!("[{text}]:1")].iter().any(|address| address.parse::<HostPort>().is_ok())
}
