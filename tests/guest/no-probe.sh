# shellcheck shell=dash
# Without the probe, the pages of a killed program must not keep the machine's RAM.
mount -t debugfs none /sys/kernel/debug
echo 0 >/sys/kernel/debug/kprobes/enabled
denseram create s --swap --size 640M >/dev/null 2>&1
[ "$(figure s free_slots)" = discard ] || fail "there is a probe"
heap text 20 fill say:/tmp/small await:/tmp/go verify >/dev/null &
eventually test -e /tmp/small
dmesg -n 1
killed heap random 2000 fill
is_discarded() { [ "$(figure s memory_bytes)" -lt $((64 << 20)) ]; }
eventually is_discarded

# Churn frees scattered slots, whose dead pages no discard reaches.
heap text 260 fill churn:10 verify
touch /tmp/go
wait $!
echo "measured: $(figure s data_bytes) bytes held after $(figure s oom_kills) kills"
clean_kernel_log
