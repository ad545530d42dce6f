# shellcheck shell=dash
# Someone runs `swapoff` although the pages do not fit in RAM. The kernel kills `swapoff`, which goes on reading
# until it has taken the last free page. Those reads must be answered.
device=$(denseram create s --size 640M --swap --algorithm lz4)
heap text 260 fill say:/tmp/full await:/tmp/go check:5000 >/dev/null &
eventually test -e /tmp/full
dmesg -n 1
# If `swapoff` outlives its kill by 2 seconds, the kernel kills other programs too. Emulated read-ahead takes that long.
sysctl -qw vm.page-cluster=0
killed swapoff "$device"
[ -n "$(swap_used "$device")" ] || fail "swap is off"
touch /tmp/go
wait $!
checked s
clean_kernel_log
