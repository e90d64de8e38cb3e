# NVMe/RDMA and the verbs beneath it, on soft-RoCE.

test_rdma_verbs_move_bytes_only_where_they_may() {
  use_soft_roce
  guest_cargo_test "-p forebay-rdma --test verbs"
}
