# shellcheck shell=dash
# A heap that fits is not killed, although reclaim can free nothing in the machine's largest zone.
# With FAULTS=yes, restarts, an upgrade and a hog follow in that state.
denseram create s --size 448M --swap >/dev/null
# normal FIELD: prints that field of /proc/zoneinfo for the highest zone, Normal, in MiB.
normal() { awk -v field="$1" '$3 == "zone" { zone = $4 } zone == "Normal" && $(NF - 1) == field { print int($NF / 256); exit }' /proc/zoneinfo; }
[ "$(normal managed)" -gt $(($(meminfo MemTotal) >> 21)) ] || fail "the highest zone has only $(normal managed) MiB"
# The kernel gives out the highest zone first.
heap random "$(normal free)" fill lock say:/tmp/locked await:/tmp/done >/dev/null &
locked=$!
echo -1000 >"/proc/$locked/oom_score_adj"
eventually test -e /tmp/locked
heap /dev/vda 150 fill >/dev/null
no_kills s
clean_kernel_log
[ "${FAULTS:-}" ] || exit 0

heap /dev/vda 150 fill say:/tmp/filled until:/tmp/stop verify >/dev/null &
load=$!
eventually test -e /tmp/filled
kill_and_wait s worker_pid
kill_and_wait s keeper_pid
denseram upgrade s >/dev/null
kill_and_wait s worker_pid
touch /tmp/stop
wait "$load" || fail "the heap ended with status $?"
no_kills s
report_restarts

dmesg -n 1
killed heap random 600 fill
heap /dev/vda 150 fill verify >/dev/null
touch /tmp/done
wait "$locked"
clean_kernel_log
