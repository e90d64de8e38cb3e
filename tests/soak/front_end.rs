//! Blocking I/O on one volume, through the rings or as an NVMe/TCP host.

use forebay_block::IoError;
use forebay_gpu_client::{Buffer, Client, Error, Volume};

use crate::host::Host;

pub const MAX_BYTES: usize = 64 << 10;

pub enum FrontEnd {
    Rings { client: Client, volume: Volume, buffer: Buffer },
    Host(Host),
}

/// Only a command may fail. The attachment must outlast every restart.
fn failure(error: Error) -> IoError {
    match error {
        Error::Io { status, .. } => status.into(),
        error => panic!("{error}"),
    }
}

impl FrontEnd {
    pub fn rings(client: &Client, volume: Volume) -> Self {
        Self::Rings { client: client.clone(), volume, buffer: client.alloc(MAX_BYTES).unwrap() }
    }

    pub fn name(&self) -> &'static str {
        if let Self::Host(_) = self { "a host" } else { "rings" }
    }

    pub fn read(&mut self, offset: u64, len_bytes: usize) -> Result<Vec<u8>, IoError> {
        match self {
            Self::Host(host) => host.read(offset, len_bytes),
            Self::Rings { client, volume, buffer } => {
                // Or what was written from this buffer could pass for what was read.
                let mut bytes = vec![0xee; len_bytes];
                buffer.upload(0, &bytes).unwrap();
                client.read(volume, offset, buffer, ..len_bytes).map_err(failure)?;
                buffer.download(0, &mut bytes).unwrap();
                Ok(bytes)
            }
        }
    }

    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), IoError> {
        match self {
            Self::Host(host) => host.write(offset, bytes, false),
            Self::Rings { client, volume, buffer } => {
                buffer.upload(0, bytes).unwrap();
                client.write(volume, offset, buffer, ..bytes.len()).map_err(failure)
            }
        }
    }

    pub fn flush(&self) -> Result<(), IoError> {
        match self {
            Self::Host(host) => host.flush(),
            Self::Rings { client, volume, .. } => client.flush(volume).map_err(failure),
        }
    }
}
