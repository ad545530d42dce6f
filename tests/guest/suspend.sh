# shellcheck shell=dash
# A suspend freezes the worker along with the programs that wait for the worker. Each attempt to suspend must
# either resume or give up cleanly.
denseram create s --size 640M --swap --algorithm lz4 >/dev/null
heap text 240 fill say:/tmp/full until:/tmp/stop verify &
eventually test -e /tmp/full
resumed=0 cycles=0
# Most attempts to suspend give up under this load, so more attempts may be needed.
while [ "$cycles" -lt 20 ] || { [ "$resumed" = 0 ] && [ "$cycles" -lt 100 ]; }; do
    cycles=$((cycles + 1))
    if freeze_once; then resumed=$((resumed + 1)); fi
    sleep 0.1
done
echo "measured: $resumed of $cycles cycles resumed under load, and the others gave up"
[ "$resumed" -gt 0 ] || fail "the machine never suspended under load"
touch /tmp/stop
wait $!
sleep 1
freeze_once 20000 || fail "an idle machine cannot suspend"
[ "$(figure s restarts)" = 0 ] || fail "the worker did not survive"
no_kills s
clean_kernel_log
