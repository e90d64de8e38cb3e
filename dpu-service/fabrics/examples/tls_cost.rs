//! What TLS costs: a target and an initiator that share one core, over loopback, on a volume in RAM.
//!
//! `cargo run --release -p forebay-fabrics --example tls_cost`

#[path = "../tests/loopback/mod.rs"]
mod loopback;

use std::time::{Duration, Instant};

use forebay_block::{Channel, IoBuf};
use forebay_reactor::{Reactor, Threads, allowed_cores};
use futures_util::future::join_all;

const LONG_KEY: &str =
    "NVMeTLSkey-1:02:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8gISIjJCUmJygpKissLS4vcSEgBQ==:";
const DEPTH: u8 = 16;
/// The best of several short rounds, since other work on the machine only ever slows one down.
const ROUNDS: usize = 10;
const ROUND: Duration = Duration::from_millis(100);

/// Bytes a second. Each command in flight has a place of its own, filled with its number.
async fn rate(channel: &dyn Channel, len: usize, write: bool) -> f64 {
    let mut best = 0.0f64;
    for _ in 0..ROUNDS {
        let start = Instant::now();
        let repeat = async |number: u8| {
            let offset = u64::from(number) << 20;
            let mut buf = IoBuf::copy_of(&vec![number; len]);
            let mut moved = 0;
            while start.elapsed() < ROUND {
                if write {
                    channel.write(offset, &mut buf, false).await.expect("a write failed");
                } else {
                    buf[len - 1] = !number;
                    channel.read(offset, &mut buf).await.expect("a read failed");
                    assert_eq!(buf[len - 1], number, "a read returned the wrong bytes");
                }
                moved += len;
            }
            moved
        };
        let moved: usize = join_all((0..DEPTH).map(repeat)).await.into_iter().sum();
        best = best.max(moved as f64 / start.elapsed().as_secs_f64());
    }
    best
}

async fn measure(reactor: Reactor) {
    println!(
        "| NVMe/TCP | 4 KiB writes | 4 KiB reads | 128 KiB writes | 128 KiB reads |\n|---|---|---|---|---|"
    );
    for key in [None, Some(loopback::TLS_KEY), Some(LONG_KEY)] {
        let (_target, device) = loopback::connect(&reactor, key, false).await;
        let suite = device.report().paths.remove(0).protection.expect("it is connected").tls;
        print!("| {} |", if suite.is_empty() { "Plaintext" } else { &suite });
        let channel = device.channel(&reactor);
        for (len, write) in [(4096, true), (4096, false), (128 << 10, true), (128 << 10, false)] {
            let rate = rate(&*channel, len, write).await;
            print!(" {:.2} GB/s, {:.2} ns/B |", rate / 1e9, 1e9 / rate);
        }
        println!();
    }
}

fn main() -> std::io::Result<()> {
    Threads::start(&allowed_cores()?[..1], Duration::ZERO)?.block_on(measure);
    Ok(())
}
