# shellcheck shell=dash
# A swap device holds a heap that is larger than RAM, reports its memory correctly, sleeps when idle, and is
# removed cleanly.
before=$(kernel_bytes)
# The device must adapt if vm.min_free_kbytes is lowered after its start. The lowest value is the kernel's
# default, or the 1 MiB per processor that the lists of free pages need.
min_free=$(sysctl -n vm.min_free_kbytes) for_lists=$((1024 * $(nproc)))
[ "$ROUTE" != ublk ] || sysctl -qw vm.min_free_kbytes=16384
device=$(denseram create s --size 448M --swap --priority 7)
[ "$ROUTE" != ublk ] || sysctl -qw "vm.min_free_kbytes=$((min_free > for_lists ? min_free : for_lists))"
page_lists_fit
grep -q "^$device .*[[:space:]]7$" /proc/swaps || fail "swap is not on with priority 7"
[ "$(figure s free_slots)" = probe ] || fail "the probe is not in use"
[ "$(cat /sys/power/disk)" = '[disabled]' ] || fail "the kernel may still hibernate"
[ "$(figure s attach)" = "$ROUTE" ] || fail "$ROUTE was not chosen"
[ "$ROUTE" != ublk ] || [ "$(figure s threads)" = "$(nproc)" ] || fail "there is not one queue for each processor"
worker=$(figure s worker_pid)

claimed=$(figure s memory_bytes) counted=$(($(kernel_bytes) - before))
[ $((claimed * 10)) -gt $((counted * 9)) ] && [ $((claimed * 10)) -lt $((counted * 11)) ] ||
    fail "status says $claimed bytes, the kernel $counted"
[ "$(daemons)" = 4 ] || fail "there is not one each of keeper, worker, standby and supplier"

# Serving requests must cause no page faults on the I/O threads, and must not change the worker's memory
# mappings.
faults() { thread_stat "$worker" "$SERVER" blocking-io >/tmp/stat && awk '{ sum += $10 + $12 } END { print sum }' /tmp/stat; }
mappings() { md5sum <"/proc/$worker/maps"; }
heap text 200 fill
faults=$(faults) mappings=$(mappings)
heap /dev/vda 300 fill verify
heap /dev/vda 180 fill say:/tmp/filled await:/tmp/compacted verify &
eventually test -e /tmp/filled
TERM=dumb denseram compact s
touch /tmp/compacted
wait $!
no_kills s
checked s
[ "$(figure s dictionaries)" -gt 0 ] || fail "no dictionary was trained"
[ "$(mappings)" = "$mappings" ] || fail "the worker's address space changed"
faults=$(($(faults) - faults))
echo "measured: $faults page faults on the I/O threads"
# The kernel may move even locked pages, and a thread that meets one counts a fault.
[ "$faults" -lt 100 ] || fail "serving made the I/O threads fault"

denseram remove s
[ ! -e "$device" ] && [ -z "$(ls /run/denseram)" ] && [ "$(wc -l </proc/sysvipc/shm)" = 1 ] || fail "something is left"

boost=$(sysctl -n vm.watermark_boost_factor)
denseram create idle --size 64M --swap >/dev/null
threads="/proc/$(figure idle worker_pid)/task/*/status /proc/$(figure idle keeper_pid)/status"
threads="$threads /proc/$(named dense-supplier)/task/*/status"
# shellcheck disable=SC2086
wakes() { awk '/ctxt_switches/ { sum += $2 } END { print sum }' $threads; }
is_asleep() { wakes=$(wakes) && sleep 3 && [ "$(wakes)" = "$wakes" ]; }
eventually is_asleep

denseram create later --size 64M --swap >/dev/null
denseram remove idle
[ "$(sysctl -n vm.watermark_boost_factor)" = 0 ] || fail "the boost is on while there is swap"
sysctl -qw vm.percpu_pagelist_high_fraction=77
denseram remove later
[ "$(sysctl -n vm.percpu_pagelist_high_fraction)" = 77 ] || fail "someone else's setting was undone"
[ "$boost" != 0 ] && [ "$(sysctl -n vm.watermark_boost_factor)" = "$boost" ] || fail "the boost was not restored"
clean_kernel_log
