# shellcheck shell=dash
# An idle device uses no CPU and shows no iowait. Swap continues beside real-time programs, and also without
# the right to real-time scheduling.
disk=$(denseram create d --size 64M)
denseram create s --size 640M --swap --algorithm lz4 >/dev/null
dd if=/dev/vda of="$disk" bs=1M count=2 oflag=direct 2>/dev/null
iowait() { awk '$1 == "cpu" { print $6 }' /proc/stat; }
io_stall() { sed -n 's/^some.*total=//p' /proc/pressure/io; }
ticks=$(iowait) stall=$(io_stall)
sleep 3
ticks=$(($(iowait) - ticks)) stall=$((($(io_stall) - stall) / 10000))
echo "measured: in 300 idle ticks, $ticks of iowait and $stall of I/O pressure"
[ "$ticks" -le 5 ] && [ "$stall" -le 5 ] || fail "an idle device looks like a busy disk"
denseram remove d

echo "a real-time busy loop on every processor"
worker=$(figure s worker_pid)
is_real_time() { thread_stat "$worker" "$SERVER" refill >/tmp/stat && [ "$(awk '{ print $41 }' /tmp/stat | sort -u)" = 2 ]; }
is_real_time || fail "the serving threads are not real-time"
heap text 230 fill say:/tmp/full await:/tmp/go pause:500 check:300 say:/tmp/checked verify &
heap=$!
eventually test -e /tmp/full
# These real-time programs spin until the heap has read its pages back. If they keep swap from running, the
# test hangs.
for _ in $(seq "$(nproc)"); do heap text 1 await:/tmp/go spin:/tmp/checked >/dev/null & done
sleep 1
touch /tmp/go
wait $heap
eventually is_real_time
denseram remove s

echo "without the right to real-time scheduling"
if [ "$ROUTE" = nbd-device ]; then
    says 'would deadlock without real-time' /usr/bin/setpriv --bounding-set -sys_nice denseram create s --size 640M --swap
    clean_kernel_log
    exit
fi
/usr/bin/setpriv --bounding-set -sys_nice denseram create s --size 640M --swap --algorithm lz4 2>&1 |
    grep -q 'warning: real-time scheduling is refused' || fail "create does not warn"
denseram status s | grep -q 'warning.*real-time' || fail "status does not warn"
heap text 230 fill verify && no_kills s || fail "a heap that fits did not survive"
clean_kernel_log
