# RDMA tests run our binaries inside the guest, on two soft-RoCE devices that a veth pair joins: rxe0 on
# roce0 has $ROCE, and rxe1 on roce1 has $ROCE_PEER. A connection crosses the pair if it is bound to the
# other end's address, and otherwise stays in one device. Sourced by `run`.
#
# To cut the link, turn `accept_local` off, and the interface drops what arrives. Taking an interface down
# or swapping its qdisc makes sends fail, which can put the device's management queue pair in error for
# good. So a test may do that only if it needs no more connections.
#
#   test_example() {
#     use_soft_roce
#     guest 'in_guest_start one; in_guest_forebay one status'
#     guest_cargo_test "--workspace --test verbs"
#   }

ROCE=198.51.100.1 ROCE_PEER=198.51.100.2

# Makes the devices and puts `forebay` on the guest's path, unless an earlier test has.
use_soft_roce() {
  [[ -e $work/jobs/forebay ]] || copy_to_guest "$FOREBAY_BIN" forebay
  guest in_guest_add_roce
}

# Installs a program of this machine in the guest, under a name.
copy_to_guest() {
  strip --strip-debug -o "$work/jobs/$2" "$1" 2>/dev/null || cp "$1" "$work/jobs/$2"
  guest "install /jobs/$2 /usr/bin/$2"
}

# Builds the one test program that the Cargo arguments in $1 select, and prints its path.
cargo_test_program() {
  type cargo &>/dev/null || skip_test "it needs Cargo" >&2
  cd "$here/../.." && cargo test --offline --no-run $1 --message-format=json-render-diagnostics |
    jq -r 'select(.profile.test) | .executable // empty'
}

# Runs such a program in the guest, with the other arguments.
# FOREBAY_TEST_RDMA tells it which address has an RDMA device, and ROUNDS how often to repeat a fault.
guest_cargo_test() {
  local program
  program=$(cargo_test_program "$1")
  copy_to_guest "$program" cargo-test
  shift
  PATIENCE=600 guest "ulimit -l unlimited
    FOREBAY_TEST_RDMA=$ROCE FOREBAY_TEST_ROUNDS=${ROUNDS:-100} \
      timeout 600 cargo-test --test-threads=1 --nocapture ${*@Q} 2>&1 | tee cargo-test.log
    grep -q 'ok. [1-9][0-9]* passed' cargo-test.log || fail 'no test ran'"
}

in_guest_add_roce() {
  # An earlier test may have broken a device, or left the link cut.
  if [[ -e /sys/class/infiniband/rxe0 ]] && ! in_guest_roce_is_up; then
    rdma link delete rxe0
    rdma link delete rxe1
    ip link delete roce0
  fi
  if [[ ! -e /sys/class/infiniband/rxe0 ]]; then
    modprobe -a crc32_generic veth rdma_rxe rdma_ucm nvme-rdma nvmet-rdma
    ip link add roce0 mtu 4400 type veth peer name roce1 mtu 4400
    ip address add "$ROCE/24" dev roce0
    ip address add "$ROCE_PEER/24" dev roce1
    for end in 0 1; do
      ip link set roce$end up
      rdma link add rxe$end type rxe netdev roce$end
    done
  fi
  # Both ends are this machine's.
  for end in 0 1; do echo 1 >/proc/sys/net/ipv4/conf/roce$end/accept_local; done
  eventually in_guest_roce_is_up
}

in_guest_roce_is_up() {
  [[ $(rdma link show | grep -c 'state ACTIVE') == 2 && $(rdma resource show qp) != *'GSI state ERR'* ]]
}

# Starts the service $1 in /tmp/services/$1, which has a `volume.key`, with any further arguments.
in_guest_start() {
  local folder=/tmp/services/$1
  mkdir -p "$folder"
  [[ -e $folder/volume.key ]] || forebay key new "$folder/volume.key" >/dev/null
  (
    ulimit -l unlimited
    forebay serve --state-dir "$folder/state" --host-nqn "$DPU_NQN" "${@:2}" &>>"$folder/log" &
    echo $! >"$folder/pid"
  )
  eventually in_guest_forebay "$1" export &>/dev/null
}

in_guest_kill() {
  local pid
  pid=$(<"/tmp/services/$1/pid")
  rm "/tmp/services/$1/pid"
  kill -9 "$pid" || return 0
  eventually eval "! compgen -G '/proc/$pid/task/*/fd/*' >/dev/null"
}

in_guest_stop_all() {
  local pid_file
  for pid_file in $(compgen -G '/tmp/services/*/pid'); do in_guest_kill "$(basename "${pid_file%/pid}")"; done
  rm -rf /tmp/services
}

# Runs a `forebay` command against the service $1.
in_guest_forebay() {
  (ulimit -l unlimited && FOREBAY_CONTROL=/tmp/services/$1/state/control.sock forebay "${@:2}")
}

# Applies the document on standard input to the service $1.
in_guest_apply() {
  cat >"/tmp/services/$1/document.toml"
  in_guest_forebay "$1" apply "/tmp/services/$1/document.toml"
}

in_guest_status_is() {
  in_guest_forebay "$1" status --json | jq -e "$2" >/dev/null
}

# What the kernel holds for the service $1: its queue pairs, completion queues, regions and endpoints.
in_guest_rdma_objects() {
  local kind threads
  # An object is listed under the thread that made it.
  threads=$(ls -m "/proc/$(<"/tmp/services/$1/pid")/task")
  for kind in qp cq mr cm_id; do
    rdma -j resource show $kind | jq -j --argjson threads "[$threads]" \
      "\"$kind=\\([.[] | select(.pid | IN(\$threads[]))] | length) \""
  done
}
