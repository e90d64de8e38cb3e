//! An NVMe/TCP connection that runs one command at a time, and the steps that set up a controller.

use std::net::SocketAddr;

use forebay_doubles::wire::{pdu, read_pdu, write_all};
use forebay_net::{Network, Stream};
use forebay_nvme::admin::Feature;
use forebay_nvme::fabrics::{ANY_CONTROLLER, Connect, ConnectData, Property};
use forebay_nvme::tcp::{DataRange, Initialize, PduKind};
use forebay_nvme::{Command, Completion, Sgl, SglKind, Status, Text};
use zerocopy::{FromBytes, IntoBytes};

use crate::plan::host_nqn;
use crate::world::World;

const ENABLE: u64 = 0x46_0001;
const IN_CAPSULE_BYTES: usize = 8192;
/// Stands for the status of a command whose connection has closed.
pub const CLOSED: Status = Status::HOST_PATH_ERROR;

/// A command whose data pointer covers `len` bytes, with its `data` if that is short.
pub fn capsule(mut command: Command, cid: u16, data: &[u8], len: usize) -> Vec<u8> {
    let is_within = (1..=IN_CAPSULE_BYTES).contains(&data.len());
    command.cid = cid.into();
    command.sgl = Sgl::new(if is_within { SglKind::IN_CAPSULE } else { SglKind::TRANSPORT }, len as u32);
    pdu(PduKind::CAPSULE_CMD, 0, command.as_bytes(), if is_within { data } else { &[] })
}

/// What a controller sends.
pub enum Message {
    Response(Completion),
    Data(DataRange, Vec<u8>),
    ReadyFor(DataRange),
}

pub struct Session(Box<dyn Stream>);

/// Where a tenant's host connects.
#[derive(Clone, Copy)]
pub struct Door<'a> {
    pub world: &'a World,
    pub address: SocketAddr,
    pub tenant: usize,
    pub nqn: &'a str,
}

impl Door<'_> {
    /// A connection on which nothing has been said.
    pub async fn dial(self) -> Result<Session, Status> {
        self.world
            .net
            .connect(&self.world.reactor, self.address, Default::default())
            .await
            .map(Session)
            .or(Err(CLOSED))
    }

    /// Also gives the controller's ID.
    pub async fn queue(self, qid: u16, cntlid: u16) -> Result<(Session, u16), Status> {
        let session = self.dial().await?;
        session.send(&pdu(PduKind::IC_REQ, 0, Initialize::default().as_bytes(), &[])).await;
        read_pdu(&*session.0).await.ok_or(CLOSED)?;
        let subnqn = Text::terminated(self.nqn);
        let hostnqn = Text::terminated(&host_nqn(self.tenant));
        let host_id = [self.tenant as u8 + 1; 16];
        let data = ConnectData { host_id, cntlid: cntlid.into(), subnqn, hostnqn, ..Default::default() };
        let connect = Connect { qid, entries: if qid == 0 { 32 } else { 128 }, ..Connect::default() };
        let (result, _) = session.call(connect.command(), data.as_bytes(), size_of_val(&data)).await?;
        Ok((session, result as u16))
    }

    /// The admin queue and the ID of a controller that runs, and how many of `queues` I/O queues it may have.
    pub async fn controller(self, queues: u16) -> Result<(Session, u16, u16), Status> {
        let (admin, cntlid) = self.queue(0, ANY_CONTROLLER).await?;
        admin.call(Property::CONFIGURATION.set(ENABLE), &[], 0).await?;
        let (granted, _) =
            admin.call(Feature::NUMBER_OF_QUEUES.set(u32::from(queues - 1) * 0x1_0001), &[], 0).await?;
        Ok((admin, cntlid, queues.min(granted as u16 + 1)))
    }
}

impl Session {
    /// A failure shows when the connection is read.
    pub async fn send(&self, bytes: &[u8]) {
        write_all(&*self.0, bytes).await;
    }

    /// Nothing, once the connection has ended.
    pub async fn receive(&self) -> Option<Message> {
        let mut bytes = read_pdu(&*self.0).await?;
        let range = DataRange::read_from_bytes(&bytes[8..24]).unwrap();
        Some(match PduKind(bytes[0]) {
            PduKind::CAPSULE_RESP => Message::Response(Completion::read_from_bytes(&bytes[8..]).unwrap()),
            PduKind::C2H_DATA => Message::Data(range, bytes.split_off(24)),
            PduKind::R2T => Message::ReadyFor(range),
            kind => panic!("a host that kept to the framing got {kind:?}"),
        })
    }

    /// Gives the result and the data of a command that needs no R2T.
    pub async fn call(&self, command: Command, data: &[u8], len: usize) -> Result<(u64, Vec<u8>), Status> {
        self.send(&capsule(command, 0, data, len)).await;
        let mut received = Vec::new();
        loop {
            match self.receive().await.ok_or(CLOSED)? {
                Message::Data(_, bytes) => received.extend_from_slice(&bytes),
                Message::Response(done) if done.status().is_success() => {
                    return Ok((done.result.get(), received));
                }
                Message::Response(done) => {
                    assert!(received.is_empty(), "a command that failed gave data");
                    return Err(done.status().kind());
                }
                Message::ReadyFor(_) => panic!("an R2T for a command without data to send"),
            }
        }
    }
}

/// The PDUs that answer an R2T.
pub fn data_pdus(request: DataRange, data: &[u8]) -> Vec<u8> {
    const PIECE_BYTES: usize = 20_000;
    let piece = |(index, piece): (usize, &[u8])| {
        let offset = ((index * PIECE_BYTES) as u32).into();
        let len_bytes = (piece.len() as u32).into();
        pdu(PduKind::H2C_DATA, 0, DataRange { offset, len_bytes, ..request }.as_bytes(), piece)
    };
    data.chunks(PIECE_BYTES).enumerate().map(piece).collect::<Vec<_>>().concat()
}
