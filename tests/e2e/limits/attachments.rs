//! The limits of one attachment, on CPU lanes.

use std::time::Duration;

use forebay_gpu_client::{Client, Direction, Error, Extent, Lanes, Launcher, Options, Shape, Stream, Work};
use forebay_host_shim::{Attachment, Namespace};

use crate::harness::{Service, document};

fn service() -> Service {
    Service::with(&document(&[("v", "nsid = 1; backend = 'ram:'; size = '128MiB'; cipher = 'none'")]))
}

fn attach(service: &Service, options: Options) -> Result<Client, Error> {
    Client::attach(service.socket().to_str().unwrap(), "t", options.lanes(Lanes::Cpu))
}

#[track_caller]
fn assert_refused<T>(result: Result<T, Error>, words: &str) {
    let message = result.map(drop).unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

#[test]
fn rings_and_deadlines_are_bounded() {
    let service = service();
    let shaped = |queues, depth| Options::default().queues(queues).depth(depth);
    let patient = |millis| Options::default().deadline(Duration::from_millis(millis));
    for options in [shaped(1024, 1), shaped(1, 1024), patient(86_400_000)] {
        attach(&service, options).unwrap();
    }
    for (options, words) in [
        (shaped(1025, 1), "1 to 1024 queues"),
        (shaped(1, 2048), "a power of two up to 1024"),
        (shaped(65, 1024), "at most 65536 slots"),
        (patient(99), "outside 100ms..=86400s"),
        (patient(86_400_001), "outside 100ms..=86400s"),
    ] {
        assert_refused(attach(&service, options), words);
    }
}

#[test]
fn an_attachment_has_255_buffers() {
    let service = service();
    let client = attach(&service, Options::default()).unwrap();
    let mut buffers: Vec<_> = (0..255).map(|_| client.alloc(16).unwrap()).collect();
    assert_refused(client.alloc(16), "at most 255 buffers");
    client.read(&client.volume("v").unwrap(), 0, &mut buffers[254], ..).unwrap();
    buffers.pop();
    client.alloc(16).unwrap();
}

#[test]
fn the_4096th_volume_of_an_attachment_is_refused_alone() {
    let service = service();
    // The service has the first, and only the list has the others.
    let open = |request: forebay_host_shim::Request| {
        let mut attachment = Attachment::open(&request)?;
        let real = (attachment.namespaces)()?.remove(0);
        let listed = move |nsid| Namespace { volume: format!("v{nsid}"), nsid, ..real.clone() };
        attachment.namespaces = Box::new(move || Ok((1..=4096).map(&listed).collect()));
        Ok(attachment)
    };
    let options = Options::default().lanes(Lanes::Cpu);
    let client = Client::attach_by(service.socket().to_str().unwrap(), "t", &options, open).unwrap();
    assert_eq!(client.volumes().unwrap().len(), 4095);
    assert_refused(client.volume("v4096"), "at most 4095 volumes");
    client.volume("v4095").unwrap();
    client.read(&client.volume("v1").unwrap(), 0, &mut client.alloc(16).unwrap(), ..).unwrap();
}

#[test]
fn a_launch_that_is_too_large_moves_nothing() {
    let service = service();
    let client = attach(&service, Options::default()).unwrap();
    let volume = client.volume("v").unwrap();
    let buffer = client.alloc(128 << 20).unwrap();
    let extent = |len_bytes| Extent { offset: 0, address: buffer.address(), len_bytes };
    // Each of the long ones is 1,024 pieces.
    let extents = &[vec![extent(128 << 20); 4096], vec![extent(1)]].concat();
    let launcher = Launcher::new(&client).unwrap();
    let work = Work::List { extents, summed: false };
    // SAFETY: the extents lie within the buffer, which outlives the launcher.
    let launched =
        unsafe { launcher.launch(Stream::default(), &volume, Direction::Read, work, &[&buffer], ()) };
    assert_refused(launched, "at most 4194304 parts");
    assert_eq!(service.volume("v")["counters"]["writes"], 0);

    let args = [client.address(), buffer.address()];
    // SAFETY: the kernel takes the client and a place for its result.
    let launched =
        unsafe { client.builtin().launch("forebay_ping", Shape::new(1, 1025), &[&args[0], &args[1]]) };
    assert_refused(launched, "1 to 1,024 threads");
}
