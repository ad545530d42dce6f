# shellcheck shell=dash
# The probe's hook never fires. Swap must say so, and must return RAM by discard.
mount -t debugfs none /sys/kernel/debug
echo 0 >/sys/kernel/debug/kprobes/enabled
denseram create s --size 1280M --swap --algorithm lz4 2>&1 | grep 'warning.*fails its self-test' || fail "create does not warn"
[ "$(figure s free_slots)" = discard ] && denseram status s | grep -q 'warning.*probe is off' || fail "status does not tell"
[ "$(meminfo SwapTotal)" -le $((2 * $(meminfo MemTotal))) ] || fail "the swap area is too large for RAM"
# Churn frees scattered slots, which no discard reaches until the program ends.
heap text 250 fill churn:4 verify
# Each live page keeps the dead pages of its 2 MiB, which comes to 10 to 35 MiB. Without discard, over 80 MiB stay.
is_discarded() { [ $(($(figure s data_bytes) - $(meminfo SwapTotal) + $(meminfo SwapFree))) -lt $((40 << 20)) ]; }
eventually is_discarded
no_kills s

echo "the pages of a killed program do not keep the machine's RAM"
heap text 20 fill say:/tmp/small await:/tmp/go verify >/dev/null &
eventually test -e /tmp/small
dmesg -n 1
killed heap random 2000 fill
eventually is_discarded
heap text 220 fill
touch /tmp/go
wait $!
clean_kernel_log
