# shellcheck shell=dash
# The kernel can hibernate only while swap is paused, whichever processes die. A pause loses no page.
is_forbidden() { ! grep -q disk /sys/power/state; }
area() { awk -v device="$device" '$1 == device { print $3, $5 }' /proc/swaps; }
device=$(denseram create s --swap --size 96M --priority 7 --algorithm lz4)
before=$(area)
goes_on() {
    [ "$(area)" = "$before" ] || fail "the swap area is now: $(area)"
    is_forbidden || fail "the kernel may hibernate"
}
mount_cgroups
mkdir "$CGROUPS"/small
echo 12M >"$CGROUPS"/small/memory.max
inside small heap text 24 fill say:/tmp/full await:/tmp/go verify >/dev/null &
eventually test -e /tmp/full

says 'no disk has swap' denseram sleep pause-swap
goes_on
mkswap /dev/vdb >/dev/null
swapon /dev/vdb

echo "the standby alone keeps the ban"
standby=$(figure s standby_pid) keeper=$(figure s keeper_pid)
kill -STOP "$standby"
kill -9 "$keeper"
sleep 0.2
goes_on
kill -CONT "$standby"
eventually replaced s standby_pid "$standby"

echo "a keeper that does not lift the ban undoes the pause"
keeper=$(figure s keeper_pid)
kill -STOP "$keeper"
says 'the kernel refuses' denseram sleep pause-swap
kill -CONT "$keeper"
goes_on

echo "a pause outlasts a crash and an upgrade"
denseram sleep pause-swap
[ -z "$(area)" ] && [ "$(figure s data_bytes)" = 0 ] || fail "the device still holds swap"
denseram status s | grep -q resume-swap || fail "status does not say that swap is off"
kill_and_wait s keeper_pid
denseram upgrade s
denseram recover s
[ -z "$(area)" ] && ! is_forbidden || fail "the pause has ended by itself"
denseram sleep resume-swap
denseram sleep resume-swap
goes_on
touch /tmp/go
wait $! || fail "the heap ended with status $?"
[ "$(figure s free_slots)" = probe ] || fail "the probe is off"
no_kills s
denseram remove s
! is_forbidden || fail "hibernation stays forbidden"
clean_kernel_log
