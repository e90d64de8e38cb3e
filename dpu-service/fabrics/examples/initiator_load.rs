//! Load from the initiator alone, on one core: what `spdk_nvme_perf` is for SPDK's. It prints the number
//! of I/Os and the seconds that they took, and fails if a read gives other data than `fill` stores.
//!
//! `cargo run --release -p forebay-fabrics --example initiator_load -- --help`

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use forebay_block::{Channel, IoBuf, MAX_IO_BYTES};
use forebay_fabrics::{Initiator, InitiatorOptions, PathAddress};
use forebay_net::Sockets;
use forebay_reactor::{Reactor, Threads};
use futures_util::future::try_join_all;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use zerocopy::FromBytes;

const BLOCK_BYTES: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Work {
    /// Overwrite the whole namespace
    Fill,
    /// Read the whole namespace, and compare every byte
    Check,
    /// The same after `write` or `spdk_nvme_perf`, counting only the I/Os that show their data
    CountForeign,
    /// Read at random, and compare both ends of every block
    Read,
    /// Write at random what `spdk_nvme_perf` writes
    Write,
}

#[derive(Parser)]
struct Args {
    /// nvme+tcp://HOST:PORT/NQN/NSID
    path: PathAddress,
    work: Work,
    #[arg(long)]
    host_nqn: String,
    #[arg(long, default_value_t = 0)]
    core: usize,
    #[arg(long, default_value_t = BLOCK_BYTES)]
    io_bytes: usize,
    /// I/Os in flight
    #[arg(long, default_value_t = 128, value_parser = clap::value_parser!(u16).range(1..))]
    depth: u16,
    /// How long `read` and `write` run
    #[arg(long, default_value_t = 2.0)]
    seconds: f64,
    /// Tells this data from that of an earlier `fill`
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

/// A block starts and ends with a stamp of its own, and between them is like every other. So a read
/// is cheap to check, and a misplaced block still shows.
struct Pattern {
    seed: u64,
    body: Vec<u8>,
}

impl Pattern {
    fn new(seed: u64) -> Self {
        let mut random = SmallRng::seed_from_u64(seed);
        Self { seed: random.random(), body: (16..BLOCK_BYTES).map(|_| random.random()).collect() }
    }

    fn blocks<'a>(&self, offset: u64, buf: &'a mut [u8]) -> impl Iterator<Item = (u64, &'a mut Block)> {
        let blocks = <[Block]>::mut_from_bytes(buf).expect("an aligned buffer of whole blocks");
        (offset..).step_by(BLOCK_BYTES).map(|at| at ^ self.seed).zip(blocks)
    }
}

#[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::KnownLayout)]
#[repr(C)]
struct Block {
    head: u64,
    body: [u8; BLOCK_BYTES - 16],
    tail: u64,
}

impl Block {
    /// `spdk_nvme_perf` fills each of its buffers with one of the bytes from 1 to 8.
    fn is_foreign(&self) -> bool {
        let byte = self.body[0];
        let word = u64::from_ne_bytes([self.body[0]; 8]);
        (1..=8).contains(&byte) && [self.head, self.tail] == [word; 2] && self.body == [byte; _]
    }
}

struct Load {
    args: Args,
    channel: Rc<dyn Channel>,
    pattern: Pattern,
    units: u64,
    swept: Cell<u64>,
    time_is_up: Cell<bool>,
}

impl Load {
    fn next_offset(&self, random: &mut SmallRng) -> Option<u64> {
        let unit = match self.args.work {
            Work::Read | Work::Write => (!self.time_is_up.get()).then(|| random.random_range(..self.units)),
            _ => Some(self.swept.replace(self.swept.get() + 1)).filter(|unit| *unit < self.units),
        };
        unit.map(|unit| unit * self.args.io_bytes as u64)
    }

