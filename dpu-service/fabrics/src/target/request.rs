//! One command as its handler sees it: its data from the host, and its answer. Runs on its queue's reactor.

use forebay_block::IoBuf;
use forebay_nvme::tcp::ADMIN_IN_CAPSULE_BYTES;
use forebay_nvme::{Command, Completion, Status};

use super::queue::Ticket;

/// A transport's side of one command.
pub(crate) trait Exchange: 'static {
    /// The length that the command's data pointer describes, if the transport accepts that pointer.
    fn data_len(&self) -> Result<usize, Status>;

    /// Fetches all of the host's data, once. The caller has bounded its length, which is not zero.
    async fn receive(&mut self) -> Result<IoBuf, Status>;

    /// Sends `data`, which is empty or as long as the data pointer says, and then the completion. It
    /// waits while too much is unsent, and calls `completion` only when that is next to go out.
    async fn respond(&mut self, data: IoBuf, completion: impl FnOnce() -> Completion);
}

/// What a command that succeeded gives the host.
#[derive(Default)]
pub(super) struct Reply {
    pub result: u64,
    pub data: IoBuf,
}

impl Reply {
    pub fn result(result: impl Into<u64>) -> Self {
        Self { result: result.into(), ..Self::default() }
    }

    /// The first `len` bytes of `bytes`, with zeros beyond its end.
    pub fn data(bytes: &[u8], len: usize) -> Self {
        let (mut data, shared) = (IoBuf::zeroed(len), len.min(bytes.len()));
        data[..shared].copy_from_slice(&bytes[..shared]);
        Self { result: 0, data }
    }
}

pub(super) struct Request<E> {
    pub ticket: Ticket,
    pub command: Command,
    pub exchange: E,
}

impl<E: Exchange> Request<E> {
    /// Checks that the data pointer describes exactly `len` bytes.
    pub fn expect_data(&self, len: usize) -> Result<(), Status> {
        if self.exchange.data_len()? == len {
            Ok(())
        } else {
            Err(Status::DATA_SGL_LENGTH_INVALID.do_not_retry())
        }
    }

    /// Fetches a command's parameters, of which there must be `len` bytes. Hosts may send more.
    pub async fn receive_parameters(&mut self, len: usize) -> Result<IoBuf, Status> {
        if !(len..=ADMIN_IN_CAPSULE_BYTES).contains(&self.exchange.data_len()?) {
            return Err(Status::DATA_SGL_LENGTH_INVALID.do_not_retry());
        }
        let mut data = self.ticket.interruptible(false, self.exchange.receive()).await?;
        data.truncate(len);
        Ok(data)
    }

    /// Completes the command. One that was dropped with its queue gets no completion.
    pub async fn finish(&mut self, outcome: Result<Reply, Status>) {
        match outcome {
            Ok(reply) => self.complete(Status::SUCCESS, reply).await,
            Err(Status::QUEUE_DELETED) => {}
            Err(status) => self.complete(status, Reply::default()).await,
        }
    }

    pub async fn complete(&mut self, status: Status, Reply { result, data }: Reply) {
        let (queue, cid) = (&self.ticket.queue, self.command.cid.get());
        let completion = || {
            let (qid, head) = queue.id_and_head();
            Completion { sq_id: qid.into(), sq_head: head.into(), ..Completion::new(cid, status, result) }
        };
        self.exchange.respond(data, completion).await;
    }
}
