//! Commands byte for byte, as the specifications' figures lay them out, and lists that a peer cut short.

use forebay_nvme::admin::GetLog;
use forebay_nvme::fabrics::Connect;
use forebay_nvme::identify::{self, DescriptorKind};
use forebay_nvme::log::{self, AnaState, LogId};
use forebay_nvme::nvm::Blocks;
use forebay_nvme::{Completion, Opcode, Status, Transfer};
use zerocopy::IntoBytes;

#[test]
fn a_write_has_a_zero_based_count_and_fua_in_bit_30() {
    let blocks = Blocks { lba: 0x0102_0304_0506_0708, count: 0x1_0000, fua: true, deallocate: false };
    let command = blocks.command(Opcode::WRITE, 7);
    assert_eq!(command.as_bytes()[..8], [0x01, 0x40, 0, 0, 7, 0, 0, 0]);
    assert_eq!(command.as_bytes()[40..52], [8, 7, 6, 5, 4, 3, 2, 1, 0xff, 0xff, 0, 0x40]);
    assert_eq!((Blocks::parse(&command), command.transfer()), (blocks, Transfer::ToController));
}

#[test]
fn connect_has_a_zero_based_size_and_takes_its_direction_from_its_type() {
    let connect = Connect { format: 0, qid: 3, entries: 128, no_flow_control: true, keep_alive_ms: 5000 };
    let command = connect.command();
    assert_eq!(command.as_bytes()[..5], [0x7f, 0x40, 0, 0, 0x01]);
    assert_eq!(command.as_bytes()[40..52], [0, 0, 3, 0, 127, 0, 0x04, 0, 0x88, 0x13, 0, 0]);
    assert_eq!((Connect::parse(&command), command.transfer()), (connect, Transfer::ToController));
}

#[test]
fn the_length_of_a_log_read_spans_two_dwords() {
    let get = GetLog { id: LogId::ANA, specific: 1, retain_event: true, offset: 1024, len_bytes: 1 << 20 };
    assert_eq!(get.command(0).as_bytes()[40..52], [0x0c, 0x81, 0xff, 0xff, 3, 0, 0, 0, 0, 4, 0, 0]);
    assert_eq!(GetLog::parse(&get.command(0)), get);
}

#[test]
fn a_status_sits_above_the_phase_tag() {
    let completion = Completion::new(0x1234, Status::CONNECT_INVALID_HOST.do_not_retry(), 0);
    assert_eq!(completion.as_bytes()[12..], [0x34, 0x12, 0x08, 0x83]);
}

#[test]
fn lists_end_at_the_first_entry_that_is_cut_short() {
    let descriptors = [4, 1, 0, 0, 0, 1, 8, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8];
    for len in 0..=descriptors.len() {
        let expected = usize::from(len >= 5) + usize::from(len == descriptors.len());
        assert_eq!(identify::descriptors(&descriptors[..len]).count(), expected);
    }
    assert_eq!(identify::descriptors(&descriptors).last(), Some((DescriptorKind::EUI64, &descriptors[9..])));

    // It claims three groups, of which the second claims more namespaces than any log holds.
    let mut ana = [0; 16 + 36 + 36];
    (ana[8], ana[20], ana[32], ana[48]) = (3, 1, 2, 9);
    ana[56..60].fill(0xff);
    for len in 0..=ana.len() {
        assert_eq!(log::ana_groups(&ana[..len]).count(), usize::from(len >= 52));
    }
    let (group, nsids) = log::ana_groups(&ana).next().unwrap();
    assert_eq!((group.state, nsids[0].get()), (AnaState::NON_OPTIMIZED, 9));
}
