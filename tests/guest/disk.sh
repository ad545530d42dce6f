# shellcheck shell=dash
# Formats a ublk device that holds old data, uses the file system, and checks it with fsck. Then checks what
# `create` refuses.
modprobe -a crc32c_generic ext4
mkdir -p /mnt /etc
ln -s /proc/mounts /etc/mtab
before=$(kernel_bytes)
device=$(denseram create d --size 256M)
[ "$(figure d attach)" = ublk ] || fail "ublk was not chosen"
empty=$(($(kernel_bytes) - before))
dd if=/dev/vda of="$device" bs=1M count=24 oflag=direct 2>/dev/null
/usr/bin/mkfs.ext4 -q -F "$device"
mount -t ext4 "$device" /mnt
dd if=/dev/vda of=/mnt/data bs=1M skip=100 count=40 conv=fsync 2>/dev/null &
sleep 1
kill -9 "$(figure d worker_pid)"
denseram upgrade d
wait $!
denseram remove d 2>&1 | grep -q 'mounted on /mnt' || fail "remove did not refuse a mounted device"
echo 3 >/proc/sys/vm/drop_caches
[ "$(md5sum </mnt/data)" = "$(dd if=/dev/vda bs=1M skip=100 count=40 2>/dev/null | md5sum)" ] || fail "the file differs"
rm /mnt/data
sync
fstrim /mnt
is_small() { [ $(($(kernel_bytes) - before)) -lt $((empty + (3 << 20))) ]; }
eventually is_small
umount /mnt
/usr/bin/e2fsck -fn "$device"
exec 3<"$device"
denseram remove d 2>&1 3<&- | grep -q 'is open in' || fail "remove did not refuse an open device"
exec 3<&-
denseram remove d

for _ in $(seq "${CYCLES:-20}"); do
    denseram create c --size 1G >/dev/null
    denseram remove c
done
[ "$(ls /dev/ublk*)" = /dev/ublk-control ] && [ -z "$(ls /run/denseram)" ] && [ "$(daemons)" = 0 ] &&
    [ "$(wc -l </proc/sysvipc/shm)" = 1 ] && [ $(($(kernel_bytes) - before)) -lt $((1 << 20)) ] || fail "something leaked"

echo "a device whose use cannot be seen"
denseram create d --size 64M --mount /mnt >/dev/null
echo data >/mnt/file
# shellcheck disable=SC2016
says 'cannot tell' unshare -m sh -c 'mount -t tmpfs none /tmp && mknod /tmp/c c $(tr : " " </sys/class/misc/ublk-control/dev) &&
    mount -t tmpfs none /dev && mv /tmp/c /dev/ublk-control && denseram remove d'
sysctl -qw kernel.io_uring_disabled=2
says 'cannot tell whether d is in use' denseram remove d
sync
echo 3 >/proc/sys/vm/drop_caches
[ "$(cat /mnt/file)" = data ] || fail "the file is gone"
sysctl -qw kernel.io_uring_disabled=0
denseram remove d

refuses() { words=$1 && shift && says "$words" denseram create x --size 64M "$@"; }
sysctl -qw kernel.io_uring_disabled=2
refuses 'io_uring is disabled' --attach ublk
denseram create f --size 64M >/dev/null
[ "$(figure f attach)" = nbd-device ] || fail "the NBD driver was not chosen"
denseram remove f
rmmod nbd
find /lib/modules -name nbd.ko -exec rm {} +
refuses 'io_uring is disabled.*NBD driver is missing' --swap
denseram create f --size 64M >/dev/null
[ "$(figure f attach)" = fuse ] || fail "FUSE was not chosen"
denseram remove f
sysctl -qw kernel.io_uring_disabled=0
refuses 'itself in RAM' --swap --backing /tmp/flash
[ ! -e /tmp/flash ] || fail "a backing file was left"
rmmod ublk_drv
mv /lib/modules /lib/gone
refuses 'ublk driver is missing' --swap
[ -z "$(ls /run/denseram)" ] || fail "something is left"
clean_kernel_log
