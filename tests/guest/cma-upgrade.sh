# shellcheck shell=dash
# While programs thrash, half of the last free pages are in CMA. The new keeper of an upgrade must still get
# its memory.
[ "$(meminfo CmaTotal)" -gt $(($(meminfo MemTotal) / 3)) ] || fail "boot with more CMA"
echo n >/sys/kernel/mm/lru_gen/enabled
denseram create s --size 640M --swap --limit 36M --backing /dev/vdb --backing-size 192M --write-budget 4M >/dev/null
echo 1 >"$ZSWAP"
disk=$(denseram create d --size 64M --limit 11M --backing /dev/vdc --backing-size 8M --write-budget 2M)

export SEED=1
mount_cgroups
start_loads "$disk" text 60
for _ in 1 2; do denseram upgrade s; done
end_loads
no_kills s
clean_kernel_log
