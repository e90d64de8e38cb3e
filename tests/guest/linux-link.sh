# The RDMA link between kernels and the service, on soft-RoCE. The kernels are the CPU build.
# tests/rdma/run has all of these kernel tests on the verbs double; a few run here, to show that it is a fair stand-in.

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
  PATIENCE=1800 guest "ulimit -l unlimited
    export CXX=/jobs/cached-c++ FOREBAY_BIN=/usr/bin/forebay
    export FOREBAY_TEST_RDMA=$ROCE FOREBAY_TEST_ROUNDS=${ROUNDS:-100}
    kernel-tests ${*@Q} 2>&1 | tee kernel-tests.log
    grep -q 'ok. [1-9][0-9]* passed' kernel-tests.log || fail 'no test ran'"
}

test_link_carries_rings_on_both_paths() {
  kernel_tests a_batch_gives_each_command --skip cpu --skip gpu
  kernel_tests rdma::a_bad_key_or_address
  kernel_tests rdma::the_demo
}

test_long_link_leaks_nothing_when_either_end_dies() {
  ROUNDS=4 kernel_tests rdma::deaths_and_cuts_leak_nothing
}

test_long_link_passes_every_kernel_test() {
  kernel_tests rdma --skip gpu_rdma --skip deaths_and_cuts_leak_nothing
}

# As on a DPU: the client has only a tenant's certificate and the service's address.
test_link_takes_a_tenant_by_its_certificate() {
  use_soft_roce
  guest "ulimit -l unlimited
    mkdir -p /tmp/services/dpu && cd /tmp/services/dpu
    forebay cert new tls --host $ROCE --tenant t >access.toml
    in_guest_start dpu --rdma-link $ROCE:0 --control $ROCE:7470 \
      --tls-cert tls/service.pem --tls-key tls/service.key --tls-ca tls/ca.pem
    printf '[volumes.v]\ntenant = \"t\"\nbackend = \"ram:\"\nsize = \"512KiB\"\nkey = \"file:volume.key\"\n' |
      cat access.toml - | in_guest_apply dpu
    as_tenant='--control $ROCE:7470 --tls-cert tls/tenant-t.pem --tls-key tls/tenant-t.key --tls-ca tls/ca.pem'
    head -c 100000 /usr/bin/bash >file
    forebay put v file \$as_tenant
    forebay get v - --length 100000 \$as_tenant | cmp - file
    equal 'the attachments' \"\$(jq -r 'select(.action == \"attach\") | [.caller.names[0], .details.link, .details.path] | join(\" \")' state/audit.log | uniq)\" 'tenant-t RDMA direct'

    # Another machine, which has no RDMA device that reaches the service.
    ip netns add far
    trap 'ip netns delete far' EXIT
    ip link add near type veth peer name far netns far
    ip address add 203.0.113.1/24 dev near && ip link set near up
    ip -n far address add 203.0.113.2/24 dev far && ip -n far link set far up
    ip -n far route add default via 203.0.113.1
    nsenter --net=/run/netns/far forebay check --link shared-memory \$as_tenant &>far.log && fail 'it attached'
    grep 'shared memory does not reach another machine' far.log"
}
