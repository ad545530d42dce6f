# shellcheck shell=dash
# Tests for the kernel's NBD driver. The driver must never time out, and must get a new socket if it drops
# one. Requests of any length must work, and removal must restore the driver's device.
modprobe -a crc32c_generic ext4
mkdir -p /mnt /etc
ln -s /proc/mounts /etc/mtab
modprobe nbd
devices=$(ls /sys/block)

echo "a file system, with requests longer and more than the queue was set to"
device=$(denseram create d --size 256M --attach nbd-device --mount /mnt)
echo 4096 >"/sys/block/${device#/dev/}/queue/max_sectors_kb"
echo 128 >"/sys/block/${device#/dev/}/queue/nr_requests"
dd if=/dev/vda of=/mnt/data bs=4M skip=25 count=8 conv=fsync 2>/dev/null &
sleep 1
kill_and_wait d worker_pid
denseram upgrade d
wait $!
[ "$(dd if=/mnt/data bs=4M iflag=direct 2>/dev/null | md5sum)" = "$(dd if=/dev/vda bs=4M skip=25 count=8 2>/dev/null | md5sum)" ] ||
    fail "the file differs"
exec 3<"$device"
denseram remove d 2>&1 3<&- | grep -q 'is open in' || fail "remove did not refuse an open device"
exec 3<&-
umount /mnt
/usr/bin/e2fsck -fn "$device"
denseram remove d

echo "a socket that is given up with a write in flight, while there is no keeper"
device=$(denseram create d --size 64M --attach nbd-device)
worker=$(figure d worker_pid) keeper=$(figure d keeper_pid) standby=$(figure d standby_pid) socket=$(socket_of d)
# The first open looks for partitions.
: <"$device"
kill -STOP "$worker"
dd if=/dev/vda of="$device" bs=256k skip=400 count=4 oflag=direct 2>/dev/null &
sleep 1
kill_together "$keeper" "$standby"
heap text 1 "cut:$worker:$socket" "resume:$worker" >/dev/null
wait $! || fail "the write failed"
dmesg | grep -q 'stuck request.*write@0' || fail "the driver did not send the write again"
[ "$(dd if="$device" bs=1M count=1 iflag=direct 2>/dev/null | md5sum)" = "$(dd if=/dev/vda bs=1M skip=100 count=1 2>/dev/null | md5sum)" ] ||
    fail "the data differs"
denseram remove d

echo "someone else's device under the same number"
device=$(denseram create d --size 64M --attach nbd-device)
cp /run/denseram/d.json /tmp/stale.json
denseram remove d
[ "$(denseram create other --size 64M --attach nbd-device)" = "$device" ] || fail "the number was not used again"
cp /tmp/stale.json /run/denseram/d.json
denseram remove d
dd if="$device" of=/dev/null bs=4k count=1 iflag=direct 2>/dev/null || fail "a stale record ended another device"
denseram remove other
dmesg -c >/dev/null

echo "a worker that is stopped for ${STOP:=8} s, under load"
denseram create s --size 640M --swap --attach nbd-device --algorithm lz4 >/dev/null
worker=$(figure s worker_pid)
echo 0 >/proc/sys/kernel/hung_task_timeout_secs
heap text 230 fill say:/tmp/full until:/tmp/stop verify &
heap=$!
# This `heap` sends the signals. It is locked in RAM, because no other program can run meanwhile.
stop_worker() { heap text 1 await:/tmp/full lock pause:1000 "stop:$worker" "pause:${STOP}000" "resume:$worker"; }
# The driver's timeout passes over a request whose reply has begun, and that may be the only request.
for _ in 1 2 3 4 5; do dmesg | grep -q 'Possible stuck request' || stop_worker; done
touch /tmp/stop
wait $heap
dmesg | grep -q 'Possible stuck request' || fail "no request waited for as long as the driver's timeout"
[ "$(figure s worker_pid)" = "$worker" ] || fail "the worker did not survive"
! dmesg | grep -E 'nbd.*(timed out|failed|shutting down)' || fail "the driver lost a request or its socket"
no_kills s
denseram remove s
[ "$(ls /sys/block)" = "$devices" ] && [ "$(wc -l </proc/sysvipc/shm)" = 1 ] || fail "something is left"
clean_kernel_log
