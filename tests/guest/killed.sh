# shellcheck shell=dash
# If all processes of a swap device die, the next denseram command recovers the device. If only the keeper and
# the worker die, the device recovers by itself.
mount_cgroups
denseram create s --size 640M --swap --backing /dev/vdb --backing-size 32M --algorithm lz4 >/dev/null

echo "all of them"
# Only this heap is swapped out, because the command that recovers the device must be able to run without
# swap.
mkdir "$CGROUPS"/small
echo 16M >"$CGROUPS"/small/memory.max
inside small heap text 40 fill say:/tmp/small await:/tmp/go verify >/dev/null &
eventually test -e /tmp/small
denseram writeback s --all 2>/dev/null
# shellcheck disable=SC2046
kill_together $(processes_of s)
is_listed_as_dead() { denseram list 2>&1 | xargs | grep -q 'its data waits in RAM.* s lz4 640M .*SWAP'; }
eventually is_listed_as_dead
touch /tmp/go
denseram set s --limit 150M
wait $!
lacks btf || [ "$(figure s free_slots)" = probe ] || fail "the probe is off"

echo "keeper and worker under load: by their ids, by their name, and with their cgroup"
heap text 230 fill say:/tmp/full until:/tmp/stop verify >/dev/null &
heap=$!
eventually test -e /tmp/full
kill_both s
eventually is_whole s
worker=$(figure s worker_pid)
for _ in $(seq 10); do kill_named denseram; done
eventually replaced s worker_pid "$worker"
eventually is_whole s
worker=$(figure s worker_pid)
echo 1 >"$CGROUPS$(figure s cgroup)/cgroup.kill"
eventually replaced s worker_pid "$worker"
eventually is_whole s
is_beside_keeper() { [ "$(cat "/proc/$(figure s worker_pid)/cgroup")" = "0::$(figure s cgroup)" ]; }
eventually is_beside_keeper
touch /tmp/stop
wait $heap
checked s
no_kills s
denseram remove s
clean_kernel_log

echo "all of them, and the backing store is gone"
denseram create s --size 64M --swap --backing /dev/vdb --backing-size 32M --algorithm lz4 >/dev/null
rm /tmp/small /tmp/go
inside small heap text 30 fill say:/tmp/small await:/tmp/go verify >/dev/null &
eventually test -e /tmp/small
# shellcheck disable=SC2046
kill_together $(processes_of s)
mv /dev/vdb /dev/away
denseram recover s
touch /tmp/go
wait $!

echo "all of them, and it cannot be served again"
rm /tmp/small
inside small heap text 30 fill say:/tmp/small await:/tmp/never >/dev/null &
eventually test -e /tmp/small
eventually is_whole s
# shellcheck disable=SC2046
kill_together $(processes_of s)
ipcrm -m "$(sed -n 's/.*"region": *\([0-9]*\).*/\1/p' /run/denseram/s.json)"
says 'and its data with them' denseram recover s
kill -9 $!
denseram remove s
[ "$(wc -l </proc/swaps)" = 1 ] || fail "its swap is still on"
dmesg -c | grep -v 'Read-error on swap' >/tmp/log
! grep -E 'BUG:|WARNING:|Oops|blocked for more' /tmp/log || fail "the kernel complained"
nothing_is_left
[ -z "$(find "$CGROUPS" -maxdepth 1 -name 'denseram-*')" ] || fail "a cgroup is left"
