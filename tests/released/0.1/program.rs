//! The Rust API of 0.1, in programs as a user wrote them.

use std::sync::Arc;
use std::time::Duration;

use forebay_catalogue::{Catalogue, Change, Disk, File, Import};
use forebay_gpu_client::{
    Argument, Buffer, Client, Command, DataPath, DataPointer, Direction, Error, Extent, GpuInfo, HostVolume,
    Indices, Job, Lanes, Launcher, Link, Module, Options, RingMemory, Shape, Status, Stream, Table, Volume,
    Work,
};

use crate::harness::{Service, document};

const KERNEL: &str = r#"
#include "forebay.cuh"
extern "C" __global__ void run(forebay::Client* client, const forebay::Command* commands, unsigned count, unsigned* statuses) {
  for (unsigned i = 0; i < count; i++) forebay::run_batch(client, commands + i, 1, statuses + i);
}
"#;

fn attach() -> (Service, Client, Volume) {
    let service = Service::with(&document(&[("v", "backend = 'ram:'; size = '2MiB'; key = 'file:k.key'")]));
    let options = Options::default().lanes(Lanes::Cpu).link(Link::SharedMemory).path(DataPath::Staged);
    let options = options.rings(RingMemory::Host).queues(2).depth(8).deadline(Duration::from_secs(600));
    let client = Client::attach(service.socket().to_str().unwrap(), "t", options).unwrap();
    let volume = client.volume("v").unwrap();
    (service, client, volume)
}

fn contents<const N: usize>(buffer: &Buffer, offset: usize) -> [u8; N] {
    let mut bytes = [0; N];
    buffer.download(offset, &mut bytes).unwrap();
    bytes
}

#[test]
fn a_client_describes_itself_and_its_errors() -> Result<(), Error> {
    fn shared<T: Send + Sync>() {}
    let _ = [
        shared::<Client>,
        shared::<Buffer>,
        shared::<Module>,
        shared::<Launcher>,
        shared::<Job>,
        shared::<Error>,
    ];
    let (_service, client, volume) = attach();
    assert_eq!((client.queues(), client.depth(), client.data_path()), (2, 8, DataPath::Staged));
    assert!(client.id() > 0 && !client.link_name().is_empty() && client.clone().volumes()?.len() == 1);
    assert_eq!((client.no_gpu_reason(), client.staged_reason()), (None, None));
    let describe = |gpu: &GpuInfo| {
        let GpuInfo { name, capability, driver_version, pci_address, gpudirect_rdma, orders_writes, .. } =
            gpu.clone();
        (name, capability, driver_version, pci_address, gpudirect_rdma, orders_writes)
    };
    assert_eq!(client.gpu().map(describe), None::<(String, u32, u32, String, bool, bool)>);
    assert!(matches!(GpuInfo::probe(9999), Err::<(GpuInfo, bool), _>(Error::NoGpu(_))));
    assert_eq!(
        (volume.name(), volume.nsid(), volume.size_bytes(), volume.block_size()),
        ("v", 1, 2 << 20, 4096)
    );
    assert!(!volume.is_read_only() && !volume.is_scratch());

    let options =
        Options::default().lanes(Lanes::Auto).lanes(Lanes::Gpu(9999)).link(Link::Rdma).nic("mlx5_0");
    let options = options.path(DataPath::Direct).rings(RingMemory::Gpu).tls("cert", "key", "ca");
    assert!(matches!(Client::attach("unix:none", "t", options), Err(Error::NoGpu(_))));
    assert!(matches!(client.volume("w"), Err(Error::NoSuchVolume { tenant: _, name: _, known: _ })));
    let Err(Error::Io { volume: _, status }) = client.trim(&volume, 2 << 20, 4096) else {
        panic!("it is in range")
    };
    assert!(status.kind() == Status::LBA_OUT_OF_RANGE && !status.is_success() && status == Status(0x4080));
    client.abort();
    match client.check().unwrap_err() {
        Error::Aborted => Ok(()),
        error @ (Error::Attach(_)
        | Error::Lanes { action: _, cause: _ }
        | Error::Compile(_)
        | Error::InvalidArgument(_)
        | Error::Offline(_)
        | Error::BadIndex { volume: _, position: _, rows: _ }
        | Error::Unfinished { volume: _, cause: _ }
        | Error::TimedOut
        | Error::NotResumed(_)) => Err(error),
        error => panic!("{error}"),
    }
}

