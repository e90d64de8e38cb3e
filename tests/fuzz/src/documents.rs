//! Any text as a document, a secret or an address. Nothing is applied, opened or run.

use std::path::Path;

use forebay_cipher::Key;
use forebay_document::{Backend, parse};
use forebay_fabrics::{ChapSecret, Endpoint, PathAddress, TlsKey};

use crate::node::secret;

/// A document's export must read back equal, and the data path must take the addresses that it took.
pub fn run(input: &[u8]) -> bool {
    let is_secret =
        ChapSecret::parse(input).is_ok() | TlsKey::parse(input).is_ok() | Key::parse(input).is_ok();
    let Ok((document, _)) = parse(input, Path::new("/folder")).map_err(|error| error.to_string()) else {
        return is_secret;
    };
    let export = document.to_string();
    match parse(export.as_bytes(), Path::new("/elsewhere")) {
        Ok((again, _)) => assert!(again == document && again.changes_to(&document).is_empty(), "{export}"),
        Err(error) => panic!("{error}, in\n{export}"),
    }
    for listener in &document.listeners {
        listener.to_string().parse::<Endpoint>().unwrap();
    }
    for volume in document.volumes.values() {
        if let Backend::Remote(paths) = &volume.backend {
            paths.iter().for_each(|path| drop(path.to_string().parse::<PathAddress>().unwrap()));
        }
    }
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let everything = include_str!("../../api/everything.toml").replace("CLOSED", "1");
    let everything = everything.replace("FINGERPRINT", &"0".repeat(32));
    let small = "listeners = []\n[tenants.a]\n[volumes.b]\ntenant = 'a'\nsize = '1MiB'\ncipher = 'none'\n";
    let backends = ["ram:", "file:../a", "spdk:0000:01:00.0/1", "nvme+tcp://[::1]:1/nqn.2020-01.a:b/1"];
    let key: String = (0..64).map(|byte| format!("{byte:02x}")).collect();
    let wide = "\u{FEFF}listeners = []".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let others = [everything.into(), key.into(), wide, secret("DHHC-1", 1), secret("NVMeTLSkey-1", 1)];
    backends
        .map(|backend| format!("{small}backend = '{backend}'\n").into())
        .into_iter()
        .chain(others)
        .collect()
}
