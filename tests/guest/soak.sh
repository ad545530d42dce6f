# shellcheck shell=dash
# One boot of tools/tests/soak: two heaps and a disk under load, while SEED picks the faults.
state=$SEED
# roll N: sets `rolled` to a number below N.
roll() { state=$(((state * 1103515245 + 12345) % 2147483648)) && rolled=$((state / 65536 % $1)); }
pick() { roll $# && shift "$rolled" && picked=$1; }
roll 2 && roll 2

pick auto auto auto lz4 zstd && flags="--algorithm $picked"
pick "" "--backing /dev/vdb" "--backing /dev/vdb --limit 36M --backing-size 192M" \
    "--backing /dev/vdb --limit 36M --backing-size 192M --write-budget 4M"
backing=$picked flags="$flags $picked"
pick 0 0 0 1
echo "$picked" >"$ZSWAP"
zswap_at_first=$picked LRU=/sys/kernel/mm/lru_gen/enabled
pick y y n && [ ! -e $LRU ] || echo "$picked" >$LRU
echo "soak: $(uname -rm), $ROUTE, $flags, zswap at first $zswap_at_first, MGLRU $(cat $LRU 2>/dev/null)"
mount_cgroups
# shellcheck disable=SC2086
inside creator denseram create s --size 640M --swap $flags >/dev/null
# The disk's data fills most of its backing store, so the disk always collects garbage and soon passes its
# write budget. With pages larger than 4 KiB, a device keeps a larger margin below its limit, so the limit is
# higher.
grep -q '^KernelPageSize: *4 kB' /proc/self/smaps && limit=11M || limit=13M
disk=$(inside creator denseram create d --size 64M --limit "$limit" --backing /dev/vdc --backing-size 8M --write-budget 2M)

export SEED
# A second heap from the image has pages like those of the first, which become differences.
pick text /dev/vda random
[ "$picked" = random ] && small=30 || small=60
start_loads "$disk" "$picked" "$small"

for _ in $(seq 10); do
    pick s s s d && name=$picked
    pick worker worker starved starved twice keeper both both pkill helper upgrade algorithm compact writeback freeze cgroup-kill cgroup-freeze budget socket
    printf '%s:%s ' "$name" "$picked"
    case $picked in
        worker | keeper) kill_and_wait "$name" "${picked}_pid" ;;
        both) kill_both "$name" ;;
        pkill)
            # Both devices lose their keeper and their worker, and any command that they have started.
            eventually is_whole s
            eventually is_whole d
            pid=$(figure s worker_pid)
            kill_named denseram
            eventually replaced s worker_pid "$pid"
            ;;
        helper)
            pick standby supplier
            kill_named "dense-$picked"
            ;;
        socket) if [ "$ROUTE" = ublk ]; then kill_and_wait "$name" worker_pid; else cut_socket "$name"; fi ;;
        twice)
            keeper=$(figure "$name" keeper_pid)
            kill_worker_of "$keeper"
            roll 200 && usleep "${rolled}000"
            kill_worker_of "$keeper"
            ;;
        starved)
            # A new heap takes every page that is freed. The heap is larger with a backing store, since only
            # flash has room for 60 MiB.
            keeper=$(figure s keeper_pid)
            [ "$backing" ] && greed=60 || greed=15
            heap random "$greed" fill >/dev/null &
            roll 1000 && usleep "$((1000 + rolled))000"
            kill_worker_of "$keeper"
            wait $! || fail "the greedy program ended with status $?"
            ;;
        upgrade) inside creator denseram upgrade "$name" ;;
        algorithm) pick auto lz4 zstd:2 && denseram set "$name" --algorithm "$picked" ;;
        # The device continues the job after the command has been killed, so the next faults hit the job too.
        compact) timeout 1 denseram compact "$name" >/dev/null 2>&1 || true ;;
        writeback) timeout 1 denseram writeback "$name" --all >/dev/null 2>&1 || true ;;
        freeze) freeze_once || true ;;
        cgroup-kill)
            inside creator heap text 8 fill until:/tmp/never >/dev/null 2>&1 &
            eventually grep -q . "$CGROUPS"/creator/cgroup.procs
            if linux_before 5 14; then xargs kill -9 <"$CGROUPS"/creator/cgroup.procs; else echo 1 >"$CGROUPS"/creator/cgroup.kill; fi
            wait $! 2>/dev/null || true
            ;;
        cgroup-freeze)
            # The devices must keep serving while their creator's cgroup and a swapping program are frozen.
            for group in creator guest; do echo 1 >"$CGROUPS/$group"/cgroup.freeze; done
            kill_and_wait "$name" worker_pid
            freeze_once || true
            for group in creator guest; do echo 0 >"$CGROUPS/$group"/cgroup.freeze; done
            ;;
        budget) pick 0 1M none && denseram set d --write-budget "$picked" ;;
    esac
    roll 1000 && usleep "${rolled}000"
done
echo

checked d
end_loads
[ "$(figure s damaged_reads)$(figure d damaged_reads)" = 00 ] || fail "a page was damaged"
[ "$(figure d backing_collected_bytes)" -gt 0 ] || fail "the disk never collected garbage"
[ "$(figure d backing_written_today_bytes)" -gt $((2 << 20)) ] || fail "the disk never spent its budget"
checked s
[ "$(figure s attach) $(figure s free_slots)" = "$ROUTE probe" ] || fail "the route or the probe is another"
no_kills s
clean_kernel_log
