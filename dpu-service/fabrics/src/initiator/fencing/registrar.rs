//! The reservation commands, on one I/O queue. Runs on that queue's reactor.

use forebay_block::IoBuf;
use forebay_nvme::nvm::{
    Registrant, ReservationAction as Action, ReservationKeys, ReservationKind as Kind, ReservationStatus,
};
use forebay_nvme::writer::WriterKey;
use forebay_nvme::{Command, Opcode, Status};
use zerocopy::{FromBytes, IntoBytes};

use crate::initiator::multipath::{IoQueue, IoQueues, is_path_fault};
use crate::initiator::registration::{Entry, RegistrationError, ReservationReport};

/// Room for 63 registrants, and then for 511.
const REPORT_BYTES: [usize; 2] = [4 << 10, 32 << 10];
/// It lets every registered writer go on, and lasts for as long as one is left.
const SHARED: Kind = Kind::WRITE_EXCLUSIVE_ALL_REGISTRANTS;
const PREEMPT: Action = Action::new().with_action(Action::PREEMPT_AND_ABORT).with_kind(SHARED.0);

pub(crate) struct Registrar<'a> {
    pub queues: &'a IoQueues,
    pub queue: &'a IoQueue,
}

impl Registrar<'_> {
    pub fn is_forebay_target(&self) -> bool {
        self.queue.association.controller.info.fence.is_some()
    }

    async fn run(&self, command: Command, buf: &mut IoBuf) -> Result<(), RegistrationError> {
        let association = &self.queue.association;
        let command = Command { nsid: association.nsid.into(), ..command };
        let status = match self.queue.submit(&command, buf).await {
            Ok(completion) => completion.status,
            Err(lost) => {
                // Like a write, it could still take effect after one that we send later.
                self.queues.give_up(self.queue, &lost, command.opcode != Opcode::RESERVATION_REPORT);
                return Err(RegistrationError::Unreachable(association.ended().await.to_string()));
            }
        };
        if status.is_success() {
            Ok(())
        } else if is_path_fault(status) || status.kind() == Status::TRANSIENT_TRANSPORT_ERROR {
            Err(RegistrationError::Unreachable(status.to_string()))
        } else {
            Err(RegistrationError::Status(status))
        }
    }

    async fn act(
        &self,
        opcode: Opcode,
        action: Action,
        own: u64,
        other: u64,
    ) -> Result<(), RegistrationError> {
        let command = Command { cdw10: action.into_bits().into(), ..Command::new(opcode, 0) };
        let keys = ReservationKeys { current: own.into(), other: other.into() };
        self.run(command, &mut IoBuf::copy_of(keys.as_bytes())).await
    }

    pub async fn report(&self) -> Result<ReservationReport, RegistrationError> {
        for len_bytes in REPORT_BYTES {
            let mut page = IoBuf::zeroed(len_bytes.min(self.queue.association.limits.transfer_bytes));
            let dwords = page.len() as u32 / 4 - 1;
            let extended = 1;
            let command = Command::new(Opcode::RESERVATION_REPORT, 0);
            self.run(Command { cdw10: dwords.into(), cdw11: extended.into(), ..command }, &mut page).await?;
            let (status, rest) = ReservationStatus::ref_from_prefix(&page).expect("a page is longer");
            let count = status.registrants.get().into();
            let Ok((registrants, _)) = <[Registrant]>::ref_from_prefix_with_elems(rest, count) else {
                continue;
            };
            let entries = registrants.iter().map(|it| Entry::new(it, self.is_forebay_target()));
            let host_id = self.queues.device.host_id;
            let (own, others): (Vec<_>, _) = entries.partition(|entry| entry.host_id == host_id);
            return Ok(ReservationReport {
                own: own.first().map(|entry| WriterKey::from_bits(entry.key)),
                others,
                reservation: (status.kind.0 != 0).then_some(status.kind),
            });
        }
        Err(RegistrationError::TooManyRegistrants)
    }

    /// Registers, replaces the key or unregisters. The target keeps that through a restart if it can.
    pub async fn change_key(
        &self,
        old: Option<WriterKey>,
        new: Option<WriterKey>,
    ) -> Result<(), RegistrationError> {
        let action = match (old, new) {
            _ if old == new => return Ok(()),
            (None, _) => Action::REGISTER,
            (_, None) => Action::UNREGISTER,
            _ => Action::REPLACE,
        };
        let can_persist = self.queue.association.limits.can_persist_reservations;
        let persistence = if can_persist { Action::PERSIST } else { 0 };
        let action = Action::new().with_action(action).with_persistence(persistence);
        let [old, new] = [old, new].map(|key| key.map_or(0, WriterKey::into_bits));
        self.act(Opcode::RESERVATION_REGISTER, action, old, new).await
    }

    /// Shuts out the writes of every host that is not registered.
    pub async fn reserve(&self, own: WriterKey) -> Result<(), RegistrationError> {
        let action = Action::new().with_action(Action::ACQUIRE).with_kind(SHARED.0);
        self.act(Opcode::RESERVATION_ACQUIRE, action, own.into_bits(), 0).await
    }

    /// Unregisters the victim, and waits for the commands that the target has of it.
    pub async fn preempt(&self, own: WriterKey, victim_key: u64) -> Result<(), RegistrationError> {
        self.act(Opcode::RESERVATION_ACQUIRE, PREEMPT, own.into_bits(), victim_key).await
    }

    /// As [`Self::preempt`], and also ends the victim's controllers, so that nothing that it has sent can
    /// arrive. Says whether the target has that command.
    pub async fn evict(&self, own: WriterKey, victim_key: u64) -> Result<bool, RegistrationError> {
        if !self.is_forebay_target() {
            return Ok(false);
        }
        match self.act(Opcode::EVICT, PREEMPT, own.into_bits(), victim_key).await {
            Err(RegistrationError::Status(status)) if status.kind() == Status::INVALID_OPCODE => Ok(false),
            result => result.map(|()| true),
        }
    }
}
