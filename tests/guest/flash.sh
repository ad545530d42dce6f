# shellcheck shell=dash
# Swap spills to a slow disk, so that no program is killed. The worker is killed in the middle of a
# write-back.
denseram create s --size 1G --swap --backing /dev/vdb --force >/dev/null
denseram create t --size 1G --backing /dev/vdb --force 2>&1 | grep -q 'in use' || fail "a disk in use was not refused"
heap random 300 fill verify &
is_spilling() { [ "$(figure s backing_written_bytes)" -gt $((30 << 20)) ]; }
eventually is_spilling
kill -9 "$(figure s worker_pid)"
wait $!
report_restarts
no_kills s
written=$(figure s backing_written_today_bytes)
echo "measured: $((written >> 20)) MiB written to flash"
denseram remove s

denseram create s --size 1G --backing /dev/vdb >/dev/null
[ "$(figure s backing_written_today_bytes)" -ge "$written" ] || fail "the ledger was forgotten"
denseram remove s
clean_kernel_log
