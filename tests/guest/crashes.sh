# shellcheck shell=dash
# Workers and keepers are killed, and the device is upgraded, under heavy swapping.
denseram create s --size 640M --swap >/dev/null
# Raises the kernel's watermark boost so high that the ballast could not make up for a boost.
boost() { sysctl -qw vm.watermark_boost_factor=100000; }
heap /dev/vda 260 fill until:/tmp/stop verify &
heap=$!

for _ in 1 2 3; do
    boost
    sleep 4
    kill_and_wait s worker_pid
    [ "$(sysctl -n vm.watermark_boost_factor)" = 0 ] || fail "a worker was started with the boost on"
done
kill_and_wait s keeper_pid
sleep 1
kill_and_wait s worker_pid

echo "kills in mid-recovery"
keeper=$(figure s keeper_pid)
for pause in 5 10 20 30 40 60 80 100 120 150 200 250; do
    kill_worker_of "$keeper"
    usleep "${pause}000"
done

echo "upgrades"
cp /usr/bin/denseram /tmp/newer
for _ in 1 2 3; do
    for program in /tmp/newer /usr/bin/denseram; do
        boost
        $program upgrade s
        [ "$(readlink "/proc/$(figure s worker_pid)/exe")" = $program ] || fail "$program does not serve"
    done
done
rm /tmp/newer

checked s
touch /tmp/stop
wait $heap
has_four_processes() { [ "$(daemons)" = 4 ]; }
eventually has_four_processes
report_restarts
no_kills s
clean_kernel_log
