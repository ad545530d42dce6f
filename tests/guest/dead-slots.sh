# shellcheck shell=dash
# The device drops the pages of freed swap slots, and never drops a page that is in use.
device=$(denseram create s --size 640M --swap)
empty=$(figure s memory_bytes)
heap /dev/vda 300 fill say:/tmp/full await:/tmp/thin thin say:/tmp/thinned await:/tmp/go verify &
eventually test -e /tmp/full
full=$(figure s memory_bytes)
touch /tmp/thin
eventually test -e /tmp/thinned
began=$(centiseconds)
is_swept() {
    [ $(($(figure s data_bytes) * 10)) -le $(($(swap_used "$device") * 11)) ] &&
        [ $(($(figure s memory_bytes) - empty)) -le $(((full - empty) / 4)) ]
}
eventually is_swept
echo "measured: swept after $(($(centiseconds) - began))0 ms: $(figure s data_bytes) bytes held for $(swap_used "$device") in use"
# The next program can use the RAM that the freed slots gave back.
heap /dev/vda 240 fill verify
touch /tmp/go
wait $!
denseram set s --algorithm lz4

echo "slots that are reused at once, with a second device at the same priority"
mkswap /dev/vdb >/dev/null
/usr/bin/swapon -p 100 /dev/vdb
heap text 210 fill churn:4 verify
[ "$(awk '{ print $7 }' /sys/block/vdb/stat)" -gt 10000 ] || fail "the second device was hardly used"

echo "swapoff and swapon in the other order"
swapoff "$device"
swapoff /dev/vdb
/usr/bin/swapon -p 100 /dev/vdb
# Our device is not swap now, and /dev/vdb has taken over its swap type (the kernel's number for a swap area).
# Slots that are freed on /dev/vdb must not drop the data on our device.
dd if=/dev/vda of="$device" bs=1M seek=1 count=16 oflag=direct 2>/dev/null
heap text 200 fill
sleep 1
[ "$(dd if="$device" bs=1M skip=1 count=16 iflag=direct 2>/dev/null | md5sum)" = "$(head -c 16777216 /dev/vda | md5sum)" ] ||
    fail "another device's frees dropped our pages"
/usr/bin/swapon -p 100 "$device"
heap text 210 fill churn:4 verify
# Without BTF or symbol addresses, the probe knows our device only by its old swap type, and so cannot
# recognize the device again.
if lacks btf || lacks addresses; then
    denseram status s | grep -q 'warning.*probe is off' || fail "status does not tell"
    swapoff /dev/vdb
    denseram remove s
    device=$(denseram create s --size 640M --swap --algorithm lz4)
else
    swapoff /dev/vdb
fi
[ "$(figure s free_slots)" = probe ] || fail "the probe is not in use"

echo "zswap in front"
echo 1 >"$ZSWAP"
echo 5 >/sys/module/zswap/parameters/max_pool_percent
heap text 220 fill churn:4 verify
grep -q '^zswpwb [1-9]' /proc/vmstat || fail "zswap wrote nothing back"
echo 0 >"$ZSWAP"

echo "huge pages"
echo always | tee /sys/kernel/mm/transparent_hugepage/defrag >/sys/kernel/mm/transparent_hugepage/enabled
heap text 220 huge fill churn:4 verify
is_empty() { [ "$(figure s data_bytes)" -le $(($(swap_used "$device") + (2 << 20))) ]; }
eventually is_empty
grep -q '^thp_fault_alloc [1-9]' /proc/vmstat || fail "no huge page was used"
grep -qE '^thp_swpout(_fallback)? [1-9]' /proc/vmstat || fail "no huge page was swapped out"
echo never >/sys/kernel/mm/transparent_hugepage/enabled
no_kills s
denseram remove s

echo "a hook that never fires"
mount -t debugfs none /sys/kernel/debug
echo 0 >/sys/kernel/debug/kprobes/enabled
denseram create s --size 1280M --swap --algorithm lz4 2>&1 | grep 'warning.*fails its self-test' || fail "create does not warn"
[ "$(figure s free_slots)" = discard ] && denseram status s | grep -q 'warning.*probe is off' || fail "status does not tell"
[ "$(meminfo SwapTotal)" -le $((2 * $(meminfo MemTotal))) ] || fail "the swap area is too large for RAM"
heap text 250 fill verify
is_discarded() { [ "$(figure s data_bytes)" -lt $((48 << 20)) ]; }
eventually is_discarded
no_kills s
denseram remove s
echo 1 >/sys/kernel/debug/kprobes/enabled

# This case is last, because lockdown cannot be undone and blocks access to debugfs.
echo "lockdown in integrity mode"
mount -t securityfs none /sys/kernel/security
echo integrity >/sys/kernel/security/lockdown
denseram create s --size 64M --swap >/dev/null
[ "$(figure s free_slots)" = probe ] || fail "the probe is not in use"
clean_kernel_log
