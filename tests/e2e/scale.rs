//! A thousand volumes, and a thousand connections, on one service.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forebay_block::{Channel, IoBuf};
use forebay_fabrics::{Initiator, InitiatorOptions};
use forebay_gpu_client::{Client, Lanes, Options};
use forebay_net::Sockets;
use forebay_reactor::{Threads, allowed_cores};
use futures_util::{StreamExt, stream};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::harness::{Service, eventually, skip, volume};
use crate::host::{self, HOST_NQN, Host};

const COUNT: u32 = 1000;
const DESCRIPTORS: u64 = 8192;

fn head() -> String {
    format!("listeners = ['nvme+tcp://127.0.0.1:0']\n[tenants.t]\nhosts = ['{HOST_NQN}']\n")
}

fn block(number: u32) -> Vec<u8> {
    number.to_le_bytes().repeat(1024)
}

/// Takes all the descriptors that this process may have, and says whether that is enough.
pub fn has_descriptors() -> bool {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let is_enough = maximum.is_none_or(|maximum| maximum >= DESCRIPTORS);
    if !is_enough {
        skip(&format!("a thousand volumes, connections or handshakes, which need {DESCRIPTORS} descriptors"));
    }
    is_enough
}

#[test]
fn a_thousand_volumes_keep_their_own_data_across_a_restart() {
    if !has_descriptors() {
        return;
    }
    let table = |nsid: u32| {
        let cipher = match nsid % 20 {
            0 => "key = 'file:k.key'",
            1 => "key = 'file:k.key'; cipher = 'aes-256-xts'",
            _ => "cipher = 'none'",
        };
        volume(
            &format!("v{nsid}"),
            &format!("nsid = {nsid}; backend = 'file:{nsid}.img'; size = '8KiB'; {cipher}"),
        )
    };
    let mut service = Service::with(&(head() + &(1..=COUNT).map(table).collect::<String>()));
    let options = Options::default().lanes(Lanes::Cpu).deadline(Duration::from_secs(600));
    let client = Client::attach(service.socket().to_str().unwrap(), "t", options).unwrap();
    let volumes = client.volumes().unwrap();
    let mut buffer = client.alloc(4096).unwrap();
    assert_eq!(volumes.len(), COUNT as usize);
    for volume in &volumes {
        buffer.upload(0, &block(volume.nsid())).unwrap();
        client.write(volume, 4096, &buffer, ..).unwrap();
    }
    service.stop();
    service.start();
    let mut found = vec![0; 4096];
    for volume in &volumes {
        client.read(volume, 4096, &mut buffer, ..).and_then(|()| buffer.download(0, &mut found)).unwrap();
        assert!(found == block(volume.nsid()), "{}", volume.name());
    }
    let last = Host::connect(&host::path(&service, 0, "t", COUNT)).unwrap();
    last.write(0, &block(0), false).and_then(|()| last.flush()).unwrap();
    assert!(last.read(0, 8192).unwrap() == [block(0), block(COUNT)].concat());
}

#[test]
fn a_thousand_connections_move_data_at_once_and_leave_nothing_behind() {
    if !has_descriptors() {
        return;
    }
    let service = Service::with(&(head() + &volume("a", "backend = 'ram:'; size = '4MiB'; cipher = 'none'")));
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", service.pid())).unwrap().count();
    let paths = [host::path(&service, 0, "t", 1).parse().unwrap()];
    let before = descriptors();
    let threads = Threads::start(&allowed_cores().unwrap()[..1], Duration::from_millis(1)).unwrap();
    let initiator = Initiator::new(threads.handles().clone(), Arc::new(Sockets), HOST_NQN);
    let patience = Duration::from_secs(300);
    let options = InitiatorOptions { keep_alive: patience, io_timeout: patience, ..Default::default() };
    // Each is a controller, with an admin queue and one for I/O.
    let devices: Vec<_> = threads.block_on(move |reactor| async move {
        let connects = stream::iter(0..COUNT / 2).map(|_| initiator.connect(&paths, options));
        let devices: Vec<_> = connects.buffered(16).map(Result::unwrap).collect().await;
        let channels: Vec<_> = devices.iter().map(|device| device.clone().channel(&reactor)).collect();
        let offset = |number| u64::from(number % (COUNT / 2)) * 4096;
        let each = || stream::iter((0..).zip(&channels));
        let write = async |(number, channel): (u32, &Rc<dyn Channel>)| {
            channel.write(offset(number), &mut IoBuf::copy_of(&block(number)), false).await.unwrap();
        };
        each().for_each_concurrent(None, write).await;
        let read_the_next = async |(number, channel): (u32, &Rc<dyn Channel>)| {
            let mut buf = IoBuf::new(4096);
            channel.read(offset(number + 1), &mut buf).await.unwrap();
            assert!(*buf == block((number + 1) % (COUNT / 2)));
        };
        each().for_each_concurrent(None, read_the_next).await;
        devices
    });
    assert!(descriptors() + 8 >= before + COUNT as usize, "{} descriptors, after {before}", descriptors());
    drop((devices, threads));
    eventually("the connections are gone", || (descriptors() <= before).then_some(()));
}
