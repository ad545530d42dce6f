# shellcheck shell=dash
# mkswap and swapon on a device that was not created as swap.
modprobe -a crc32c_generic ext4
is_swap() { [ -n "$(swap_used "$1")" ]; }
is_no_swap() { ! is_swap "$1"; }
locked_kib() { awk '/^VmLck/ { print $2 }' "/proc/$(figure b worker_pid)/status"; }
boost() { [ "$(sysctl -n vm.watermark_boost_factor)" = "$1" ]; }
usual_boost=$(sysctl -n vm.watermark_boost_factor)
BAN=/run/systemd/sleep.conf.d/zz-denseram-b.conf

echo "a header alone changes nothing on the machine"
device=$(denseram create b --size 640M --algorithm lz4)
mkswap "$device" >/dev/null
[ "$(locked_kib)" -gt 0 ] || fail "the worker is not locked when mkswap returns"
boost "$usual_boost" || fail "a setting was changed"

echo "swap that is turned on is protected at once"
swapon "$device"
if lacks btf; then
    eventually sh -c "dmesg | grep -q 'turned on again with discard'"
fi
heap text 260 fill verify >/dev/null
no_kills b
boost 0 && [ -e $BAN ] || fail "the machine is not prepared"
lacks btf || [ "$(figure b free_slots)" = probe ] || fail "there is no probe"
dmesg -n 1
killed heap random 2000 fill
is_freed() { [ "$(figure b memory_bytes)" -lt $((64 << 20)) ]; }
eventually is_freed
checked b

echo "and is a plain disk again once the header is gone"
swapoff "$device"
eventually boost "$usual_boost"
eventually test ! -e $BAN
dd if=/dev/zero of="$device" bs=64k count=1 conv=fsync 2>/dev/null
[ "$(locked_kib)" = 0 ] || fail "the worker is still locked"
denseram remove b

echo "swap that cannot be protected is turned off"
# turned_off NAME AREA WORDS: turns on swap on AREA, and checks that the device NAME turns the swap off again
# and logs WORDS.
turned_off() {
    mkswap "$2" >/dev/null
    swapon "$2"
    eventually is_no_swap "$2"
    eventually grep -q "was turned off: .*$3" "/run/denseram/$1.log"
    denseram remove "$1"
}
turned_off f "$(denseram create f --size 64M --attach fuse)" 'only a bare device'
turned_off l "$(denseram create l --size 64M --limit 9M)" 'leaves no room'
mkdir -p /mnt /etc
disk=$(denseram create g --size 64M --backing /tmp/flash --backing-size 8M 2>/dev/null)
rm /tmp/flash
turned_off g "$disk" 'backing store is no longer at'
denseram create m --mount /mnt >/dev/null
dd if=/dev/zero of=/mnt/file bs=1M count=4 2>/dev/null
turned_off m /mnt/file 'only a bare device'
nothing_is_left
clean_kernel_log