#[test]
fn a_kernel_of_its_own_runs_commands_that_the_host_prepared() -> Result<(), Error> {
    let (_service, client, volume) = attach();
    let (mut data, mut commands, statuses) =
        (client.alloc(8192)?, client.alloc(5 * 64)?, client.alloc(5 * 4)?);
    data.upload(0, b"abcdef")?;
    client.write(&volume, 4094, &data, ..6)?;
    client.flush(&volume)?;
    let (nsid, DataPointer { region, offset }) = (volume.nsid(), data.data_pointer(4096));
    let batch = [
        Command::read(nsid, 1, 1, DataPointer { region, offset }).only_bytes(1, 2),
        Command::write_zeroes(nsid, 0, 1),
        Command::trim(nsid, 1, 1),
        Command::write(nsid, 1, 1, data.data_pointer(4096)).force_unit_access(),
        Command::flush(nsid),
    ];
    commands.upload(0, batch.bytes())?;
    let Shape { grid, block } = Shape::new(1, 1);
    let arguments: [&dyn Argument; 4] = [&client.address(), &commands.address(), &5u32, &statuses.address()];
    // SAFETY: these are the kernel's arguments.
    unsafe { client.compile(KERNEL, &["run"])?.launch("run", Shape { grid, block }, &arguments)? };
    client.read(&volume, 4094, &mut data, 10..16)?;
    assert_eq!(
        (contents(&statuses, 0), &contents(&data, 10), data.len_bytes()),
        ([0; 20], b"\0\0de\0\0", 8192)
    );
    Ok(())
}

#[test]
fn a_launcher_moves_lists_and_rows() -> Result<(), Error> {
    let (_service, client, volume) = attach();
    let (mut memory, launcher) = (*b"aabbccdd", Launcher::new(&client)?);
    let (address, mut indices) = (memory.as_mut_ptr() as u64, launcher.client().alloc(16)?);
    indices.upload(0, [3i64, 1].bytes())?;
    // SAFETY: the memory outlives the buffer, and zero is the default stream.
    let (buffer, stream) = unsafe { (client.register(address, 8)?, Stream::from_raw(0)) };
    // SAFETY: each job is waited for while its memory exists.
    let launch =
        |direction, work| unsafe { launcher.launch(stream, &volume, direction, work, &[&buffer], ()) };
    let extents = &[Extent { offset: 4, address, len_bytes: 8 }];
    assert_eq!(launch(Direction::Write, Work::List { extents, summed: true })?.result()?.len(), 1);
    let table = Table { offset: 4, rows: 4, row_bytes: 2, stride: 2 };
    for indices in [Indices::I64(indices.address(), 2), Indices::I32(indices.address(), 1)] {
        let job: Job = launch(Direction::Read, Work::Rows { table, indices: Some(indices), address })?;
        assert!(job.wait(|| true) && job.is_done());
    }
    assert!(launcher.synchronize(|| true)? && !launcher.is_capturing(Stream::default())?);
    assert_eq!(&contents(&buffer, 0), b"ddbbccdd");
    launcher.check()
}

#[test]
fn a_catalogue_is_changed_and_read() -> Result<(), Box<dyn std::error::Error>> {
    let (service, client, volume) = attach();
    let disk: Arc<dyn Disk> = Arc::new(HostVolume::new(Arc::new(Launcher::new(&client)?), volume)?);
    service.write("note", "text");
    let import = Import::scan(&service.path("note"), None)?;
    assert_eq!((import.name(), import.file_count(), import.size_bytes()), ("note", 1, 4));
    // With the changelog's upgrade steps: there is no turn to wait for or to check, and a file has a key for an offset.
    let mut change = Change::begin(disk.clone(), false)?;
    import.write(&mut change, |_: u64| Ok(()))?;
    disk.write_objects(&[(change.add("other", 1)?, 0, b"x")])?;
    change.remove("other")?;
    change.commit()?;
    disk.flush()?;

    let (catalogue, mut bytes) = (Catalogue::read(&*disk)?, [0; 4]);
    let file @ File { name, size_bytes, .. } = catalogue.find("note")?[0];
    disk.read_object(file.object(), 0, &mut bytes)?;
    assert_eq!(
        (name.as_str(), *size_bytes, &bytes, disk.name(), disk.size_bytes()),
        ("note", 4, b"text", "v", 2 << 20)
    );
    assert!(matches!(catalogue.find("other"), Err(forebay_catalogue::Error::NotFound(_, _))));
    Ok(catalogue.confirm(catalogue.files())?)
}
