# shellcheck shell=dash
# A restart that finds far less memory than the ballast can make up for costs a program, not the machine.
denseram create s --size 640M --swap --algorithm lz4 >/dev/null
min_free=$(sysctl -n vm.min_free_kbytes)
heap text 20 fill say:/tmp/small await:/tmp/go verify >/dev/null &
small=$!
eventually test -e /tmp/small

# "late" takes the last pages after the keeper has found enough, while it waits for the NBD driver. It is
# then stopped, as it would be in a fork that gets no page.
for fault in kill cut late; do
    [ "$ROUTE" != ublk ] || [ $fault = kill ] || continue
    rm -f /tmp/full
    worker=$(figure s worker_pid) kills=$(figure s oom_kills)
    keeper=$(figure s keeper_pid) socket=$(socket_of s)
    heap text 230 fill say:/tmp/full until:/tmp/never >/dev/null &
    large=$!
    case $fault in
        kill) steps="min-free:40000 kill:$worker" ;;
        cut) steps="min-free:40000 cut:$worker:$socket" ;;
        late) steps="cut:$worker:$socket pause:900 stop:$keeper min-free:40000 outlive:$large resume:$keeper" ;;
    esac
    # It is locked in RAM, since nothing else can run meanwhile.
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
