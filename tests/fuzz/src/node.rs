//! What the targets share: a tenant, a storage node that serves it, and the real initiator's round of work.

use std::cell::Cell;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use forebay_backends::Ram;
use forebay_block::IoBuf;
use forebay_doubles::disk::Disk;
use forebay_doubles::net::SimNetwork;
use forebay_fabrics::*;
use forebay_qos::Limits;
use forebay_reactor::{Reactor, Simulation};
use forebay_volume::{Export, Tenant, Volume};
use uuid::Uuid;

pub const NQN: &str = "nqn.2026-12.io.forebay:a";
/// The first two are taken at their word. The third has a TLS key, and the last must authenticate.
pub const HOSTS: [&str; 4] = ["nqn.2020-01.a:0", "nqn.2020-01.a:1", "nqn.2020-01.a:2", "nqn.2020-01.a:3"];
pub const VOLUME_BYTES: u64 = 1 << 20;

/// Nothing writes to it, so all inputs can share it.
static RAM: LazyLock<Arc<Ram>> = LazyLock::new(|| Ram::new(VOLUME_BYTES).unwrap());

thread_local! {
    /// What buffers held before. Each node draws its own, or libFuzzer would learn to send it.
    static STALE: Cell<[u8; 16]> = const { Cell::new([0; 16]) };
}

pub fn address(index: u8) -> SocketAddr {
    ([10, 0, 0, index], 4420).into()
}

pub fn stale_buffer(len_bytes: usize) -> IoBuf {
    IoBuf::copy_of(&STALE.get().repeat(len_bytes / 16))
}

pub fn assert_not_stale(bytes: &[u8]) {
    assert!(memchr::memmem::find(bytes, &STALE.get()).is_none(), "a buffer's earlier contents got out");
}

/// As nvme-cli prints one, made of one byte.
pub fn secret(prefix: &str, byte: u8) -> Vec<u8> {
    let crc = crc_fast::checksum(crc_fast::CrcAlgorithm::Crc32IsoHdlc, &[byte; 32]) as u32;
    format!("{prefix}:01:{}:", BASE64_STANDARD.encode([&[byte; 32], &crc.to_le_bytes()[..]].concat())).into()
}

pub fn chap_secret(byte: u8) -> Option<Arc<ChapSecret>> {
    Some(ChapSecret::parse(&secret("DHHC-1", byte)).unwrap().into())
}

pub fn credentials(host: usize) -> Credentials {
    match host {
        2 => Credentials {
            tls: Some(TlsKey::parse(&secret("NVMeTLSkey-1", 1)).unwrap().into()),
            ..Credentials::default()
        },
        3 => Credentials { tls: None, host: chap_secret(2), controller: chap_secret(3) },
        _ => Credentials::default(),
    }
}

/// Namespace 1 of the tenant can be written, 2 only read, and 3 is offline. 4 is in RAM, which reads
/// take a shorter way to.
pub struct Node {
    pub net: SimNetwork,
    pub reactor: Reactor,
    pub tenant: Arc<Tenant>,
    read_only: Arc<Disk>,
    pub simulation: Simulation,
}

impl Node {
    pub fn new() -> Self {
        STALE.set(Uuid::new_v4().into_bytes());
        drop([4096, 4096, 8192, 16_384].map(stale_buffer));
        let simulation = Simulation::new(1);
        let tenant = Tenant::new("a", Limits::default());
        let disks = [1, 2].map(|seed| Disk::new(seed, VOLUME_BYTES));
        let export = |nsid: u32| {
            let volume = Volume::new(nsid.to_string(), Uuid::from_u128(nsid.into()));
            match nsid {
                1 | 2 => volume.bring_online(disks[nsid as usize - 1].clone()),
                4 => volume.bring_online(RAM.clone()),
                _ => {}
            }
            (nsid, Export { volume, read_only: nsid != 1 })
        };
        tenant.set_exports([1, 2, 3, 4].map(export).into());
        let reactor = simulation.add_service_polling(1, Duration::from_millis(1)).remove(0);
        Self { net: SimNetwork::new(1), reactor, tenant, read_only: disks[1].clone(), simulation }
    }

    /// Panics if `task` never ends.
    pub fn run<T: 'static>(&self, task: impl Future<Output = T> + 'static) -> T {
        self.simulation.block_on(&self.reactor, task)
    }

    /// Starts a target on address 1, whose controllers have IDs from 1 up.
    pub fn serve(&self) -> Target {
        let options = TargetOptions { in_capsule_bytes: 4096, token: 0, archive: None };
        let target = Target::new(self.reactor.peers().clone(), Arc::new(self.net.clone()), options);
        let host = |index: usize| HostConfig { credentials: Some(credentials(index)), ..HOSTS[index].into() };
        let hosts = (0..HOSTS.len()).map(host).collect();
        let subsystem = SubsystemConfig { nqn: NQN.into(), tenant: self.tenant.clone(), hosts };
        self.run(async move {
            target.set_subsystems(vec![subsystem]).await;
            target.set_listeners(vec![Endpoint::from(address(1)).into()]).await;
            target
        })
    }

    /// Whatever its hosts have done, a target can stop.
    pub fn stop(&self, target: Target) {
        let reactor = self.reactor.clone();
        let stop = async move { reactor.timeout(Duration::from_secs(60), target.shutdown()).await };
        self.run(stop).expect("the target stops");
    }

    /// Uses all that the initiator does, through address 2. Says whether all of it succeeded.
    pub fn round(
        &self,
        host: usize,
        credentials: Credentials,
        options: InitiatorOptions,
    ) -> impl Future<Output = bool> + use<> {
        let initiator = Initiator::new(self.reactor.peers().clone(), Arc::new(self.net.clone()), HOSTS[host]);
        let path = PathAddress { endpoint: address(2).into(), nqn: NQN.into(), nsid: 1 };
        // Few attempts to reconnect keep a failed round short.
        let patience = Duration::from_secs(3);
        let options = InitiatorOptions { io_timeout: patience, fast_io_fail: Some(patience), ..options };
        let reactor = self.reactor.clone();
        async move {
            let Ok(namespace) = initiator.open_slice(0, &[path], options, credentials).await else {
                return false;
            };
            let device = namespace.device();
            let mut is_sound = true;
            let channel = device.clone().channel(&reactor);
            if device.geometry().size_bytes >= 8192 {
                let claim = RegistrationRequest {
                    takeover: Takeover::Forced,
                    ..RegistrationRequest::new(0..8192, Contents::Plain)
                };
                let mut buf = stale_buffer(8192);
                is_sound = namespace.register_writer(&reactor, &claim).await.is_ok()
                    && channel.exclude_other_writers(0).await.is_ok()
                    && channel.write(0, &mut IoBuf::zeroed(4096), true).await.is_ok()
                    && channel.write(0, &mut IoBuf::zeroed(8192), false).await.is_ok()
                    && channel.read(0, &mut buf).await.inspect(|()| assert_not_stale(&buf)).is_ok()
                    && channel.write_zeroes(0, 8192, true).await.is_ok()
                    && channel.discard(0, 8192).await.is_ok()
                    && channel.flush().await.is_ok();
                namespace.unregister_writer(&reactor).await;
            }
            device.report();
            drop(channel);
            device.close(&reactor).await.is_ok() && is_sound
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        assert_eq!(self.read_only.counts().writes, 0, "a read-only namespace was written to");
    }
}
