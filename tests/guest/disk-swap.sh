# shellcheck shell=dash
# With the default size, no program is killed while swap on a disk has room.
mkswap /dev/vdb >/dev/null
area_bytes() { awk -v device="$device" '$1 == device { printf "%.0f\n", $3 * 1024 }' /proc/swaps; }
fits_uncompressed() { [ "$(area_bytes)" -le $(($(meminfo MemTotal) / 2)) ] 2>/dev/null; }

echo "the disk comes second"
device=$(denseram create s --swap)
[ "$(area_bytes)" -gt $(($(meminfo MemTotal) * 39 / 10)) ] || fail "swap is small with no cause"
[ -e /run/systemd/sleep.conf.d/zz-denseram-s.conf ] || fail "systemd may hibernate into it"
# Hide the device's record, so that the first attempt to shrink the swap area does nothing.
mv /run/denseram/s.json /tmp/record
swapon /dev/vdb
sleep 2
mv /tmp/record /run/denseram/s.json
eventually fits_uncompressed
heap random 260 fill verify >/dev/null
[ "$(figure s free_slots)" = probe ] || fail "the probe is off"
no_kills s
denseram remove s
[ -z "$(ls /run/systemd/sleep.conf.d)" ] || fail "hibernation stays forbidden"

echo "the disk comes first, and there is a limit"
denseram estimate --pid $$ | grep -q 'Beside the swap on /dev/vdb' || fail "estimate promises the room of a machine without that disk"
device=$(denseram create s --swap --limit 40M 2>/tmp/said)
grep -q 'so that /dev/vdb takes over in time' /tmp/said || fail "create does not say why swap is small"
heap random 220 fill >/dev/null
no_kills s
denseram remove s

denseram create s --swap --size 200% 2>&1 | grep -q 'killed while /dev/vdb has room' || fail "a chosen size gets no warning"
denseram remove s

echo "there is no other swap, and no way to start the OOM killer"
swapoff /dev/vdb
mount -o bind /proc/sysrq-trigger /proc/sysrq-trigger
mount -o remount,bind,ro /proc/sysrq-trigger
device=$(denseram create s --swap --size 200% --algorithm lz4 2>/dev/null)
fits_uncompressed || fail "the swap area is too large"
dmesg -n 1
killed heap random 600 fill
clean_kernel_log
