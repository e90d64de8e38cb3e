//! Lets a benchmark that runs the service put a model of a drive in place of `ram:`.

use std::sync::{Arc, OnceLock};

use forebay_block::Device;

type Wrap = Box<dyn Fn(Arc<dyn Device>) -> Arc<dyn Device> + Send + Sync>;

static WRAP: OnceLock<Wrap> = OnceLock::new();

/// Call it once, before [`crate::run`]. It is no part of the stable interface.
pub fn wrap_ram(wrap: impl Fn(Arc<dyn Device>) -> Arc<dyn Device> + Send + Sync + 'static) {
    assert!(WRAP.set(Box::new(wrap)).is_ok(), "`ram:` is wrapped already");
}

pub(super) fn for_ram(ram: Arc<dyn Device>) -> Arc<dyn Device> {
    match WRAP.get() {
        Some(wrap) => wrap(ram),
        None => ram,
    }
}
