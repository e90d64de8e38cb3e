//! What the tests share: recognisable blocks, and a service that takes one step at a time.

use std::rc::Rc;
use std::sync::Arc;

use forebay_block::{Channel, Device, IoBuf, IoError};
use forebay_cipher::{CipherError, Gcm, GcmOptions, Key, OpenAs, Scrubbed, Writer};
use forebay_doubles::disk::Disk;
use forebay_reactor::{Reactor, Simulation};
use uuid::Uuid;

use crate::decryptor::SECOND_COPY;

pub const UUID: Uuid = Uuid::from_u128(0x0b1c6f3e_52a7_4d0e_9c41_7e5d2a8f6b90);

pub fn key_bytes(byte: u8) -> [u8; 64] {
    std::array::from_fn(|at| 0x80 | (byte + at as u8))
}

pub fn key(byte: u8) -> Key {
    Key::parse(&key_bytes(byte)).unwrap()
}

/// Names that start with the same letter are one service's.
pub fn named(name: &str) -> Writer {
    Writer { service_id: Uuid::from_u128(name.as_bytes()[0].into()), name: name.into() }
}

pub fn writer(name: &str) -> GcmOptions {
    GcmOptions::new(OpenAs::Writer(named(name)))
}

pub fn reader() -> GcmOptions {
    GcmOptions::new(OpenAs::Reader)
}

/// Opens it in a service of its own.
pub fn open(disk: &Arc<Disk>, key_byte: u8, options: GcmOptions) -> Result<Opened, CipherError> {
    Service::new().open_with(disk.clone(), key(key_byte), options)
}

/// Puts `block` in both copies of the header or the map.
pub fn put_back(disk: &Disk, offset: u64, block: &[u8]) {
    for copy in [0, SECOND_COPY] {
        disk.tamper(copy + offset, |stored| stored.copy_from_slice(block));
    }
}

pub async fn reencrypt(volume: &Arc<Gcm>, reactor: &Reactor) -> Result<(), CipherError> {
    while volume.reencrypted_bytes().is_some() {
        volume.reencrypt_step(reactor, async |len_bytes| ((), len_bytes)).await?;
    }
    Ok(())
}

/// Blocks that name themselves and their version. Version 0 is zeros.
pub fn blocks(first: u64, count: usize, version: u32) -> IoBuf {
    let mut buf = IoBuf::zeroed(count * 4096);
    if version == 0 {
        return buf;
    }
    for (bytes, block) in buf.chunks_mut(4096).zip(first..) {
        bytes.fill(version as u8 | 1);
        bytes[..4].copy_from_slice(&version.to_le_bytes());
        bytes[4088..].copy_from_slice(&block.to_le_bytes());
    }
    buf
}

/// The version of each block, or `None` if any of them is garbage.
pub fn versions(first: u64, bytes: &[u8]) -> Option<Vec<u32>> {
    let version = |(bytes, block): (&[u8], u64)| {
        let version = u32::from_le_bytes(bytes[..4].try_into().unwrap());
        (*bytes == *blocks(block, 1, version)).then_some(version)
    };
    bytes.chunks(4096).zip(first..).map(version).collect()
}

/// A simulated service with one reactor.
#[derive(Clone)]
pub struct Service {
    pub simulation: Rc<Simulation>,
    pub reactor: Reactor,
}

impl Service {
    pub fn new() -> Self {
        let simulation = Rc::new(Simulation::new(1));
        Self { reactor: simulation.add_service(1).remove(0), simulation }
    }

    pub fn run<T: 'static>(&self, task: impl AsyncFnOnce(&Reactor) -> T + 'static) -> T {
        let reactor = self.reactor.clone();
        self.simulation.block_on(&self.reactor, async move { task(&reactor).await })
    }

    pub fn format(&self, device: Arc<dyn Device>, size_bytes: u64) {
        self.run(async move |reactor| Gcm::format(reactor, &device, &key(1), UUID, Some(size_bytes)).await)
            .unwrap();
    }

    pub fn open_with(
        &self,
        device: Arc<dyn Device>,
        key: Key,
        options: GcmOptions,
    ) -> Result<Opened, CipherError> {
        let gcm = self.run(async move |reactor| Gcm::open(reactor, device, &key, &options).await)?;
        Ok(self.attach(gcm))
    }

    pub fn open(&self, device: Arc<dyn Device>) -> Opened {
        self.open_with(device, key(1), writer("a")).unwrap()
    }

    /// A new volume on a disk full of noise.
    pub fn create(&self, size_bytes: u64) -> (Arc<Disk>, Opened) {
        let disk = Disk::with_noise(1, Gcm::backend_bytes(size_bytes).unwrap());
        self.format(disk.clone(), size_bytes);
        (disk.clone(), self.open(disk))
    }

    pub fn attach<D: Device>(&self, device: Arc<D>) -> Opened<D> {
        Opened { service: self.clone(), channel: device.clone().channel(&self.reactor), device }
    }
}

pub struct Opened<D = Gcm> {
    pub service: Service,
    pub device: Arc<D>,
    pub channel: Rc<dyn Channel>,
}

impl<D: Device + 'static> Opened<D> {
    pub fn io<T: 'static>(&self, task: impl AsyncFnOnce(&dyn Channel) -> T + 'static) -> T {
        let channel = self.channel.clone();
        self.service.run(async move |_| task(&*channel).await)
    }

    pub fn write(&self, first: u64, count: usize, version: u32) -> Result<(), IoError> {
        self.io(async move |channel| {
            channel.write(first * 4096, &mut blocks(first, count, version), false).await
        })
    }

    pub fn read(&self, first: u64, count: usize) -> Result<Vec<u32>, IoError> {
        self.io(async move |channel| {
            let mut buf = IoBuf::copy_of(&vec![0xee; count * 4096]);
            let result = channel.read(first * 4096, &mut buf).await;
            assert!(
                result.is_ok() || buf.iter().all(|byte| matches!(byte, 0 | 0xee)),
                "a failed read left data"
            );
            result.map(|()| versions(first, &buf).expect("garbage"))
        })
    }

    pub fn trim(&self, first: u64, count: u64) -> Result<(), IoError> {
        self.io(async move |channel| channel.discard(first * 4096, count * 4096).await)
    }

    pub fn flush(&self) -> Result<(), IoError> {
        self.io(async |channel| channel.flush().await)
    }

    pub fn counter(&self, name: &str) -> u64 {
        self.device.report().counters.iter().find(|counter| counter.0 == name).unwrap().1
    }

    pub fn close(self) -> Result<(), IoError> {
        self.service.run(async move |reactor| self.device.close(reactor).await)
    }
}

impl Opened {
    pub fn admin<T: 'static>(&self, task: impl AsyncFnOnce(&Arc<Gcm>, &Reactor) -> T + 'static) -> T {
        let gcm = self.device.clone();
        self.service.run(async move |reactor| task(&gcm, reactor).await)
    }

    /// Leaves the re-encryption to be done.
    pub fn rotate(&self, key_byte: u8) -> Result<(), CipherError> {
        self.admin(async move |gcm, reactor| {
            gcm.add_key(reactor, &key(key_byte)).await?;
            gcm.switch_key(reactor, &key(key_byte)).await
        })
    }

    pub fn reencrypt(&self) -> Result<(), CipherError> {
        self.admin(reencrypt)
    }

    pub fn scrub(&self) -> Scrubbed {
        self.admin(async |gcm, reactor| {
            let mut found = Scrubbed::default();
            while gcm.scrub_step(reactor, &mut found, async |len_bytes| ((), len_bytes)).await.unwrap() {}
            found
        })
    }
}
