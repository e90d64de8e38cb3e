# Key Value namespaces, with nvme-cli on Linux's generic device.

# Usage: in_guest_on_key OPCODE KEY FLAG...    The key is a number of four bytes.
in_guest_on_key() {
  nvme io-passthru "$device" --namespace-id=2 --opcode="$1" --cdw2="$2" --cdw11=4 "${@:3}"
}

# Usage: in_guest_gets_status STATUS OPCODE KEY FLAG...
in_guest_gets_status() {
  if in_guest_on_key "${@:2}" >said 2>&1; then fail "the command $2 has succeeded"; fi
  grep -i "0x40$1" said || fail "$(<said)"
}

# Sets `device` to the $1 of this NSID. Linux numbers namespaces in the order in which it happens to find them.
in_guest_find_namespace() {
  for device in /dev/"$1"*n[12]; do
    [[ $(nvme get-ns-id "$device" 2>/dev/null) != *:"$2" ]] || return 0
  done
  return 1
}

# All five commands, with a value of $1 bytes.
in_guest_use_values() {
  eventually in_guest_find_namespace ng 2
  local store=(1 7 --cdw10="$1" --data-len="$1" --write --input-file=value)
  head -c "$1" /dev/urandom >value
  in_guest_gets_status 87 0x14 7
  in_guest_on_key "${store[@]}"
  in_guest_gets_status 89 "${store[@]}" --cdw11=0x204
  in_guest_on_key 0x14 7
  in_guest_on_key 2 7 --cdw10="$1" --data-len="$1" --read --raw-binary 2>said | cmp - value
  grep -i "$(printf 'result: 0x%08x' "$1")" said
  cmp <(in_guest_on_key 6 7 --cdw10=12 --data-len=12 --read --raw-binary) <(printf '\1\0\0\0\4\0\7\0\0\0\0\0')
  in_guest_on_key 0x10 7
  in_guest_gets_status 87 2 7 --cdw10=4 --data-len=4 --read
}

# The host is connected before its tenant has such a namespace.
test_nvme_cli_drives_the_key_value_commands_beside_a_disk() {
  serve
  guest 'in_guest_connect --data-digest'
  serve "" "" '[volumes.values]
tenant = "train"
nsid = 2
kind = "objects"
size = "32MiB"
backend = "file:values.img"
key = "file:volume.key"'
  guest 'in_guest_use_values 1
    nvme disconnect --nqn=$NQN
    dmesg --clear
    in_guest_fabrics connect --traddr=$FIRST --nqn=$NQN --data-digest
    in_guest_use_values 16777216
    eventually in_guest_find_namespace nvme 1
    dd if=value of=$device bs=4M count=1 oflag=direct status=none
    cmp -n 4M value <(dd if=$device bs=4M count=1 iflag=direct status=none)
    in_guest_no_warnings'
}

test_rdma_carries_the_key_value_commands() {
  use_soft_roce
  guest 'in_guest_start storage
    in_guest_apply storage <<END
listeners = ["nvme+rdma://$ROCE:4420"]
tenants.train.hosts = ["$HOST_NQN"]
volumes.values = { tenant = "train", nsid = 2, kind = "cache", size = "8MiB", backend = "ram:", cipher = "none" }
END
    nvme connect --transport=rdma --traddr=$ROCE --trsvcid=4420 --nqn=$NQN --hostnqn=$HOST_NQN --hostid=$HOST_ID
    in_guest_use_values 1000000'
}
