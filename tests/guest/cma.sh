# shellcheck shell=dash
# Boards set much of their RAM aside as CMA, and half of the last free pages can be in that area. The device
# must still accept every swap-out.
[ "$(meminfo CmaTotal)" -gt $(($(meminfo MemTotal) / 3)) ] || fail "boot with more CMA"
denseram create s --size 1G --swap --algorithm lz4 >/dev/null
for _ in 1 2 3 4; do
    heap text 210 fill || fail "a heap that fits ended with status $?"
done
no_kills s
clean_kernel_log
