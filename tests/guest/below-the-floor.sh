# shellcheck shell=dash
# Free memory is below the level at which the reserve is refilled, by more than the reserve can win back.
# Real-time threads still get some, so swap must go on.
denseram create s --size 640M --swap --algorithm lz4 >/dev/null
min_free=$(sysctl -n vm.min_free_kbytes)
# The first program's pages are in the highest zone, and the second fills all others.
heap text 30 fill lock say:/tmp/first await:/tmp/full >/dev/null &
first=$!
eventually test -e /tmp/first
heap text 145 fill say:/tmp/full await:/tmp/go verify >/dev/null &
wait $first
# From Linux 6.3 real-time threads get the upper half of the watermark, and refills the upper quarter.
sysctl -qw "vm.min_free_kbytes=$(($(meminfo MemFree) * 7 / 4 >> 10))"
heap text 10 fill verify >/dev/null
sysctl -qw "vm.min_free_kbytes=$min_free"
touch /tmp/go
wait $!
no_kills s
checked s
clean_kernel_log
