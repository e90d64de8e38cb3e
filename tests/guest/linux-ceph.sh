# Ceph as the storage behind Forebay. A monitor and three OSDs run here, in the tests' network namespace, and no
# manager, which is what would send telemetry. The guest is the gateway: it maps an RBD image, and nvmet serves that.

CEPH=$cache/for-ceph
RBD_UUID=5d3c1a52-0c1f-4b7e-8a55-2f6f0e9b7c11
# What the load writes at a time, and how many places it takes turns at.
PIECE_KIB=512 PIECES=48

# Prints the words that run one of Ceph's programs from where it was unpacked.
ceph_program() {
  local libraries=$CEPH/usr/lib/x86_64-linux-gnu
  echo env LD_LIBRARY_PATH="$libraries:$libraries/ceph:$CEPH/lib/x86_64-linux-gnu" \
    PYTHONPATH="$CEPH/usr/lib/python3/dist-packages" CEPH_CONF="$work/service/ceph/conf" "$CEPH/usr/bin/$1"
}

ceph_run() {
  timeout $PATIENCE $(ceph_program "$1") "${@:2}"
}

# Sets `ceph_secret`, which all members of this cluster share.
configure_ceph() {
  local folder=$work/service/ceph libraries=$CEPH/usr/lib/x86_64-linux-gnu name
  mkdir -p "$folder"/{mon,osd0,osd1,osd2}
  cat >"$folder/conf" <<END
[global]
fsid = $RBD_UUID
mon_host = v1:$FIRST:6789
public_addr = $FIRST
cluster_addr = $FIRST
ms_bind_msgr2 = false
keyring = $folder/keyring
run_dir = $folder
crash_dir = $folder
admin_socket =
log_file = $work/ceph-\$name.log
mon_cluster_log_to_file = false
mon_data = $folder/mon
mon_data_avail_crit = 0
osd_data = $folder/osd\$id
plugin_dir = $libraries/ceph
erasure_code_dir = $libraries/ceph/erasure-code
osd_class_dir = $libraries/rados-classes
bluestore_block_size = 2147483648
osd_memory_target = 1073741824
osd_crush_chooseleaf_type = 0
osd_pool_default_pg_autoscale_mode = off
osd_mclock_skip_benchmark = true
END
  ceph_secret=$(ceph_run ceph-authtool --gen-print-key)
  for name in mon. client.admin osd.{0,1,2}; do
    printf '%s\n' "[$name]" "key = $ceph_secret" 'caps mon = "allow *"' 'caps osd = "allow *"'
  done >"$folder/keyring"
}

start_osd() {
  start_process "osd$1" $(ceph_program ceph-osd) --foreground --id "$1"
}

osds_are_up() {
  ceph_run ceph osd stat --format json | jq -e ".num_up_osds == $1" >/dev/null
}

start_ceph() {
  local osd uuid
  configure_ceph
  ceph_run ceph-mon --mkfs --id a
  start_process mon $(ceph_program ceph-mon) --foreground --id a --public-addr "v1:$FIRST:6789"
  for osd in 0 1 2; do
    uuid=$(</proc/sys/kernel/random/uuid)
    ceph_run ceph osd new "$uuid" $osd
    ceph_run ceph-osd --mkfs --id $osd --osd-uuid "$uuid"
    start_osd $osd
  done
  eventually osds_are_up 3
  ceph_run ceph osd pool create rbd 8
  ceph_run rbd pool init rbd
  ceph_run rbd create rbd/forebay --size 256M
}

# Beside five busy processes, a guest boots sooner with one CPU.
small_machine() {
  machine=(-accel tcg -smp 1)
}

