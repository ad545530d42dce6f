# shellcheck shell=dash
# Free memory is below the level at which the reserve is refilled, and the whole reserve cannot make up the
# difference. Real-time threads can still allocate, so swap must continue.
denseram create s --size 640M --swap --algorithm lz4 >/dev/null
min_free=$(sysctl -n vm.min_free_kbytes)
# The first heap's pages are in the highest memory zone, and the second heap fills all other zones.
heap text 30 fill lock say:/tmp/first await:/tmp/full >/dev/null &
first=$!
eventually test -e /tmp/first
heap text 145 fill say:/tmp/full await:/tmp/go verify >/dev/null &
wait $first
# From Linux 6.3, real-time threads may use the upper half of the min watermark. A refill of the reserve uses
# only the upper quarter.
sysctl -qw "vm.min_free_kbytes=$(($(meminfo MemFree) * 7 / 4 >> 10))"
heap text 10 fill verify >/dev/null
sysctl -qw "vm.min_free_kbytes=$min_free"
touch /tmp/go
wait $!
no_kills s
checked s
clean_kernel_log
