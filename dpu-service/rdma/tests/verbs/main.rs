//! The verbs wrapper, and the rules that a device enforces. `tests/rdma/run` runs these on the verbs double,
//! and `tests/guest/run rdma_verbs` on soft-RoCE, which shows that the two agree.

mod bench;
#[path = "../../../../tests/rdma/fabric.rs"]
mod fabric;
mod rules;
mod wrapper;
