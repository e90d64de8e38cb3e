# Linux's nvme-tcp as the host of a tenant with a small quota.

limit_to() {
  apply <<END
listeners = ["nvme+tcp://$FIRST:4420"]
[tenants.train]
hosts = ["$HOST_NQN"]
limit = { bandwidth = "$1" }
[volumes.corpus]
tenant = "train"
nsid = 1
size = "64MiB"
backend = "ram:"
key = "file:volume.key"
END
}

# At the lowered limit, what fio has queued by then would take over two minutes.
test_a_small_quota_and_a_lowered_one_time_nothing_out() {
  limit_to 8MiB/s
  guest 'in_guest_connect
    equal "the largest transfer" "$(nvme id-ctrl $controller -o json | jq .mdts)" 5
    blkdiscard $disk
    mkfs.ext4 -q -O ^has_journal $disk'
  local before load first
  before=$(writes) first=$(guest 'cat /sys/class/nvme/*/cntlid')
  load=$(guest_start 'in_guest_find
    fio --name=flood --filename=$disk --direct=1 --ioengine=libaio --iodepth=256 --rw=write --bs=128k \
      --size=64M --loops=1000 --output=fio.log &
    eventually test -e /jobs/enough
    kill -INT $!
    wait $! || true
    grep "err= 0" fio.log')
  eventually has_written $((before + 50))
  limit_to 128KiB/s
  eventually status_is "[.tenants[].controllers[] | select(.id != $first) | .io_queues] == [1]"
  # All that the host sent as soon as it was back, and some more.
  before=$(writes)
  eventually has_written $((before + 140))
  limit_to 1GB/s
  finish_load
  guest 'in_guest_find
    equal "the largest transfer" "$(nvme id-ctrl $controller -o json | jq .mdts)" 1
    ! dmesg | grep -iE "nvme.*(timeout|disabling ANA)" || fail "the host has suffered"'
}
