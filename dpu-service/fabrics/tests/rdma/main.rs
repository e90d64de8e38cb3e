//! NVMe/RDMA on the two soft-RoCE devices of the Linux guest: `tests/guest/run rdma_survives`.

mod bad_hosts;
mod bad_targets;
mod node;
mod raw;
mod rounds;
