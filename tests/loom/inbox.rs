//! A reactor that goes to sleep while another thread sends it work.

use crate::check::holds_and_needs;
use handle::Handle;

service_file!(handle);

#[test]
fn a_reactor_never_sleeps_through_a_message() {
    holds_and_needs(&["handle.rs"; 2], || {
        let handle = Handle::group(1).unwrap()[0].clone();
        let inbox = handle.inbox.clone();
        let sender = loom::thread::spawn(move || handle.send(|_| {}));
        inbox.sleep_if_empty(|| {
            sender.join().unwrap();
            rustix::io::read(&inbox.bell, &mut [0; 8]).expect("the bell has been rung");
        });
    });
}
