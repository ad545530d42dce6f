# shellcheck shell=dash
# zswap and huge pages change how the kernel frees swap slots. The device must still drop exactly the dead pages.
device=$(denseram create s --size 640M --swap --algorithm lz4)
[ "$(figure s free_slots)" = probe ] || fail "the probe is not in use"

echo "zswap in front"
echo 1 >"$ZSWAP"
echo 5 >/sys/module/zswap/parameters/max_pool_percent
heap text 220 fill churn:4 verify
grep -q '^zswpwb [1-9]' /proc/vmstat || fail "zswap wrote nothing back"
echo 0 >"$ZSWAP"

echo "huge pages"
echo always | tee /sys/kernel/mm/transparent_hugepage/defrag >/sys/kernel/mm/transparent_hugepage/enabled
heap text 220 huge fill churn:4 verify
is_empty() { [ "$(figure s data_bytes)" -le $(($(swap_used "$device") + (2 << 20))) ]; }
eventually is_empty
grep -q '^thp_fault_alloc [1-9]' /proc/vmstat || fail "no huge page was used"
grep -qE '^thp_swpout(_fallback)? [1-9]' /proc/vmstat || fail "no huge page was swapped out"
no_kills s
denseram remove s
clean_kernel_log
