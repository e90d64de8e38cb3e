//! Threads that make a file's blocking calls for the reactors. Each file has its own, so that a hung
//! disk holds up no other. They start on demand and end when idle.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;
use std::{io, mem};

use forebay_block::IoBuf;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::descriptor::{Descriptor, Transfer};

// limit: pool.threads
const MAX_THREADS: usize = 16;
// limit: pool.idle-life
const IDLE_LIFE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub(super) enum Call {
    Transfer(Transfer),
    Sync,
    Zero { offset: u64, len_bytes: u64, deallocate: bool },
    Discard { offset: u64, len_bytes: u64 },
}

/// Where a thread leaves the outcome of a call.
#[derive(Default)]
struct Reply {
    outcome: Option<(io::Result<usize>, IoBuf)>,
    waker: Option<Waker>,
}

/// A channel's replies that are not in use, kept so that a call allocates nothing.
#[derive(Default)]
pub(super) struct Replies(RefCell<Vec<Arc<Mutex<Reply>>>>);

struct Job {
    descriptor: Arc<Descriptor>,
    call: Call,
    buf: IoBuf,
    reply: Arc<Mutex<Reply>>,
}

impl Job {
    fn run(self) {
        let Self { descriptor, call, mut buf, reply } = self;
        let result = match call {
            Call::Transfer(transfer) => descriptor.transfer(transfer, &mut buf),
            Call::Sync => descriptor.sync().map(|()| 0),
            Call::Zero { offset, len_bytes, deallocate } => {
                descriptor.zero(offset, len_bytes, deallocate).map(|()| 0)
            }
            Call::Discard { offset, len_bytes } => descriptor.discard(offset, len_bytes).map(|()| 0),
        };
        drop(descriptor);
        let mut reply = reply.lock();
        reply.outcome = Some((result, buf));
        let waker = reply.waker.take();
        drop(reply);
        waker.into_iter().for_each(Waker::wake);
    }
}

/// Channels limit their depth, which bounds `jobs`.
#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    threads: usize,
    idle: usize,
    closed: bool,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    work: Condvar,
}

#[derive(Default)]
pub(super) struct Pool(Arc<Shared>);

impl Pool {
    pub async fn run(
        &self,
        descriptor: &Arc<Descriptor>,
        call: Call,
        buf: &mut IoBuf,
        replies: &Replies,
    ) -> io::Result<usize> {
        let reply = replies.0.borrow_mut().pop().unwrap_or_default();
        {
            let mut queue = self.0.queue.lock();
            self.ensure_thread(&mut queue)?;
            let job = Job { descriptor: descriptor.clone(), call, buf: mem::take(buf), reply: reply.clone() };
            queue.jobs.push_back(job);
        }
        self.0.work.notify_one();
        let result;
        (result, *buf) = poll_fn(|cx| {
            let mut reply = reply.lock();
            reply.waker = reply.outcome.is_none().then(|| cx.waker().clone());
            reply.outcome.take().map_or(Poll::Pending, Poll::Ready)
        })
        .await;
        replies.0.borrow_mut().push(reply);
        result
    }

    /// Starts a thread if one more job would find none idle. Fails only if there is none at all.
    fn ensure_thread(&self, queue: &mut Queue) -> io::Result<()> {
        if queue.jobs.len() >= queue.idle && queue.threads < MAX_THREADS {
            let shared = self.0.clone();
            match std::thread::Builder::new().name("file-io".into()).spawn(move || serve(&shared)) {
                Ok(_) => queue.threads += 1,
                Err(error) if queue.threads == 0 => return Err(error),
                Err(_) => {}
            }
        }
        Ok(())
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.0.queue.lock().closed = true;
        self.0.work.notify_all();
    }
}

fn serve(shared: &Shared) {
    // A reactor started us, and we would share its one core. The main thread's cores are for the rest.
    let main_thread = Some(rustix::process::getpid());
    let _ = rustix::thread::sched_getaffinity(main_thread)
        .and_then(|cores| rustix::thread::sched_setaffinity(None, &cores));
    let mut queue = shared.queue.lock();
    let mut expired = false;
    loop {
        if let Some(job) = queue.jobs.pop_front() {
            MutexGuard::unlocked(&mut queue, || job.run());
            expired = false;
        } else if expired || queue.closed {
            queue.threads -= 1;
            return;
        } else {
            queue.idle += 1;
            expired = shared.work.wait_for(&mut queue, IDLE_LIFE).timed_out();
            queue.idle -= 1;
        }
    }
}
