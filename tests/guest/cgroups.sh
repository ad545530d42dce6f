# shellcheck shell=dash
# A device outlives its creator's cgroup. A cgroup whose pages cannot be swapped out does not stay stuck.
mount_cgroups
own_cgroups() { find "$CGROUPS" -maxdepth 1 -name 'denseram-*' | wc -l; }
mkdir "$CGROUPS"/job
echo 24M >"$CGROUPS"/job/memory.max
disk=$(inside job denseram create d --size 64M 2>/tmp/said)
inside job denseram create s --size 640M --swap --limit 32M >/dev/null 2>>/tmp/said
inside job denseram create n --size 8M --nbd /tmp/n.sock >/dev/null 2>>/tmp/said
[ ! -s /tmp/said ] || fail "create warned: $(cat /tmp/said)"
[ -z "$(cat "$CGROUPS"/job/cgroup.procs)" ] || fail "a process stayed in the creator's cgroup"
[ "$(cat "$CGROUPS"/job/memory.current)" -lt $((1 << 20)) ] || fail "memory stayed charged to the creator"

dd if=/dev/urandom of="$disk" bs=1M count=30 oflag=direct 2>/dev/null
sum=$(md5sum <"$disk")
for name in d s; do
    charged=$(cat "$CGROUPS$(figure $name cgroup)/memory.current")
    ballast=$(denseram status $name --json | sed -n 's/.*"ballast": \([0-9]*\).*/\1/p')
    [ $(((charged + ballast) * 10)) -gt $(($(figure $name memory_bytes) * 9)) ] || fail "$name is charged only $charged bytes"
done
echo 1 >"$CGROUPS"/job/cgroup.freeze
freeze_once 20000 || fail "the creator's frozen cgroup blocks a suspend"
echo 0 >"$CGROUPS"/job/cgroup.freeze
denseram upgrade d
echo 1 >"$CGROUPS"/job/cgroup.kill
[ "$(md5sum <"$disk")" = "$sum" ] || fail "the disk died with its creator"
denseram remove d
kill "$(figure n keeper_pid)"
says 'leaves no room' denseram create x --size 64M --limit 1M
only_swaps_is_left() { [ "$(own_cgroups)" = 1 ]; }
eventually only_swaps_is_left

echo "a supervised device, and one that cannot move"
inside job denseram create f --size 8M --foreground >/tmp/device &
eventually test -s /tmp/device
[ "$(figure f cgroup)" = /job ] || fail "--foreground left its cgroup"
denseram remove f
wait $!
# shellcheck disable=SC2016
inside job unshare -m sh -c 'mount -o remount,bind,ro $0 && denseram create r --size 8M' "$CGROUPS" 2>&1 |
    grep -q "warning: it stays in its creator's cgroup /job" || fail "create does not say what it dies with"
denseram status r | grep -q 'warning.*cgroup /job' || fail "status does not say what it dies with"
denseram remove r

echo "a program at its memory.max, on swap at its limit"
dmesg -n 1
mkdir "$CGROUPS"/hog "$CGROUPS"/bystander
echo 40M >"$CGROUPS"/hog/memory.max
echo 500M >"$CGROUPS"/hog/memory.swap.max
echo 50M >"$CGROUPS"/bystander/memory.max
inside bystander heap text 48 fill say:/tmp/full await:/tmp/go verify &
eventually test -e /tmp/full
killed inside hog heap random 200 fill
checked s
touch /tmp/go
wait $! || fail "the bystander ended with status $?"
is_restored() { [ "$(cat "$CGROUPS"/hog/memory.swap.max)" = $((500 << 20)) ]; }
eventually is_restored
grep -q '^oom_kill 1$' /proc/vmstat || fail "not exactly one program was killed"
denseram remove s
[ "$(own_cgroups)" = 0 ] || fail "a cgroup is left"
clean_kernel_log
