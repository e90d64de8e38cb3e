# NVMe/RDMA and the verbs beneath it, on soft-RoCE.

test_rdma_verbs_move_bytes_only_where_they_may() {
  use_soft_roce
  guest_cargo_test "--workspace --test verbs"
}

# Starts the service `storage` with these listeners and an encrypted volume, for Linux and for `dpu`.
in_guest_rdma_serve() {
  [[ -e /tmp/services/storage/pid ]] || in_guest_start storage
  in_guest_apply storage <<END
listeners = [$1]
[tenants.train]
hosts = ["$HOST_NQN", "$DPU_NQN"]
[volumes.corpus]
tenant = "train"
nsid = 1
size = "32MiB"
backend = "ram:"
key = "file:volume.key"
END
}

# Gives the service `dpu` a volume with these paths and `fabric` fields, which it serves to Linux on TCP.
in_guest_rdma_use() {
  in_guest_apply dpu <<END
listeners = ["nvme+tcp://127.0.0.1:4430"]
[tenants.train]
hosts = ["$HOST_NQN"]
[volumes.remote]
tenant = "train"
nsid = 1
backend = [$1]
cipher = "none"
fabric = { $2 }
END
}

in_guest_rdma_connect() {
  nvme connect --transport="$1" --traddr="$2" --trsvcid="$3" --nqn="$NQN" --hostnqn="$HOST_NQN" \
    --hostid="$HOST_ID" --keep-alive-tmo=60 "${@:4}" >/dev/null
  in_guest_find
}

in_guest_rdma_paths_are() {
  eventually in_guest_status_is dpu "[.volumes[0].paths[].state] | join(\"; \") == \"$1\""
}

in_guest_rdma_holds() {
  local objects
  objects=$(in_guest_rdma_objects "$1")
  echo "$1 holds $objects"
  [[ $objects == "$2 " ]]
}

