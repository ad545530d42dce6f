# shellcheck shell=dash
# Someone runs `swapoff` although the pages do not fit in RAM. The kernel kills `swapoff`, which goes on reading
# until it has taken the last free page. Until it ends, the kernel will kill no other program.
device=$(denseram create s --size 640M --swap --algorithm lz4)
heap text 330 fill say:/tmp/full await:/tmp/go verify >/dev/null &
eventually test -e /tmp/full
dmesg -n 1
for _ in 1 2 3; do
    killed swapoff "$device"
    [ -n "$(swap_used "$device")" ] || fail "swap is off"
done
touch /tmp/go
wait $!
checked s
clean_kernel_log
