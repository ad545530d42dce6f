# shellcheck shell=dash
# The worker is killed while a program takes every page that is freed, and swapping frees none.
denseram create s --size 1G --swap --backing /dev/vdb --force --algorithm lz4 >/dev/null
keeper=$(figure s keeper_pid)
mkfifo /tmp/silence
heap random 220 fill verify &
# Use only the shell's built-in commands here, because starting a program would wait for memory.
while kill -0 $! 2>/dev/null; do
    # shellcheck disable=SC2169,SC3045
    read -r -t 3 _ <>/tmp/silence || true
    kill_worker_of "$keeper"
done
wait $!
report_restarts
checked s
no_kills s
clean_kernel_log
