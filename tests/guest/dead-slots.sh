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
no_kills s
denseram remove s

# This case is last, because lockdown cannot be undone.
echo "lockdown in integrity mode"
mount -t securityfs none /sys/kernel/security
echo integrity >/sys/kernel/security/lockdown
denseram create s --size 64M --swap >/dev/null
[ "$(figure s free_slots)" = probe ] || fail "the probe is not in use"
clean_kernel_log
