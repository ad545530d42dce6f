# shellcheck shell=dash
# A short scenario that every kernel must pass: killed workers on FUSE, swap, freed slots, crashes, a lost
# socket, an upgrade, a program that takes all memory, and a removal.
disk=$(denseram create f --size 16M --attach fuse)
scribble "$disk" 7 /tmp/scribbled &
for _ in 1 2 3 4; do kill_and_wait f worker_pid; done
kill_both f
denseram upgrade f
kill_and_wait f worker_pid
touch /tmp/scribbled
wait $! || fail "a request to FUSE failed or was lost"
denseram remove f

sysctls() { cat /proc/sys/vm/watermark_* /proc/sys/vm/min_free_kbytes /proc/sys/vm/percpu_pagelist_* "$ZSWAP"; }
echo 1 >"$ZSWAP"
before=$(sysctls)
device=$(denseram create s --size 1G --swap 2>/tmp/said) || fail "$(cat /tmp/said)"
echo "measured: Linux $(uname -rm), $(figure s attach), $(nproc) processors, without: ${WITHOUT:-}"
[ "$(figure s attach) $(figure s free_slots)" = "$ROUTE probe" ] || fail "the route or the probe is another: $(cat /tmp/said)"

[ "$(sysctl -n vm.watermark_boost_factor)" = 0 ] || fail "the watermarks can be boosted"
[ "$(cat "$ZSWAP")" = N ] || fail "zswap is on"
page_lists_fit

# However many requests wait in the I/O scheduler, the driver must get only a few at once.
mount -t debugfs none /sys/kernel/debug
depth=$(sed -n 's/^depth=//p' "/sys/kernel/debug/block/${device#/dev/}/hctx0/tags" | head -n 1)
echo "measured: $(cat "/sys/block/${device#/dev/}/queue/scheduler") over $depth tags"
[ "$depth" -lt 8 ] || fail "the driver's queue has grown"
denseram doctor | grep -q "swap route  *$ROUTE" || fail "doctor names another route"

heap /dev/vda 240 fill say:/tmp/full until:/tmp/thin thin say:/tmp/thinned await:/tmp/go verify &
eventually test -e /tmp/full
kill_and_wait s worker_pid
[ "$ROUTE" = ublk ] || cut_socket s
kill_and_wait s keeper_pid
kill_both s
denseram upgrade s
touch /tmp/thin
eventually test -e /tmp/thinned
is_swept() { [ $(($(figure s data_bytes) * 100)) -le $(($(swap_used "$device") * 115)) ]; }
eventually is_swept
echo "measured: $(figure s data_bytes) bytes held for $(swap_used "$device") in use"
# Reading the page of a freed slot must fail. Reading the other pages does no harm.
dd if="$device" of=/dev/null bs=1M count=200 iflag=direct 2>/dev/null && fail "swept pages can be read"
touch /tmp/go
wait $!
no_kills s

dmesg -n 1
killed heap random 2000 fill
heap text 220 fill verify
checked s
denseram remove s
[ ! -e "$device" ] && [ "$(sysctls)" = "$before" ] || fail "something is left"
nothing_is_left
clean_kernel_log
