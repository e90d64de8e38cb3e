//! A DPU service with each cipher on a file and on a storage target, and the ways into it.

use std::time::Duration;

use forebay_fabrics::InitiatorOptions;
use forebay_gpu_client::{Client, Lanes, Options};
use rustix::process::Signal;

use crate::front_end::FrontEnd;
use crate::harness::{Service, volume};
use crate::host::{self, HOST_NQN, Host};
use crate::worker::HALF_BYTES;

/// In the order of their NSIDs.
pub const VOLUMES: [&str; 6] =
    ["remote-gcm", "remote-xts", "remote-plain", "file-gcm", "file-xts", "file-plain"];
const CIPHERS: [&str; 3] =
    ["key = 'file:k.key'", "key = 'file:k.key'; cipher = 'aes-256-xts'", "cipher = 'none'"];
const DPU_NQN: &str = "nqn.2020-01.test:dpu";
/// After a kill, writes wait for twice as long.
const KEEP_ALIVE: Duration = Duration::from_secs(2);
/// The quota keeps the load light, and some commands waiting.
const QUOTA: &str = "limit = { iops = 150 }";
const FLAGS: [&str; 4] = ["--idle-poll", "2ms", "--host-nqn", DPU_NQN];

pub struct Services {
    pub dpu: Service,
    pub storage: Service,
}

fn head(host_nqn: &str, tenant: &str) -> String {
    format!("listeners = ['nvme+tcp://127.0.0.1:0']\n[tenants.t]\nhosts = ['{host_nqn}']\n{tenant}\n")
}

impl Services {
    pub fn start() -> Self {
        let on_file = |nsid, size| format!("nsid = {nsid}; backend = 'file:{nsid}.img'; size = {size}");
        let extent = |nsid: u32| volume(&format!("v{nsid}"), &(on_file(nsid, 8 << 20) + "; cipher = 'none'"));
        let storage = Service::with(&(head(DPU_NQN, "") + &[1, 2, 3].map(extent).concat()));
        let table = |(nsid, name): (u32, &str)| {
            let backend = match name.starts_with("remote") {
                true => format!(
                    "nsid = {nsid}; backend = '{}'; fabric = {{ keep_alive = '{KEEP_ALIVE:?}', reconnect_delay = '100ms' }}",
                    host::path(&storage, 0, "t", nsid)
                ),
                false => on_file(nsid, 2 * HALF_BYTES),
            };
            volume(name, &format!("{backend}; {}", CIPHERS[(nsid as usize - 1) % 3]))
        };
        let mut dpu = Service::new();
        dpu.start_with(&FLAGS);
        dpu.apply(&(head(HOST_NQN, QUOTA) + &(1..).zip(VOLUMES).map(table).collect::<String>())).ok();
        dpu.run(&["format", VOLUMES[0], "--yes"]).ok();
        Self { dpu, storage }
    }

    pub fn restart(&mut self, is_dpu: bool, signal: Signal) {
        let service = if is_dpu { &mut self.dpu } else { &mut self.storage };
        assert_eq!(service.end_by(signal).success(), signal == Signal::TERM);
        service.start_with(if is_dpu { &FLAGS } else { &[] });
    }

    pub fn attach(&self) -> Client {
        let options = Options::default().lanes(Lanes::Cpu).queues(2).deadline(Duration::from_secs(3600));
        Client::attach(self.dpu.socket().to_str().unwrap(), "t", options).unwrap()
    }

    pub fn rings(&self, client: &Client, volume: &str) -> FrontEnd {
        FrontEnd::rings(client, client.volume(volume).unwrap())
    }

    pub fn host(&self, index: usize) -> FrontEnd {
        let path = host::path(&self.dpu, 0, "t", index as u32 + 1);
        let options = InitiatorOptions { keep_alive: KEEP_ALIVE, ..host::options() };
        // On a busy machine, an attempt can run out of time.
        FrontEnd::Host(crate::harness::eventually("a host connects", || {
            Host::connect_with(&path, options).ok()
        }))
    }

    /// A client and a host come, read and go. Nothing of them may stay behind.
    pub fn visit(&self) {
        for mut front_end in [self.rings(&self.attach(), VOLUMES[3]), self.host(3)] {
            crate::harness::eventually("a visitor reads", || front_end.read(0, 4096).ok());
        }
    }
}
