//! A reactor that goes to sleep while another thread sends it work.

use std::sync::Arc;

use crate::check::holds_and_needs;
use crate::inbox::{Inbox, Message};

#[test]
fn a_reactor_never_sleeps_through_a_message() {
    holds_and_needs(&["src/inbox.rs"; 2], || {
        let inbox = Arc::new(Inbox::new().unwrap());
        let remote = inbox.clone();
        let sender = loom::thread::spawn(move || remote.push(Message::Run(())));
        inbox.sleep_if_empty(|| {
            sender.join().unwrap();
            rustix::io::read(&inbox.bell, &mut [0; 8]).expect("the bell has been rung");
        });
    });
}
