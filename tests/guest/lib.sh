# shellcheck shell=dash
# Functions for all scripts that run in the guest. /dev/vda is the mixed image, and /dev/vdb is the flash
# disk, if there is one.
set -eu
modprobe -q virtio_pci || true
modprobe virtio_blk

# WITHOUT lists kernel features to hide, because many boards lack them: any of ublk, btf and addresses.
lacks() { case ${WITHOUT:-} in *"$1"*) ;; *) false ;; esac; }
if lacks ublk; then
    find /lib/modules -name 'ublk_drv.ko' -exec rm {} +
    sed -i /ublk_drv/d /lib/modules/*/modules.dep
fi
if lacks btf; then mount -t tmpfs none /sys/kernel/btf; fi
if lacks addresses; then sysctl -qw kernel.kptr_restrict=2; fi

# If the kernel cannot place the CMA area, it boots without one, and the test would prove nothing.
if grep -q ' cma=' /proc/cmdline && ! grep -q '^CmaTotal: *[1-9]' /proc/meminfo; then echo "FAILED: there is no CMA" && exit 1; fi

# linux_before MAJOR MINOR: succeeds if the kernel is older than that version.
linux_before() { uname -r | awk -F. -v major="$1" -v minor="$2" '{ exit !($1 < major || ($1 == major && $2 < minor)) }'; }

# The route that `create` must take, and a pattern for the names of its serving threads.
# shellcheck disable=SC2034
if lacks ublk || linux_before 6 4; then
    ROUTE=nbd-device SERVER='nbd-[a-z]*'
else
    ROUTE=ublk SERVER=ublk-queue
    modprobe ublk_drv
fi

fail() { echo "FAILED: $*" && exit 1; }

# A failure may not be repeatable, so print the devices' logs and enough of the kernel's log for an OOM
# report.
trap '[ $? = 0 ] || { cat /run/denseram/*.log 2>/dev/null || true; dmesg | grep -v "^\[ *[0-4]\." | tail -n 150; }' EXIT

# figure NAME FIELD: one top-level value of `status --json`. It fails if there is none.
figure() { denseram status "$1" --json | sed -n "s/^  \"$2\": \"\{0,1\}\([^\",]*\).*/\1/p" | grep .; }

# thread_stat PID NAME...: the lines of /proc/PID/task/*/stat for those threads, which must exist.
thread_stat() {
    process=$1 && shift
    for thread; do grep -h "($thread)" /proc/"$process"/task/*/stat || fail "there is no thread $thread" >&2; done
}

# Prints the number of processes that belong to denseram devices.
daemons() { grep -las '^@dense' /proc/[0-9]*/cmdline | wc -l; }

# meminfo FIELD...: their sum in bytes.
meminfo() { awk -v fields=" $* " 'index(fields, " " substr($1, 1, length($1) - 1) " ") { sum += $2 } END { printf "%.0f\n", sum * 1024 }' /proc/meminfo; }

# The kernel's count of RAM in use, in bytes. A device's cost is the rise in this count.
kernel_bytes() { meminfo AnonPages Shmem PageTables; }

swap_used() { awk -v device="$1" '$1 == device { printf "%.0f\n", $4 * 1024 }' /proc/swaps; }

centiseconds() { tr -d . </proc/uptime | cut -d' ' -f1 | sed 's/^0*//'; }

# eventually COMMAND...: repeats the command until it succeeds. The deadline only ends a hang, and is no test
# of speed.
eventually() {
    for _ in $(seq 600); do
        if "$@"; then return; fi
        sleep 0.2
    done
    fail "it never happened that: $*"
}

# killed COMMAND...: runs the command, which must end by SIGKILL.
killed() {
    began=$(centiseconds) status=0
    "$@" || status=$?
    [ "$status" = 137 ] || fail "$* ended with $status, not by a kill"
    echo "measured: killed after $((($(centiseconds) - began) / 100)) s: $*"
}

replaced() { successor=$(figure "$1" "$2") && [ "$successor" != "$3" ]; }

# kill_and_wait NAME worker_pid|keeper_pid: kills that process, and waits for its replacement.
kill_and_wait() {
    pid=$(figure "$1" "$2")
    kill -9 "$pid"
    eventually replaced "$1" "$2" "$pid"
}

# named PATTERN: prints the ids of the processes whose name matches, as pgrep would.
named() { grep -ls "$1" /proc/[0-9]*/comm | cut -d/ -f3; }

# As `pkill -9 PATTERN`.
kill_named() { named "$1" | xargs kill -9 2>/dev/null || true; }

# processes_of NAME: prints the ids of the device's keeper, worker and standby, and of any supplier.
processes_of() {
    figure "$1" keeper_pid
    figure "$1" worker_pid
    figure "$1" standby_pid
    named dense-supplier
}

# kill_together PID...: stops the processes and then kills them, so that none can replace another.
kill_together() {
    kill -STOP "$@"
    kill -9 "$@"
}

# Whether the keeper is back in the device's own cgroup, if there are cgroups, and has a standby.
is_whole() {
    [ "$(cat "/proc/$(figure "$1" standby_pid)/comm" 2>/dev/null)" = dense-standby ] &&
        { [ ! -e /sys/fs/cgroup/cgroup.procs ] || [ "$(figure "$1" cgroup)" != / ]; }
}

# kill_both NAME: kills keeper and worker at one moment, and waits for the next two.
kill_both() {
    eventually is_whole "$1"
    keeper=$(figure "$1" keeper_pid)
    pid=$(figure "$1" worker_pid)
    # `heap` sends the signals, because it is locked in RAM. Another program might be unable to run between
    # two signals.
    heap text 1 lock "stop:$keeper" "stop:$pid" "kill:$keeper" "kill:$pid" >/dev/null
    eventually replaced "$1" worker_pid "$pid"
}

