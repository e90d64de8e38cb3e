//! Picks up queues that an earlier attachment left, from the client's memory alone. Runs on their reactor.

use std::rc::Rc;

use forebay_queue::Command;
use zerocopy::FromBytes;

use super::parking::Parking;
use crate::state::end::End;
use crate::state::group::QueueGroup;

/// Starts again each command that was rung and has no completion. Nothing else may be serving the rings,
/// but kernels may be using them.
pub(super) async fn recover(group: &QueueGroup, parking: &Rc<Parking>) -> Result<(), End> {
    let layout = group.layout;
    group.check_not_aborted().await?;
    let places = layout.marks();
    group.marks.restore(&group.read_rings(places.start, (places.end - places.start) as usize).await?);
    let depth = layout.depth() as usize;
    for (index, queue) in group.queues.iter().enumerate() {
        // In this order. A command that the doorbell covers then stays as it is until we complete it, so
        // only slots that are of no interest can tear.
        let doorbell = group.read_rings(layout.doorbell(queue.id), 4).await?;
        let completions = group.read_rings(layout.completion(queue.id, 0), 8 * depth).await?;
        let held = group.read_rings(layout.held(queue.id, 0), 64 * depth).await?;
        let held = <[Command]>::ref_from_bytes(&held).expect("whole entries, of no alignment");
        let doorbell = u32::from_le_bytes(doorbell.as_chunks().0[0]);
        let (head, unfinished) = survey(doorbell, completions.as_chunks().0, held)
            .ok_or(queue.mangled("its held commands do not match its doorbell"))?;
        queue.head.set(head);
        queue.resumed.set(head);
        unfinished.iter().try_for_each(|command| queue.occupy(command))?;
        parking.start_in_turns(unfinished.into_iter().map(|command| (index, command)).collect()).await;
    }
    Ok(())
}

/// How many commands have been rung, and the unfinished ones among them, oldest first.
fn survey(doorbell: u32, completions: &[[u8; 8]], held: &[Command]) -> Option<(u64, Vec<Command>)> {
    // The doorbell has only the low half of the count. The newest command is at most a ring past it.
    let newest = held.iter().map(|command| command.sequence.get()).max()?;
    let unrung = (newest as u32).wrapping_sub(doorbell);
    if unrung as usize > held.len() {
        return None;
    }
    let head = newest.checked_sub(unrung.into())?;
    let is_unfinished = |(command, word): &(&Command, &[u8; 8])| {
        let sequence = command.sequence.get();
        (1..=head).contains(&sequence) && u64::from_le_bytes(**word) >> 16 != sequence << 16 >> 16
    };
    let mut unfinished: Vec<_> =
        held.iter().zip(completions).filter(is_unfinished).map(|(command, _)| *command).collect();
    unfinished.sort_by_key(|command| command.sequence.get());
    Some((head, unfinished))
}

#[cfg(test)]
mod tests {
    use forebay_nvme::Status;

    use super::*;

    /// Each slot is its command's sequence number and its completion's.
    fn surveyed(doorbell: u32, slots: [(u64, u64); 4]) -> Option<(u64, Vec<u64>)> {
        let held = slots.map(|(sequence, _)| Command { sequence: sequence.into(), ..Command::flush(1) });
        let words = slots.map(|(_, done)| forebay_queue::completion(done, Status::SUCCESS).to_le_bytes());
        let (head, unfinished) = survey(doorbell, &words, &held)?;
        Some((head, unfinished.iter().map(|command| command.sequence.get()).collect()))
    }

    #[test]
    fn only_what_was_rung_and_not_completed_is_taken_up() {
        assert_eq!(surveyed(0, [(0, 0); 4]), Some((0, vec![])));
        assert_eq!(surveyed(90, [(90, 88), (3, 0), (91, 89), (7, 7)]), Some((90, vec![3, 90])));
        assert_eq!(surveyed(90, [(89, 88), (0, 0), (0, 0), (0, 0)]), None);
        assert_eq!(surveyed(90, [(95, 88), (0, 0), (0, 0), (0, 0)]), None);
    }

    #[test]
    fn counts_past_the_doorbell_and_the_completion_word_are_rebuilt() {
        for wrap in [1 << 32, 1 << 48] {
            let slots = [(wrap + 1, 5), (wrap - 1, 6), (9, 8), (wrap - 2, wrap - 2)];
            assert_eq!(surveyed(u32::MAX, slots), Some((wrap - 1, vec![9, wrap - 1])));
            let slots = [(wrap + 1, wrap + 1), (wrap + 2, 6), (0, 0), (0, 0)];
            assert_eq!(surveyed(2, slots), Some((wrap + 2, vec![wrap + 2])));
        }
    }
}
