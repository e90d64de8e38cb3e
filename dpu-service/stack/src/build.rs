//! Puts a volume's layers on its slice of a back end. From the bottom up: counting, reading back, the cipher.

use std::sync::Arc;

use forebay_backends::ReadBack;
use forebay_block::Device;
use forebay_cipher::{CipherError, Gcm, GcmOptions, Key, Xts};
use forebay_reactor::Reactor;
use forebay_volume::Volume;

use crate::Format;

#[derive(Clone)]
pub enum Encryption {
    None,
    Xts { key: Arc<Key>, sector_size: u32 },
    Gcm { key: Arc<Key>, options: GcmOptions },
}

impl Encryption {
    pub fn format(&self) -> Format {
        match self {
            Self::None => Format::Plain,
            Self::Xts { sector_size, .. } => Format::Xts { sector_size: *sector_size },
            Self::Gcm { .. } => Format::Gcm,
        }
    }

    pub fn key(&self) -> Option<&Arc<Key>> {
        match self {
            Self::None => None,
            Self::Xts { key, .. } | Self::Gcm { key, .. } => Some(key),
        }
    }
}

pub struct StackSpec {
    /// The volume's data and metadata, and nothing else.
    pub slice: Arc<dyn Device>,
    /// Whether the back end can lose unflushed writes and then go on, as a target that restarts does.
    pub loses_writes: bool,
    pub encryption: Encryption,
}

pub struct Stack {
    /// The top layer. Closing it leaves the back end open.
    pub device: Arc<dyn Device>,
    /// The same again, if it is a GCM volume.
    pub gcm: Option<Arc<Gcm>>,
}

/// The traffic to the back end counts towards `volume`.
pub async fn build(reactor: &Reactor, volume: &Volume, spec: StackSpec) -> Result<Stack, CipherError> {
    let mut device = volume.metered(spec.slice);
    if spec.loses_writes && !spec.encryption.format().replays_lost_writes() {
        device = ReadBack::new(device);
    }
    Ok(match spec.encryption {
        Encryption::None => Stack { device, gcm: None },
        Encryption::Xts { key, sector_size } => {
            Stack { device: Xts::new(device, &key, sector_size)?, gcm: None }
        }
        Encryption::Gcm { key, options } => {
            let options = GcmOptions { pacer: Some(volume.pacer()), ..options };
            let gcm = Gcm::open(reactor, device, &key, &options).await?;
            Stack { device: gcm.clone(), gcm: Some(gcm) }
        }
    })
}
