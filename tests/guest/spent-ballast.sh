# shellcheck shell=dash
# A restart that finds far less memory than the ballast can make up for costs a program, not the machine.
denseram create s --size 640M --swap --algorithm lz4 >/dev/null
min_free=$(sysctl -n vm.min_free_kbytes)
heap text 20 fill say:/tmp/small await:/tmp/go verify >/dev/null &
small=$!
eventually test -e /tmp/small

for fault in kill cut; do
    [ "$ROUTE $fault" != "ublk cut" ] || continue
    rm -f /tmp/full
    worker=$(figure s worker_pid) kills=$(figure s oom_kills)
    [ $fault = kill ] && step=kill:$worker || step=cut:$worker:$(socket_of s)
    heap text 230 fill say:/tmp/full until:/tmp/never >/dev/null &
    large=$!
    # It is locked in RAM, since nothing else can run meanwhile.
    heap text 1 await:/tmp/full lock pause:500 min-free:40000 "$step" >/dev/null
    killed wait $large >/dev/null
    sysctl -qw "vm.min_free_kbytes=$min_free"
    eventually replaced s worker_pid "$worker"
    [ "$(figure s oom_kills)" -gt "$kills" ] || fail "the kill is not counted"
done
dmesg | grep -q 'no memory to restart the worker' || fail "the kill is not logged"
touch /tmp/go
wait $small
checked s
clean_kernel_log
