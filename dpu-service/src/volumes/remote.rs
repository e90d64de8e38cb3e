//! NVMe-oF back ends, which this version refuses.

use std::sync::Arc;

use forebay_document::{Fabric, RemotePath};

use super::{Problem, Store};
use crate::Service;

pub(super) async fn connect(_: &Service, _: &[RemotePath], _: &Fabric) -> Result<Arc<Store>, Problem> {
    Err(Problem::mistake("backend", "nvme+tcp is not supported by this version"))
}
