# shellcheck shell=dash
# The worker restarts with far less free memory than the ballast can make up for. A program must be killed,
# and the machine must continue.
denseram create s --size 640M --swap --algorithm lz4 >/dev/null
min_free=$(sysctl -n vm.min_free_kbytes)
# Real-time threads then need 35 MB of free memory, which is more than reclaim ever frees ahead.
starve=min-free:70000
heap text 20 fill say:/tmp/small await:/tmp/go verify >/dev/null &
small=$!
eventually test -e /tmp/small

if [ "$(nproc)" -gt 1 ]; then
    echo "nobody is killed for a restart that is stuck while memory is free"
    worker=$(figure s worker_pid)
    heap text 1 "freeze:$(named dense-supplier)" "kill:$worker" pause:12000 >/dev/null
    eventually replaced s worker_pid "$worker"
    no_kills s
fi

# A process that is stopped here stands for one that is stuck in a system call which gets no page.
# - "stuck" kills the worker while the keeper and the supplier's main thread are both stuck, and the supplier has
#   not yet seen the keeper's latest order.
# - "late" takes the last free pages after the keeper has found enough memory, while the keeper waits for the
#   NBD driver. The keeper is then stuck.
[ "$ROUTE" = ublk ] && faults='kill stuck' || faults='kill stuck cut late'
for fault in $faults; do
    rm -f /tmp/full
    worker=$(figure s worker_pid) kills=$(figure s oom_kills)
    keeper=$(figure s keeper_pid) supplier=$(named dense-supplier) socket=$(socket_of s)
    heap text 230 fill say:/tmp/full until:/tmp/never >/dev/null &
    large=$!
    case $fault in
        kill) steps="$starve kill:$worker" ;;
        stuck) steps="freeze:$supplier alert:$keeper pause:300 stop:$keeper $starve kill:$worker outlive:$large resume:$keeper" ;;
        cut) steps="$starve cut:$worker:$socket" ;;
        late) steps="cut:$worker:$socket pause:900 stop:$keeper $starve outlive:$large resume:$keeper" ;;
    esac
    # This `heap` sends the signals. It is locked in RAM, because no other program can run meanwhile.
    # shellcheck disable=SC2086
    heap text 1 await:/tmp/full lock pause:500 $steps >/dev/null
    killed wait $large >/dev/null
    sysctl -qw "vm.min_free_kbytes=$min_free"
    eventually replaced s worker_pid "$worker"
    [ "$(figure s oom_kills)" -gt "$kills" ] || fail "the kill is not counted"
done
eventually sh -c "dmesg | grep -q 'no memory to restart the worker'"
touch /tmp/go
wait $small
checked s
clean_kernel_log