test_rdma_fio_verifies_what_linux_wrote_to_our_target() {
  use_soft_roce
  guest '
    in_guest_rdma_serve "\"nvme+rdma://$ROCE:4420\", \"nvme+tcp://$ROCE:4420\""
    records=$(nvme discover --transport=rdma --traddr=$ROCE --trsvcid=4420 --hostnqn=$HOST_NQN --hostid=$HOST_ID -o json)
    equal "the records" "$(jq -r "[.records[] | .trtype, .rdma_qptype // empty] | join(\" \")" <<<$records)" \
      "rdma connected tcp"
    in_guest_rdma_connect rdma $ROCE 4420 --host-traddr=$ROCE_PEER
    in_guest_fio --rw=randwrite --bs=4k --size=1M --fsync=64
    in_guest_fio --rw=randwrite --bsrange=4k-1M --size=4M --numjobs=2 --offset_increment=16M
    nvme reset $controller
    blkdiscard --force --length=1MiB $disk
    cmp <(head -c 1M /dev/zero) <(dd if=$disk bs=1M count=1 iflag=direct status=none)
    nvme disconnect --nqn=$NQN
    in_guest_no_warnings
    eventually in_guest_rdma_holds storage "qp=0 cq=0 mr=0 cm_id=1"'
}

# Linux's fio writes through our service, whose initiator exposes buffers in each of its two ways.
test_rdma_fio_verifies_what_our_initiator_wrote_to_nvmet() {
  use_soft_roce
  guest '
    in_guest_add_target
    port=/sys/kernel/config/nvmet/ports/1
    mkdir $port
    for field in trtype=rdma adrfam=ipv4 traddr=$ROCE trsvcid=4420; do echo ${field#*=} >$port/addr_${field%=*}; done
    ln -s /sys/kernel/config/nvmet/subsystems/$ARRAY_NQN $port/subsystems/
    nsid=0
    for windows in on off; do
      nsid=$((nsid + 1))
      FOREBAY_RDMA_WINDOWS=$windows in_guest_start dpu
      in_guest_rdma_use "\"nvme+rdma://$ROCE:4420/$ARRAY_NQN/$nsid\"" \
        "host_iface = \"roce1\", tos = 104, keep_alive = \"60s\", discover = $([[ $nsid == 2 ]] && echo true || echo false)"
      in_guest_rdma_connect tcp 127.0.0.1 4430
      in_guest_fio --rw=randwrite --bs=4k --size=1M --fsync=64
      in_guest_fio --rw=randwrite --bsrange=4k-1M --size=4M
      cmp <(head -c 4M /tmp/disk$nsid) <(dd if=$disk bs=1M count=4 iflag=direct status=none)
      nvme disconnect --nqn=$NQN
      in_guest_forebay dpu get remote copy$nsid --length 1MiB
      cmp copy$nsid <(head -c 1M /tmp/disk$nsid)
      rdma resource show cm_id | grep "src-addr $ROCE_PEER:.*dst-addr $ROCE:4420"
      in_guest_status_is dpu ".volumes[0].device_counters | .connects == 1 and .retries == 0"
      in_guest_apply dpu <<<"[tenants.train]"
      eventually in_guest_rdma_holds dpu "qp=0 cq=0 mr=0 cm_id=0"
      in_guest_stop_all
    done
    rm copy?
    in_guest_no_warnings'
}

test_rdma_and_tcp_paths_stand_in_for_each_other() {
  use_soft_roce
  guest '
    rdma="\"nvme+rdma://$ROCE:4420" tcp="\"nvme+tcp://127.0.0.1:4420"
    in_guest_rdma_serve "$rdma\", $tcp\""
    in_guest_start dpu
    in_guest_rdma_use "$rdma/$NQN/1\", $tcp/$NQN/1\"" "reconnect_delay = \"200ms\""
    in_guest_rdma_paths_are "live, optimized; live, optimized"
    in_guest_rdma_connect tcp 127.0.0.1 4430
    rm -f enough
    until [[ -e enough ]]; do in_guest_fio --rw=randwrite --bsrange=4k-32k --size=2M --iodepth=8 --randseed=$RANDOM; done &
    load=$!
    goes_on() {
      local writes="[.. | .writes? | numbers] | max"
      local before=$(in_guest_forebay dpu status --json | jq "$writes")
      eventually eval "! kill -0 $load || in_guest_status_is dpu \"$writes > $before + 30\""
    }
    goes_on
    in_guest_rdma_serve "$rdma\""
    in_guest_rdma_paths_are "live, optimized; connecting"
    goes_on
    in_guest_rdma_serve "$rdma\", $tcp\""
    in_guest_rdma_paths_are "live, optimized; live, optimized"
    ip link set roce0 down
    in_guest_rdma_paths_are "connecting; live, optimized"
    goes_on
    touch enough
    wait $load
    in_guest_no_warnings'
}

test_rdma_listeners_and_paths_say_what_is_wrong() {
  use_soft_roce
  guest '
    says() { grep "$1" <<<"$2" || fail "\"$1\" is not in: $2"; }
    says "no RDMA device has the address 10.0.2.15" \
      "$(in_guest_rdma_serve "\"nvme+rdma://$ROCE:4420\", \"nvme+rdma://10.0.2.15:4420\"" 2>&1)"
    in_guest_start dpu
    says "cannot listen on nvme+rdma://$ROCE:4420" \
      "$(in_guest_apply dpu <<<"listeners = [\"nvme+rdma://$ROCE:4420\"]" 2>&1 || true)"
    path="\"nvme+rdma://$ROCE:4421/$NQN/1\""
    says "nothing listens there" "$(in_guest_rdma_use "$path" "" 2>&1 || true)"
    says "no interface absent0" "$(in_guest_rdma_use "$path" "host_iface = \"absent0\"" 2>&1 || true)"
    says "interface absent0" "$(in_guest_rdma_use "${path/rdma/tcp}" "host_iface = \"absent0\"" 2>&1 || true)"
    in_guest_rdma_serve "\"nvme+tcp://127.0.0.1:4421\""
    in_guest_rdma_use "\"nvme+tcp://127.0.0.1:4421/$NQN/1\"" "host_iface = \"lo\", tos = 104"
    says "127.0.0.1%lo:.*tos:0x68" "$(ss --tcp --numeric --tos dport 4421)"'
}

test_long_rdma_survives_bad_peers() {
  use_soft_roce
  guest_cargo_test "--workspace --test rdma" --skip dying_peers
}

test_long_rdma_leaks_nothing_in_a_hundred_rounds() {
  use_soft_roce
  guest_cargo_test "--workspace --test rdma" dying_peers
}
