# The amd64 package under its own systemd unit. FOREBAY_PACKAGES names the folder that cross/build filled.
#
# systemd runs in a box: namespaces of its own, and an overlay of the guest's root that goes with the test.

use_packages() {
  [[ ${FOREBAY_PACKAGES:-} ]] || skip_test "it needs the packages: tests/run package guest"
  [[ -e $work/jobs/packages ]] && return
  mkdir "$work/jobs/packages"
  cp "$FOREBAY_PACKAGES"/*_amd64.deb "$work/jobs/packages/"
}

in_guest_start_systemd() {
  modprobe overlay
  mkdir -p /tmp/systemd/{upper,work,root}
  mountpoint -q /sys/fs/cgroup || mount -t cgroup2 cgroup /sys/fs/cgroup
  local group
  group=$(mktemp -d /sys/fs/cgroup/box.XXXXXX)
  cat >/tmp/systemd/boot <<'END'
cd /tmp/systemd
mount -t overlay -o lowerdir=/,upperdir=upper,workdir=work overlay root
cd root
mount -t proc proc proc
mount -t sysfs -o ro sys sys
mount -t cgroup2 cgroup sys/fs/cgroup
mount --rbind /dev dev
mount --bind /jobs jobs
pivot_root . mnt
umount -l /mnt
# Of the early boot only the journal, since the rest would set up the guest's kernel.
rm -rf /{etc,usr/lib}/systemd/system/{sysinit,local-fs,sockets,timers}.target.wants
echo ReadKMsg=no >>etc/systemd/journald.conf
systemd-machine-id-setup
container=test exec /usr/lib/systemd/systemd --unit=basic.target --show-status=no
END
  (
    echo $BASHPID >"$group/cgroup.procs"
    exec unshare --pid --mount --cgroup --uts --fork bash -e /tmp/systemd/boot
  ) &
  eventually grep -q . "/proc/$!/task/$!/children"
  tr -d ' ' <"/proc/$!/task/$!/children" >/tmp/systemd/pid
  eventually in_guest_box systemctl --quiet is-active basic.target 2>/dev/null
  in_guest_box systemctl start systemd-journald
}

in_guest_stop_systemd() {
  [[ -e /tmp/systemd/pid ]] || return 0
  local pid
  pid=$(</tmp/systemd/pid)
  in_guest_thaw
  kill -9 "$pid" || true
  eventually test ! -e "/proc/$pid/fd/0"
  rm -rf /tmp/systemd
}

in_guest_thaw() {
  [[ ! -e /tmp/freezer/stuck ]] || echo THAWED >/tmp/freezer/stuck/freezer.state
}

in_guest_box() {
  nsenter --all --target "$(</tmp/systemd/pid)" env FOREBAY_CONTROL=/run/forebay/control.sock "$@"
}

in_guest_unit() {
  in_guest_box systemctl show --value -p "$1" forebay
}

in_guest_unit_is() {
  [[ $(in_guest_unit "$1") == "$2" ]]
}

in_guest_install() {
  in_guest_box sh -c 'dpkg -i /jobs/packages/*.deb'
}

# The service's main process, as the guest numbers it.
in_guest_service_pid() {
  cat /sys/fs/cgroup/box.*/system.slice/forebay.service/cgroup.procs
}

