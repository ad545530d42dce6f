# shellcheck shell=dash
# With CMA, programs can use so much of the memory outside CMA that even a real-time thread gets no page. The
# NBD device must still answer reads, or the swap-outs that are queued behind those reads would never finish.
[ "$(meminfo CmaTotal)" -gt 0 ] || fail "boot with CMA"
[ "$ROUTE" = nbd-device ] || fail "boot without ublk"
echo y >/sys/kernel/mm/lru_gen/enabled
denseram create s --size 640M --swap --algorithm zstd --limit 36M \
    --backing /dev/vdb --backing-size 192M --write-budget 4M >/dev/null
disk=$(denseram create d --size 64M --limit 13M --backing /dev/vdc --backing-size 8M --write-budget 2M)

export SEED=1
mount_cgroups
start_loads "$disk" text 60
for _ in 1 2 3 4; do
    keeper=$(figure s keeper_pid)
    heap random 60 fill >/dev/null &
    usleep 1500000
    kill_worker_of "$keeper"
    wait $! || fail "a greedy program ended with status $?"
    timeout 1 denseram writeback s --all >/dev/null 2>&1 || true
    heap random 60 fill >/dev/null || fail "a greedy program ended with status $?"
done

end_loads
no_kills s
clean_kernel_log
