# Linux's nvme-tcp as the host, and Forebay as the target. Every volume is encrypted.

NQN=nqn.2026-12.io.forebay:train
HOST_ID=0b1c6f3e-52a7-4d0e-9c41-7e5d2a8f6b90
HOST_NQN=nqn.2014-08.org.nvmexpress:uuid:$HOST_ID

# Applies a document with these listeners, a volume of this size, and any further text.
serve() {
  apply <<END
target = { ana_state = "${ANA_STATE:-optimized}", controller_ids = [700, 799] }
listeners = [${1:-"'nvme+tcp://$FIRST:4420'"}]
[tenants.train]
hosts = ["$HOST_NQN"]
[tenants.other]
hosts = ["nqn.2020-01.com.example:other"]
[volumes.corpus]
tenant = "train"
nsid = 1
size = "${2:-128MiB}"
backend = "file:corpus.img"
key = "file:volume.key"
${3:-}
END
}

in_guest_fabrics() {
  nvme "$1" --transport=tcp --trsvcid=4420 --hostnqn="$HOST_NQN" --hostid="$HOST_ID" "${@:2}"
}

# Connects, and sets `controller` and `disk`.
in_guest_connect() {
  in_guest_fabrics connect --traddr="${ADDRESS:-$FIRST}" --nqn="$NQN" --reconnect-delay=1 "$@" >/dev/null
  in_guest_find
}