test_package_serves_a_volume_under_its_unit() {
  use_packages
  PATIENCE=900 guest 'PATIENCE=180
    in_guest_start_systemd
    in_guest_install
    equal "a new service" "$(in_guest_unit ActiveState) $(in_guest_unit UnitFileState)" "inactive disabled"
    in_guest_box ldconfig -p | grep libforebay.so.1
    equal "what systemd objects to" "$(in_guest_box systemd-analyze verify --man=no forebay.service 2>&1)" ""
    in_guest_box systemd-analyze security --threshold=25 forebay.service | tail -n 1
    in_guest_box mkdir /etc/systemd/system/forebay.service.d
    printf "[Service]\nWatchdogSec=12\n" | in_guest_box tee /etc/systemd/system/forebay.service.d/test.conf

    # The start returns when the service is ready, so nothing here waits.
    in_guest_box systemctl enable --now forebay
    in_guest_box sh -ec "$(in_guest_box sed -n "s/^#   //p" /usr/share/forebay/example.toml)"
    in_guest_box forebay put corpus /usr/bin/bash
    in_guest_box forebay status --json | jq -e ".volumes[0].engine | contains(\"io_uring\")"
    grep -E "^Max locked memory +unlimited" "/proc/$(in_guest_service_pid)/limits"
    in_guest_box touch /var/tmp/shared
    test -e "/proc/$(in_guest_service_pid)/root/var/tmp/shared"
    grep -E "^CapBnd:\s0+$" "/proc/$(in_guest_service_pid)/status"

    in_guest_box sed "s/^hosts = .*/hosts = [\"$HOST_NQN\"]/" /usr/share/forebay/example.toml | in_guest_box forebay apply -
    ADDRESS=127.0.0.1 in_guest_connect
    check() {
      dd if="$disk" bs=1M count=2 iflag=direct status=none >read
      cmp -n "$(stat -c %s /usr/bin/bash)" read /usr/bin/bash
    }
    check

    # An upgrade restarts the service, and keeps the folder of its socket, what the API changed, and the host.
    before=$(in_guest_service_pid)
    in_guest_box touch /run/forebay/kept
    in_guest_box sh -c "dpkg -i /jobs/packages/forebay_*.deb"
    [[ $(in_guest_service_pid) != "$before" ]] || fail "the upgrade did not restart the service"
    in_guest_box test -e /run/forebay/kept
    check

    # A healthy service feeds the watchdog; one whose reactor is stuck does not, though it answers calls.
    fed=$(in_guest_unit WatchdogTimestampMonotonic)
    eventually eval "! in_guest_unit_is WatchdogTimestampMonotonic $fed"
    equal "the restarts" "$(in_guest_unit NRestarts)" 0
    mkdir -p /tmp/freezer
    mountpoint -q /tmp/freezer || mount -t cgroup -o freezer freezer /tmp/freezer
    mkdir -p /tmp/freezer/stuck
    # Other threads may end while this looks.
    { grep -ls "^reactor" /proc/$(in_guest_service_pid)/task/*/comm || true; } | sed -n 1p | cut -d/ -f5 >/tmp/freezer/stuck/tasks
    echo FROZEN >/tmp/freezer/stuck/freezer.state
    eventually in_guest_unit_is Result watchdog
    in_guest_thaw
    eventually in_guest_unit_is NRestarts 1
    eventually in_guest_unit_is ActiveState active
    in_guest_box journalctl -u forebay | grep "reactor 0 has not turned"
    in_guest_box test -e /run/forebay/kept
    check

    nvme disconnect-all
    in_guest_box dpkg --purge forebay libforebay-dev libforebay1
    equal "the service" "$(in_guest_unit ActiveState)" inactive
    in_guest_box test -s /var/lib/forebay/corpus.img -a -s /etc/forebay/train.key'
}

test_package_serves_the_rdma_link_under_its_unit() {
  use_packages
  guest in_guest_add_roce
  PATIENCE=900 guest 'PATIENCE=180
    ulimit -l unlimited
    in_guest_start_systemd
    in_guest_install
    echo "FOREBAYD_FLAGS=--rdma-link=$ROCE:0" | in_guest_box tee /etc/default/forebay
    in_guest_box systemctl start forebay
    in_guest_box sh -ec "$(in_guest_box sed -n "s/^#   //p" /usr/share/forebay/example.toml)"
    in_guest_box forebay check --cpu --link rdma --path direct
    in_guest_box forebay put corpus /usr/bin/bash
    in_guest_box forebay get corpus - --length "$(stat -c %s /usr/bin/bash)" | cmp - /usr/bin/bash'
}