socket_of() { sed -n 's/.*"front": *\([0-9]*\).*/\1/p' "/run/denseram/$1.json"; }

# cut_socket NAME: has the NBD driver give up its socket, as it does when a send gets no memory.
cut_socket() {
    pid=$(figure "$1" worker_pid)
    heap text 1 "cut:$pid:$(socket_of "$1")" >/dev/null
    eventually replaced "$1" worker_pid "$pid"
}

# Kills a keeper's worker, even one that does not answer yet.
kill_worker_of() {
    read -r children <"/proc/$1/task/$1/children" || true
    for child in $children; do
        read -r program 2>/dev/null <"/proc/$child/comm" || continue
        [ "$program" != denseram ] || kill -9 "$child" 2>/dev/null || true
    done
}

# Freezes every process as a suspend does, and thaws them. Fails if the freezer gave up.
freeze_once() {
    echo freezer >/sys/power/pm_test
    echo 0 >/sys/module/suspend/parameters/pm_test_delay
    echo 0 >/sys/power/sync_on_suspend
    echo "${1:-500}" >/sys/power/pm_freeze_timeout
    echo mem 2>/dev/null >/sys/power/state
}

report_restarts() {
    dmesg | sed -n 's/.*worker [0-9]* has taken over after \([0-9]*\) ms/\1/p' | sort -n |
        awk '{ ms[NR] = $1 } END { print "measured: " NR " restarts, median " ms[int((NR + 1) / 2)] " ms, longest " ms[NR] " ms"; exit !NR }' ||
        fail "no worker was restarted"
}

no_kills() {
    [ "$(figure "$1" oom_kills)" = 0 ] || fail "the OOM killer was started"
    ! dmesg | grep -E 'Out of memory|Write-error on swap' || fail "memory ran out"
}

# Each processor has a list of free pages for each zone, which the kernel lets hold at least four batches. All
# lists together must fit in half of the pages that only real-time threads may use.
page_lists_fit() {
    # From Linux 6.7 a list takes on a new bound only when it is next used.
    for processor in $(seq "$(nproc)"); do taskset -c $((processor - 1)) /bin/true; done
    [ ! -e /proc/sys/vm/percpu_pagelist_high_fraction ] ||
        awk '$1 == "high:" { high = $2 } $1 == "batch:" && high > 4 * $2 { exit 1 }' /proc/zoneinfo ||
        fail "the processors' lists are long: $(grep -E 'high:|batch:' /proc/zoneinfo)"
    listed=$(awk '$1 == "batch:" { pages += 4 * $2 } END { print pages }' /proc/zoneinfo)
    page_kib=$(awk '$1 == "KernelPageSize:" { print $2; exit }' /proc/self/smaps)
    margin_kib=$(($(sysctl -n vm.min_free_kbytes) / $(linux_before 6 3 && echo 4 || echo 2)))
    [ $((listed * page_kib * 2)) -le "$margin_kib" ] || fail "the lists may take $listed pages of a margin of $margin_kib KiB"
}

checked() { said=$(denseram check "$1" 2>&1) || fail "$said"; }

clean_kernel_log() {
    ! dmesg | grep -E 'BUG:|WARNING:|Oops|blocked for more|Read-error on swap|Bad swap' || fail "the kernel complained"
}

nothing_is_left() {
    [ -z "$(ls /run/denseram)" ] && [ "$(daemons)" = 0 ] && [ "$(wc -l </proc/sysvipc/shm)" = 1 ] ||
        fail "something is left: $(ls /run/denseram; cat /proc/sysvipc/shm)"
}

# shellcheck disable=SC2034
ZSWAP=/sys/module/zswap/parameters/enabled
CGROUPS=/sys/fs/cgroup
mount_cgroups() { mount -t cgroup2 none $CGROUPS; echo +memory >$CGROUPS/cgroup.subtree_control; }

# inside CGROUP COMMAND...: runs the command in that cgroup.
inside() {
    mkdir -p "$CGROUPS/$1"
    # shellcheck disable=SC2016
    sh -c 'echo $$ >"$0/cgroup.procs" && shift && exec "$@"' "$CGROUPS/$1" "$@"
}

# start_loads DISK KIND MIB: two heaps churn, the second in the cgroup "guest", and DISK is overwritten.
start_loads() {
    # On a machine of over 256 MiB, an idle heap fills the extra RAM. Its first 32 MiB are swapped out first, and
    # checking more would take minutes.
    extra=$(($(meminfo MemTotal) / 1048576 - 216)) loads=
    if [ "$extra" -gt 40 ]; then
        heap /dev/vda "$extra" fill say:/tmp/loaded await:/tmp/stop check:8192 >/dev/null &
        loads=$!
        until [ -e /tmp/loaded ]; do sleep 1; done
    fi
    heap /dev/vda 130 fill until:/tmp/stop verify >/dev/null &
    loads="$loads $!"
    inside guest heap "$2" "$3" fill until:/tmp/stop thin verify >/dev/null &
    loads="$loads $!"
    scribble "$1" 7 /tmp/stop &
    loads="$loads $!"
    sleep 4
}

# Each load compares its bytes as it ends.
end_loads() {
    touch /tmp/stop
    for load in $loads; do wait "$load" || fail "a load ended with status $?; $(denseram status)"; done
}

# says WORDS COMMAND...: runs the command, which must fail and print WORDS.
says() {
    words=$1 && shift
    said=$("$@" 2>&1) && fail "$* succeeded"
    echo "$said" | grep -q "$words" || fail "$* said: $said"
}