in_guest_find() {
  eventually in_guest_has_disk 1
  disk=/dev/$(cd /sys/block && echo nvme*n1 | tr ' ' '\n' | grep -v c)
  controller=/dev/$(basename "$(dirname "$(grep -l "$NQN" /sys/class/nvme/*/subsysnqn | sed -n 1p)")")
}

in_guest_has_disk() {
  compgen -G "/dev/nvme*n$1" >/dev/null
}

in_guest_fio() {
  fio --name=verified --filename="$disk" --direct=1 --ioengine=libaio --iodepth=16 --verify=crc32c \
    --verify_fatal=1 --verify_state_save=0 --output=fio.log "$@" || fail "fio: $(cat fio.log)"
}

# The driver also warns of a reset that was asked for, and of a Keep Alive that it cancels itself in a reset or a
# disconnect. A Keep Alive that the target fails leads to further warnings.
in_guest_no_warnings() {
  local own='resetting controller|long keepalive RTT|nvme_keep_alive_end_io error=4$'
  equal "the driver's warnings" \
    "$(dmesg --level=emerg,alert,crit,err,warn | grep -iE 'nvme|I/O error' | grep -vE "$own")" ""
}

has_written() {
  (($(writes) > $1))
}

writes() {
  forebay status --json | jq '.volumes[0].counters.writes'
}

test_discovery_lists_only_the_subsystems_of_the_host() {
  serve
  guest '
    listed() { jq -r "[.records[]?.subnqn] | join(\" \")"; }
    equal "our list" "$(in_guest_fabrics discover --traddr=$FIRST -o json | listed)" "$NQN"
    stranger=(--transport=tcp --traddr=$FIRST --trsvcid=4420 --hostnqn=nqn.2020-01.com.example:stranger
      --hostid=11111111-2222-4333-8444-555555555555)
    equal "the list of a stranger" "$(nvme discover "${stranger[@]}" -o json | listed)" ""
    in_guest_fabrics connect-all --traddr=$FIRST
    in_guest_find
    equal "what connect-all reached" "$(cat /sys/class/nvme/*/subsysnqn)" "$NQN"
    in_guest_no_warnings
    ! nvme connect "${stranger[@]}" --nqn=$NQN || fail "a stranger got in"
    dmesg | grep "is not allowed"'
}

test_a_persistent_discovery_controller_hears_of_changes() {
  serve
  guest 'in_guest_fabrics discover --traddr=$FIRST --persistent --keep-alive-tmo=5
    echo 1 >/sys/kernel/tracing/events/nvme/nvme_async_event/enable'
  serve "'nvme+tcp://$FIRST:4420', 'nvme+tcp://$SECOND:4420'"
  guest 'eventually grep "NVME_AEN=0x70f002" /sys/kernel/tracing/trace
    in_guest_no_warnings'
}

test_every_digest_combination_moves_data() {
  serve
  guest '
    for digests in "" --hdr-digest --data-digest "--hdr-digest --data-digest"; do
      in_guest_fabrics discover --traddr=$FIRST $digests | grep "$NQN"
      in_guest_connect $digests
      head -c 2M /dev/urandom >data
      dd if=data of=$disk bs=4k count=8 oflag=direct status=none
      dd if=data of=$disk bs=1M skip=1 seek=32k oflag=direct,seek_bytes status=none
      cmp <(head -c 32k data; tail -c 1M data) <(dd if=$disk bs=1056k count=1 iflag=direct status=none)
      nvme disconnect --nqn=$NQN
    done
    in_guest_no_warnings'
}

test_ipv6_works() {
  [[ $IPV6 ]] || skip_test "this machine has no IPv6"
  serve "'nvme+tcp://[$IPV6]:4420'"
  guest 'in_guest_fabrics connect-all --traddr=$IPV6
    in_guest_find
    in_guest_fio --rw=write --bs=64k --size=1M
    in_guest_no_warnings'
}

test_nvme_cli_reads_and_resets_the_controller() {
  serve
  guest in_guest_connect
  status_is "[.tenants[].controllers[] | [.host_nqn, .io_queues]] == [[\"$HOST_NQN\", 2]]"
  guest '
    in_guest_find
    equal "Identify Controller" "$(nvme id-ctrl $controller -o json | jq -r "[.subnqn, .mdts, .ver] | @tsv")" \
      "$(printf "%s\t8\t131072" $NQN)"
    equal "the size" "$(nvme id-ns $disk -o json | jq .nsze)" 32768
    dd if=/dev/zero of=$disk bs=512000 count=10 oflag=direct status=none
    equal "the units written" "$(nvme smart-log $controller -o json | jq -r .data_units_written)" 10
    for command in list-ns error-log fw-log effects-log supported-log-pages ana-log changed-ns-list-log \
      fid-support-effects-log nvm-id-ctrl show-regs; do
      nvme $command $controller >/dev/null
    done
    for command in ns-descs cmdset-ind-id-ns nvm-id-ns flush; do nvme $command $disk >/dev/null; done
    nvme get-feature $controller --feature-id=6 | grep "value:0x00000001"
    nvme write-zeroes $disk --start-block=0 --block-count=7
    head -c 64k /dev/urandom >data
    dd if=data of=$disk bs=64k oflag=direct,sync status=none
    nvme reset $controller
    cmp data <(dd if=$disk bs=64k count=1 iflag=direct status=none)
    nvme disconnect --nqn=$NQN
    in_guest_no_warnings'
  eventually status_is '[.tenants[].controllers[]] == []'
}

test_fio_verifies_what_it_wrote() {
  serve
  guest 'in_guest_connect
    in_guest_fio --rw=randwrite --bs=4k --size=4M --fsync=64
    in_guest_fio --rw=randwrite --bsrange=4k-1M --size=16M --numjobs=2 --offset_increment=16M
    in_guest_no_warnings'
}

test_ext4_survives_writing_and_trimming() {
  serve "" 16GiB
  guest '
    in_guest_connect
    mkfs.ext4 -q $disk
    mount $disk /mnt
    for worker in 1 2 3 4; do (mkdir -p /mnt/$worker/{1..40} && touch /mnt/$worker/{1..40}/{a,b} && sync) & done
    cp -r /usr/sbin /mnt/kept
    wait
    head -c 8M /dev/urandom >/mnt/deleted
    sync /mnt/deleted
    rm /mnt/deleted
    sync
    fstrim -v /mnt | grep -v " 0 B"
    umount /mnt
    e2fsck -fn $disk
    mount $disk /mnt
    diff -r --no-dereference /usr/sbin /mnt/kept
    equal "the files of the workers" "$(find /mnt/[1-4] -type f | wc -l)" 320
    umount /mnt
    in_guest_no_warnings'
  status_is '.volumes[0].device_counters.tag_failures == 0'
}

test_namespaces_come_grow_and_go_while_connected() {
  local second=$'[volumes.more]\ntenant = "train"\nnsid = 2\nsize = "8MiB"\nbackend = "ram:"\nkey = "file:volume.key"'
  serve
  guest in_guest_connect
  serve "" 128MiB "$second"
  guest 'eventually in_guest_has_disk 2'
  for mib in 160 192; do
    serve "" "${mib}MiB" "$second"
    guest "mib=$mib"'
      in_guest_find
      has_grown() { (($(blockdev --getsize64 $disk) == mib << 20)); }
      eventually has_grown
      cmp <(head -c 1M /dev/zero) <(dd if=$disk bs=1M skip=$((mib - 1)) iflag=direct status=none)'
  done
  serve "" 192MiB
  guest 'is_gone() { ! in_guest_has_disk 2; }
    eventually is_gone
    in_guest_no_warnings'
}

test_nvme_cli_reserves_a_namespace() {
  serve
  guest '
    in_guest_connect
    report() { nvme resv-report $disk --eds -o json | jq -r "[.rtype, .regctl, .regctlext[]?.rkey] | join(\" \")"; }
    nvme resv-register $disk --nrkey=77
    nvme resv-acquire $disk --crkey=77 --rtype=1
    equal "the report" "$(report)" "1 1 77"
    dd if=/dev/zero of=$disk bs=4k count=1 oflag=direct status=none
    ! nvme resv-release $disk --crkey=78 --rtype=1 || fail "a wrong key released it"
    nvme resv-release $disk --crkey=77 --rrela=1
    equal "the report" "$(report)" "0 0"
    in_guest_no_warnings'
}

# Verified I/O that goes on until `finish_load`.
start_load() {
  load=$(guest_start 'in_guest_find
    until [[ -e /jobs/enough ]]; do in_guest_fio --rw=randwrite --bsrange=4k-64k --size=8M --randseed=$RANDOM; done')
  load_goes_on
}

load_goes_on() {
  local before
  before=$(writes)
  eventually eval "guest_has $load.status || has_written $((before + 100))"
}

finish_load() {
  touch "$work/jobs/enough"
  guest_wait "$load"
  rm "$work/jobs/enough"
  guest '! dmesg | grep "I/O error" || fail "I/O failed"'
}

test_fio_goes_on_while_listeners_are_removed_and_return() {
  local first="'nvme+tcp://$FIRST:4420'" second="'nvme+tcp://$SECOND:4420'"
  serve "$first, $second"
  guest 'in_guest_connect; ADDRESS=$SECOND in_guest_connect'
  start_load
  for remaining in "$second" "$first"; do
    serve "$remaining"
    load_goes_on
    serve "$first, $second"
    guest 'both_live() { [[ $(cat /sys/class/nvme/*/state | grep -c live) == 2 ]]; }; eventually both_live'
  done
  finish_load
}

test_fio_waits_while_the_service_is_inaccessible() {
  serve
  guest 'in_guest_connect
    equal "the hundreds of the controller ID" $(($(cat /sys/class/nvme/*/cntlid) / 100)) 7'
  start_load
  for state in inaccessible non-optimized; do
    ANA_STATE=$state serve
    guest "eventually grep -qx $state /sys/block/nvme*c*n1/ana_state"
  done
  load_goes_on
  finish_load
}

test_fio_goes_on_when_the_target_is_killed_and_restarted() {
  serve
  guest in_guest_connect
  start_load
  for _ in 1 2; do
    stop_process service
    start_service
    load_goes_on
  done
  finish_load
}
