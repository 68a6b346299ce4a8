#!/usr/bin/env bash
# Runs a command, as root, in a virtual machine that has just booted one of Debian's kernels.
#
#   lab/guest.sh [OPTION]... KERNEL COMMAND [ARG...]      KERNEL is 5.10, 6.1 or 6.12
#
#   --block MODULE   the module cannot be loaded, as on a kernel that was built without it
#   --systemd        systemd is process 1, with none of this machine's services enabled
#   --disk           /mnt/disk is an ext4 file system that survives a power cut
#
# The guest sees this machine's files, and its changes to them stay in its own memory. It has no
# network card, and no network module is loaded. It inherits the working directory, PATH, and the
# variables LAB_* and RUST_*.
#
# In the guest, `power-cut` stops the machine at once. It boots again and runs COMMAND again, with
# LAB_BOOT one higher; that starts at 0. The exit status is that of COMMAND.
#
# The processor is emulated, so this needs neither root nor KVM. First run
# `scripts/setup-lab.sh qemu-system linux-KERNEL`.
set -euo pipefail

die() {
    echo "guest.sh: $*" >&2
    exit 125
}

blocked=() systemd=false disk=false
while [[ ${1:-} == --* ]]; do
    case $1 in
    --block) blocked+=("$2") && shift ;;
    --systemd) systemd=true ;;
    --disk) disk=true ;;
    *) die "unknown option $1" ;;
    esac
    shift
done
(($# >= 2)) || die "usage: guest.sh [OPTION]... KERNEL COMMAND [ARG...]"
lab=$(realpath "$(dirname "$0")/../target/lab")
kernel=$lab/linux-$1 qemu=$lab/qemu-system
[[ -d $kernel && -d $qemu ]] || die "run scripts/setup-lab.sh qemu-system linux-$1"
shift

# The guest mounts this directory as /run/job, uncached, so what it writes there survives it.
job=$(mktemp -d)
trap 'rm -rf "$job"' EXIT
mkdir "$job/bin"
export PATH=/run/job/bin:$PATH:/usr/sbin:/sbin

# The initramfs hands over to this script.
cat >"$job/init" <<INIT
/busybox mkdir -p /bin /host /changes /root
/busybox --install -s /bin
set -e
mount -t 9p -o trans=virtio,msize=512000,cache=loose,ro host /host
mount -t tmpfs -o mode=755 changes /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work root /root
cd /root
mount -t proc proc proc
mount -t sysfs sys sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t devtmpfs dev dev
mount -t tmpfs -o mode=755 run run
mkdir -p dev/pts dev/shm run/job run/lock etc/modprobe.d run/systemd/system usr/lib/modules
mount -t devpts devpts dev/pts
mount --move /job run/job
mount --bind "/host$kernel/lib/modules" usr/lib/modules
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin && ln -s fd/1 dev/stdout && ln -s fd/2 dev/stderr
for module in ${blocked[*]}; do echo "install \$module /bin/false"; done >etc/modprobe.d/blocked.conf
ip link set lo up
$systemd || exec switch_root . /bin/bash /run/job/run

rm -f .dockerenv etc/fstab
for dir in etc/systemd/system etc/modules-load.d etc/sysctl.d; do
    [ ! -d \$dir ] || mount -t tmpfs -o mode=755 empty \$dir
done
printf '[Service]\nExecStart=/bin/bash /run/job/run\n' >run/systemd/system/job.service
# It would empty /tmp, where the checkout may be.
ln -s /dev/null run/systemd/system/systemd-tmpfiles-setup.service
exec switch_root . /lib/systemd/systemd --unit=job.service
INIT

# Setting the port's mode waits until all output has left it.
cat >"$job/bin/power-cut" <<'CUT'
#!/bin/sh
echo "${1:-cut}" >/run/job/status
stty -F /dev/ttyS1 -onlcr
echo b >/proc/sysrq-trigger
CUT
chmod +x "$job/bin/power-cut"

write_job() {
    declare -p PATH "${!LAB_@}" "${!RUST_@}"
    echo "export HOME=/root TERM=dumb NO_COLOR=1; cd ${PWD@Q}; stty -F /dev/ttyS1 -onlcr"
    ! $disk || echo "modprobe -a virtio_blk crc32c_generic ext4; mkdir -p /mnt/disk; mount /dev/vda /mnt/disk"
    echo "${*@Q} </dev/null >/dev/ttyS1 2>&1"
    echo 'power-cut $?'
}

# Hardening and self-tests cost much under emulation, and no test depends on them.
faster=(mitigations=off nokaslr norandmaps init_on_alloc=0 hardened_usercopy=off audit=0 lsm=none nowatchdog
    cryptomgr.notests)
options=(
    -accel tcg -cpu 'Nehalem,+rdrand' -smp "${LAB_CPUS:-1}" -m 2048 -nodefaults -nic none -display none
    -L "$qemu/usr/share/qemu" -L "$qemu/usr/share/seabios" -no-reboot
    -serial "file:$job/console" -serial stdio -kernel "$kernel/vmlinux" -initrd "$kernel/initramfs"
    -append "console=ttyS0 quiet panic=-1 random.trust_cpu=on no_timer_check tsc=reliable ${faster[*]}"
    -virtfs 'local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap'
    -virtfs "local,path=$job,mount_tag=job,security_model=none"
)
if $disk; then
    mke2fs -q -t ext4 "$job/disk" 1G >/dev/null
    options+=(-drive "file=$job/disk,format=raw,if=virtio")
fi

libraries=$qemu/usr/lib/x86_64-linux-gnu:$qemu/lib/x86_64-linux-gnu
export LAB_BOOT
for ((LAB_BOOT = 0; ; LAB_BOOT++)); do
    write_job "$@" >"$job/run"
    : >"$job/status"
    PATH=$qemu/usr/bin:$PATH LD_LIBRARY_PATH=$libraries QEMU_MODULE_DIR=${libraries%:*}/qemu \
        timeout --foreground --verbose 1h qemu-system-x86_64 "${options[@]}" </dev/null
    status=$(<"$job/status")
    [[ -n $status ]] || die "the guest crashed: $(tail -n 30 "$job/console")"
    [[ $status == cut ]] || exit "$status"
done
