# shellcheck shell=dash
# Swap outlives the death of all its processes until the next verb, and that of keeper and worker by itself.
mount_cgroups
denseram create s --size 640M --swap --backing /dev/vdb --backing-size 32M --algorithm lz4 >/dev/null

echo "all of them"
# Only this heap is swapped out, since the verb must be able to run.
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
kill_named denseram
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
nothing_is_left
[ -z "$(find "$CGROUPS" -maxdepth 1 -name 'denseram-*')" ] || fail "a cgroup is left"
clean_kernel_log
