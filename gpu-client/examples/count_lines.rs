//! Launches a kernel of its own, which counts the lines in a volume. Only the count reaches the host.
//!
//! ```sh
//! cargo run -p forebay-gpu-client --example count_lines -- unix:state/control.sock TENANT VOLUME
//! ```

use forebay_gpu_client::{Client, Error, Options, Shape, Status};

const KERNEL: &str = r#"
#include "forebay.cuh"
using forebay::u64;

// `pages` has 4 KiB for each thread. `results` gets the count, and the status of a read that failed.
extern "C" __global__ void count_lines(forebay::Client* client, unsigned nsid, u64 size, char* pages, u64* results) {
  u64 thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x, lines = 0;
  char* page = pages + 4096 * thread;
  for (u64 offset = 4096 * thread; offset < size; offset += 4096 * threads) {
    u64 len = size - offset < 4096 ? size - offset : 4096;
    forebay::Status status = forebay::read(client, nsid, offset, page, len);  // from any thread of any kernel
    if (status != forebay::OK) {
      results[1] = status;
      return;
    }
    for (u64 at = 0; at < len; at++) lines += page[at] == '\n';
  }
  atomicAdd(&results[0], lines);
}
"#;

pub fn count_lines(control: &str, tenant: &str, volume: &str) -> Result<u64, Error> {
    let client = Client::attach(control, tenant, Options::default())?;
    let volume = client.volume(volume)?;
    let module = client.compile(KERNEL, &["count_lines"])?;
    let (blocks, threads) = if client.gpu().is_some() { (64, 128) } else { (4, 1) };
    let pages = client.alloc(4096 * (blocks * threads) as usize)?;
    let results = client.alloc(16)?;
    // SAFETY: these are the kernel's arguments, and it has a page for each thread.
    unsafe {
        module.launch(
            "count_lines",
            Shape::new(blocks, threads),
            &[&client.address(), &volume.nsid(), &volume.size_bytes(), &pages.address(), &results.address()],
        )?;
    }
    let mut words = [[0; 8]; 2];
    results.download(0, words.as_flattened_mut())?;
    match words.map(u64::from_ne_bytes) {
        [lines, 0] => Ok(lines),
        [_, status] => Err(Error::Io { volume: volume.name().into(), status: Status(status as u16) }),
    }
}

fn main() -> anyhow::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [control, tenant, volume] = &arguments[..] else {
        anyhow::bail!("give the control address, a tenant and a volume");
    };
    println!("{}", count_lines(control, tenant, volume)?);
    Ok(())
}