# The manual's recipe. The guest has no `rbd map`, so it tells the kernel what that would.
start_gateway() {
  guest "uuid=$RBD_UUID secret=$ceph_secret"'
    modprobe rbd
    echo "$FIRST:6789 name=admin,secret=$secret rbd forebay -" >/sys/bus/rbd/add_single_major
    cd /sys/kernel/config/nvmet
    subsystem=$PWD/subsystems/$ARRAY_NQN
    mkdir $subsystem $subsystem/namespaces/1 hosts/$DPU_NQN ports/1
    ln -s $PWD/hosts/$DPU_NQN $subsystem/allowed_hosts/
    for field in device_path=/dev/rbd0 device_uuid=$uuid device_nguid=$uuid enable=1; do
      echo ${field#*=} >$subsystem/namespaces/1/${field%=*}
    done
    for field in trtype=tcp adrfam=ipv4 traddr=10.0.2.15 trsvcid=4420; do echo ${field#*=} >ports/1/addr_${field%=*}; done
    ln -s $subsystem ports/1/subsystems/'
}

# Repeats a command only if it passes the client's deadline, as it may while the gateway boots.
forebay_again() {
  local said
  until said=$(forebay "$@" 2>&1); do
    [[ $said == *"no progress within the deadline"* && ! -e enough ]] || fail "$said"
    echo "$said"
  done
}

# Each of these two writes a piece in the place $1, reads it back, and keeps what its volume must now hold.
write_blocks() {
  forebay_again put blocks blocks.piece --offset $(($1 * PIECE_KIB))KiB
  dd if=blocks.piece of=blocks.expected bs=${PIECE_KIB}K seek="$1" conv=notrunc status=none
  forebay_again get blocks blocks.read --offset $(($1 * PIECE_KIB))KiB --length ${PIECE_KIB}KiB
  cmp blocks.read blocks.piece
}

write_store() {
  forebay_again files put store store.piece --name "pieces/$1"
  cp store.piece "store.expected/$1"
  forebay_again files get store "pieces/$1" store.read
  cmp store.read store.piece
}

# Loads the volume $1 until there is a file `enough`. It adds a line to $1.rounds for each piece.
load_volume() {
  local round=0
  trap "touch $1.ended" EXIT
  until [[ -e enough ]]; do
    head -c ${PIECE_KIB}K /dev/urandom >"$1.piece"
    "write_$1" $((round++ % PIECES))
    echo >>"$1.rounds"
  done
}

has_done_rounds() {
  [[ ! -e $1.ended ]] || fail "the load on $1 has failed"
  (($(wc -l <"$1.rounds") >= $2))
}

both_loads_go_on() {
  local blocks=$(($(wc -l <blocks.rounds) + 3)) store=$(($(wc -l <store.rounds) + 3))
  eventually has_done_rounds blocks $blocks
  eventually has_done_rounds store $store
  progress "$1: $(cat ./*.rounds | wc -l) pieces so far"
}

both_are_online() {
  status_is '[.volumes[].state] == ["online", "online"]'
}

test_ceph_loses_nothing_when_an_osd_and_the_gateway_are_killed() {
  [[ -e $CEPH ]] || skip_test "it needs Debian's packages of Ceph"
  local PATIENCE=600 ceph_secret common volume load loads=()
  start_ceph
  progress "$(ceph_run ceph-osd --version)"
  start_gateway
  common="tenant = 'train', backend = $(array 4420 1), key = 'file:volume.key', size = '64MiB'"
  common+=", fabric = { keep_alive = '15s', io_timeout = '60s', fast_io_fail = '10min' }"
  apply <<END
[tenants.train]
[volumes]
blocks = { $common, kind = "blocks" }
store = { $common, kind = "objects", offset = "128MiB" }
END
  mkdir store.expected
  trap 'touch enough' EXIT
  for volume in blocks store; do forebay format $volume --yes; done
  for volume in blocks store; do
    touch $volume.rounds
    load_volume $volume 3>&- &
    loads+=($!)
  done
  both_loads_go_on "all is up"

  stop_process osd0
  eventually osds_are_up 2
  both_loads_go_on "an OSD was killed"
  boot_guest small_machine
  start_gateway
  both_loads_go_on "the gateway was killed, and is back"
  start_osd 0
  eventually osds_are_up 3
  both_loads_go_on "the OSD is back"
  touch enough
  for load in "${loads[@]}"; do wait "$load"; done
  status_is 'all(.volumes[].device_counters; .connects >= 2 and .tag_failures == 0)'

  # A new process has nothing but what Ceph holds.
  stop_process service
  start_service
  eventually both_are_online
  forebay get blocks - --length "$(stat -c %s blocks.expected)" | cmp - blocks.expected
  forebay files get store pieces store.found
  diff -r store.found store.expected
  guest 'in_guest_remove_target; echo 0 >/sys/bus/rbd/remove_single_major'
}
