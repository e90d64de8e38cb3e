# The RDMA link between kernels and the service, on soft-RoCE. The kernels are the CPU build.

# Runs the kernel tests whose names contain $1, with any further arguments.
kernel_tests() {
  use_soft_roce
  if [[ ! -e $work/jobs/kernel-tests ]]; then
    local program
    program=$(cargo_test_program "--workspace --test kernels")
    cp "$here/cached-c++" "$work/jobs/"
    for case in submit_is_busy the_example; do CXX=$work/jobs/cached-c++ "$program" "cpu::$case"; done
    copy_to_guest "$program" kernel-tests
  fi
  PATIENCE=900 guest "ulimit -l unlimited
    export CXX=/jobs/cached-c++ FOREBAY_BIN=/usr/bin/forebay
    export FOREBAY_TEST_RDMA=$ROCE FOREBAY_TEST_RDMA_PEER=rxe1 FOREBAY_TEST_RDMA_CUT=roce1
    kernel-tests ${*@Q} 2>&1 | tee kernel-tests.log
    grep -q 'ok. [1-9][0-9]* passed' kernel-tests.log || fail 'no test ran'"
}

test_link_carries_the_ring_tests() {
  kernel_tests rdma --skip gpu --skip leak_nothing
}

test_link_leaks_nothing_when_either_end_dies() {
  kernel_tests rdma::deaths_and_cuts_leak_nothing
}

test_link_runs_the_demo_and_the_check() {
  use_soft_roce
  guest "ulimit -l unlimited
    head -c 300000 /usr/bin/bash >file
    forebay demo file --link rdma | tee demo.log
    grep -q \$(sha256sum <file | cut -c-64) demo.log
    grep -q 'direct, over RDMA on rxe' demo.log
    grep -q NVMe/RDMA demo.log

    in_guest_start dpu --rdma-link $ROCE:0
    printf '[tenants.t]\n[volumes.v]\ntenant = \"t\"\nbackend = \"ram:\"\nsize = \"512KiB\"\nkey = \"file:volume.key\"\n' | in_guest_apply dpu
    in_guest_forebay dpu put v file
    in_guest_forebay dpu check | tee check.log
    grep -q 'rxe0 port 1: active' check.log
    grep -q 'direct, over RDMA.*the staged path read the same' check.log
    for path in direct staged; do
      equal 'the path' \$(in_guest_forebay dpu bench v --path \$path --nic rxe1 --threads 4 --time 200ms --json | jq -r .path) \$path
    done"
}