    /// Keeps one I/O in flight, and gives their count.
    async fn run(self: Rc<Self>) -> Result<u64> {
        let work = self.args.work;
        let pattern = &self.pattern;
        let mut buf = IoBuf::new(self.args.io_bytes);
        let mut random = rand::make_rng::<SmallRng>();
        pattern.blocks(0, &mut buf).for_each(|(_, block)| block.body.copy_from_slice(&pattern.body));
        if work == Work::Write {
            buf.fill(1);
        }
        let mut count = 0;
        while let Some(offset) = self.next_offset(&mut random) {
            let mut counts = work != Work::CountForeign;
            if matches!(work, Work::Fill | Work::Write) {
                if work == Work::Fill {
                    pattern
                        .blocks(offset, &mut buf)
                        .for_each(|(stamp, it)| (it.head, it.tail) = (stamp, stamp));
                }
                self.channel.write(offset, &mut buf, false).await?;
            } else {
                if work != Work::Read {
                    buf.fill(0);
                }
                self.channel.read(offset, &mut buf).await?;
                for (stamp, block) in pattern.blocks(offset, &mut buf) {
                    let is_ours = [block.head, block.tail] == [stamp; 2]
                        && (work == Work::Read || block.body[..] == pattern.body);
                    let is_foreign = work == Work::CountForeign && block.is_foreign();
                    ensure!(is_ours || is_foreign, "the block at byte {} is wrong", stamp ^ pattern.seed);
                    counts |= is_foreign;
                }
            }
            count += u64::from(counts);
        }
        Ok(count)
    }
}

async fn measure(reactor: Reactor, args: Args, span: Duration) -> Result<(u64, Duration)> {
    let initiator = Initiator::new(reactor.peers().clone(), Arc::new(Sockets), &args.host_nqn);
    // As SPDK's initiator, with which this one is compared.
    let options =
        InitiatorOptions { header_digest: Some(false), data_digest: Some(false), ..Default::default() };
    let device = initiator.connect(std::slice::from_ref(&args.path), options).await?;
    let load = Rc::new(Load {
        channel: device.clone().channel(&reactor),
        pattern: Pattern::new(args.seed),
        units: device.geometry().size_bytes / args.io_bytes as u64,
        swept: Cell::new(0),
        time_is_up: Cell::new(false),
        args,
    });
    ensure!(load.units > 0, "the namespace is smaller than one I/O");
    // Connects the I/O queue before the clock starts.
    load.channel.read(0, &mut IoBuf::new(BLOCK_BYTES)).await?;

    // Keeps the reactor awake, as attached rings do under `--idle-poll 0`.
    let polling = reactor.clone();
    reactor.spawn(async move {
        loop {
            polling.next_poll().await;
        }
    });
    let started = Instant::now();
    let timed = load.clone();
    let sleep = reactor.sleep(span);
    reactor.spawn(async move {
        sleep.await;
        timed.time_is_up.set(true);
    });
    // A task for each I/O in flight, as the front ends have.
    let tasks = (0..load.args.depth).map(|_| {
        let (reply, count) = tokio::sync::oneshot::channel();
        let load = load.clone();
        reactor.spawn(async move { drop(reply.send(load.run().await)) });
        async { count.await? }
    });
    let count = try_join_all(tasks).await?.into_iter().sum();
    let elapsed = started.elapsed();
    device.close(&reactor).await?;
    Ok((count, elapsed))
}

fn main() -> Result<()> {
    let args = Args::parse();
    ensure!(
        args.io_bytes.is_multiple_of(BLOCK_BYTES) && (1..=MAX_IO_BYTES).contains(&args.io_bytes),
        "--io-bytes must be a multiple of 4096, up to 1 MiB"
    );
    let span = Duration::try_from_secs_f64(args.seconds).context("--seconds")?;
    let threads = Threads::start(&[args.core], Duration::ZERO)?;
    let (count, elapsed) = threads.block_on(move |reactor| measure(reactor, args, span))?;
    println!("{count} {}", elapsed.as_secs_f64());
    Ok(())
}
