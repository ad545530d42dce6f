# shellcheck shell=bash
# The stages that try `denseram switch`. tests/boot/guest reads this file.
#
# The first three switch from zram-generator without the package. The last three switch from zram-tools and
# log2ram, with the package.

LOOSE=/test/unpacked/usr/bin/denseram

swaps() { awk 'NR > 1 { print $1 }' /proc/swaps | tr -d 0-9 | xargs; }
swapped_mib() { awk -v area="$1" '$1 ~ area { print int($4 / 1024) }' /proc/swaps; }
holds_heap() { (($(swapped_mib "$1") >= 4)); }
logs_are_on() { says "^$1" findmnt -no SOURCE /var/log && (($(findmnt -n /var/log | wc -l) == 1)); }
files() {
    local places=(/etc/systemd /etc/denseram* /etc/default /usr/bin/denseram* /usr/sbin/*.denseram)
    find "${places[@]}" -printf '%p %y %m %l\n' -type f -exec md5sum {} + 2>/dev/null | sort
}
remember_files() { files >/root/files; sync; }
files_are_as_before() { diff /root/files <(files); }
# The cgroup's limit keeps part of the heap in swap, although the machine has RAM to spare.
start_heap() {
    rm -f /run/hog
    systemd-run -q --unit hog -p MemoryMax=16M /test/hog 16 /run/hog && await_pass 0
}
heap_is_intact() { await_pass $(($(passes) + 2)); }
# with_fault PROGRAM PATTERN ACTION COMMAND...: runs the command. When that calls PROGRAM with arguments that
# match PATTERN, the shell command ACTION runs first.
with_fault() {
    rm -rf /root/fault && mkdir /root/fault
    printf '#!/bin/sh\ncase "$*" in %s) %s ;; esac\nexec /usr/bin/%s "$@"\n' "$2" "$3" "$1" >"/root/fault/$1"
    chmod +x "/root/fault/$1"
    PATH=/root/fault:$PATH "${@:4}"
}
cut_power_at() {
    local cut="echo passed $1 >/dev/ttyS1; sleep 1; echo b >/proc/sysrq-trigger"
    check "the power is cut" not with_fault "$2" "$3" "$cut" $LOOSE switch --yes
    check "the power is cut" false
}
# Starting any service also starts each inactive unit that the early boot targets want.
start_some_service() { systemd-run -q --wait true; }

generator_and_early_cut() {
    check "zram-generator installs" dpkg -i /test/old/systemd-zram-generator_*.deb
    modprobe zram
    check "its swap starts" systemctl start dev-zram0.swap
    remember_files
    check "there is nothing to undo" says 'no switch to undo' $LOOSE switch --undo
    check "it shows the estimate and the plan, and stops without an answer" says 'zstd.*The plan.*zram0 off.*use --yes' \
        sh -c "$LOOSE switch </dev/null 2>&1 | tr '\n' ' '"
    check "no file has changed" files_are_as_before
    check "a heap is filled" start_heap
    check "part of it is in zram" within 30 holds_heap zram
    echo y | $LOOSE switch
    check "after a yes, only our swap is on" says '^/dev/ublkb$' swaps
    check "it holds the heap" within 30 holds_heap ublk
    check "which is intact" heap_is_intact
    check "both services are up" says '^active active$' xargs -a <(systemctl is-active denseram denseram-swap)
    check "systemd accepts the units" says '^$' systemd-analyze verify --man=no denseram.service
    start_some_service
    check "zram stays off" says '^/dev/ublkb$' swaps
    check "the installed program undoes it" not says Reboot denseram switch --undo --yes
    check "only zram is on" says '^/dev/zram$' swaps
    check "the heap is still intact" heap_is_intact
    check "every file is as before" files_are_as_before
    check "no unit has failed" says '^$' systemctl list-units --failed --no-legend
    systemctl stop hog
    # A new device asks systemd-run for its scope. That is the last step before the commit.
    cut_power_at "$1" systemd-run '*'
}

old_boot_and_late_cut() {
    check "denseram was installed and enabled" systemctl is-enabled denseram
    check "but a cut before the commit leaves only zram" says '^/dev/zram$' swaps
    check "switch names the way on" says 'switch --undo' $LOOSE switch --yes
    check "which works" $LOOSE switch --undo --yes
    check "every file is as before" files_are_as_before
    cut_power_at "$1" systemctl daemon-reload
}

new_boot() {
    check "a cut after the commit leaves only our swap" says '^/dev/ublkb$' swaps
    check "no unit has failed" says '^$' systemctl list-units --failed --no-legend
    check "switch can be repeated" says 'switched already' denseram switch --yes
    check "it is undone after a reboot too" denseram switch --undo --yes
    check "only zram is on" says '^/dev/zram$' swaps
    check "every file is as before" files_are_as_before
    systemctl stop dev-zram0.swap
    dpkg --purge systemd-zram-generator >/dev/null
    rm /test/old/systemd-zram-generator_*.deb
    check "zram-tools, log2ram and the package install" dpkg -i /test/old/*.deb /test/first.deb
    systemctl enable -q log2ram
}

tools_and_log2ram() {
    check "zram-tools provides swap" within 60 says '^/dev/zram$' swaps
    check "log2ram holds the logs" logs_are_on log2ram
    echo first >>/var/log/notes
    remember_files
    mkswap -q /dev/vdc && swapon /dev/vdc
    check "the plan warns of swap on a disk" says 'stays on: /dev/vdc.*cancels most' denseram switch --dry-run
    check "a dry run changes no file" files_are_as_before
    swapoff /dev/vdc
    check "a service that cannot start takes the switch back" says 'old set-up is as it was' \
        with_fault systemctl 'start*denseram*' 'exit 1' denseram switch --yes
    check "only zram is on" says '^/dev/zram$' swaps
    check "every file is as before" files_are_as_before
    check "a heap is filled" start_heap
    check "part of it is in zram" within 30 holds_heap zram
    check "switch asks for a reboot" says 'Reboot to finish.*directories' denseram switch --yes
    check "swap has moved already" says '^/dev/ublkb$' swaps
    check "the heap is intact" heap_is_intact
    start_some_service
    check "log2ram keeps the logs until then" logs_are_on log2ram
    check "and nothing of ours has tried to take them" says '^inactive$' systemctl is-active denseram
    echo second >>/var/log/notes
}

kept_logs() {
    check "only our swap is on" says '^/dev/ublkb$' swaps
    check "we hold the logs" logs_are_on /dev/ublkb
    check "none is lost" says '^first second$' xargs -a /var/log/notes
    check "the old tools have not started" not systemctl is-active zramswap log2ram log2ram-daily.timer
    check "no unit has failed" says '^$' systemctl list-units --failed --no-legend
    check "the undo asks for a reboot" says 'Reboot to finish' denseram switch --undo --yes
    check "swap is back on zram already" says '^/dev/zram$' swaps
    start_some_service
    check "we keep the logs until then" logs_are_on /dev/ublkb
    echo third >>/var/log/notes
}

back_again() {
    check "only zram is on" within 60 says '^/dev/zram$' swaps
    check "log2ram holds the logs" logs_are_on log2ram
    check "none is lost" says '^first second third$' xargs -a /var/log/notes
    check "we have no device" says '^$' devices
    check "a second undo clears up" not says Reboot denseram switch --undo --yes
    check "every file is as before" files_are_as_before
}

# estimated ROW: the RAM, in bytes, that the saved estimate gives for that row.
estimated() { tr -d ' \n' </root/estimate | grep -oP "\"$1\":\{\"memory_bytes\":\K\d+"; }
is_within_a_tenth() { echo "$1 against $2" && ((10 * $1 >= 9 * $2 && 10 * $1 <= 11 * $2)); }
has_settled() { sleep 10 && (($(field swap backlog_bytes) < 1 << 20)); }

# zram gets the size that denseram should need under pressure, and the switch makes that size denseram's limit.
as_estimated() {
    local data pressed at_rest
    check "zram-tools installs" dpkg -i /test/old/{zram-tools_,bc_,libreadline,readline-}*.deb
    systemd-run -q --unit heap /test/heap /dev/vdd $(($(blockdev --getsize64 /dev/vdd) >> 20)) \
        fill say:/run/full await:/run/verify verify say:/run/intact
    check "a heap of real pages is filled" within 300 test -e /run/full
    $LOOSE estimate --cgroup system.slice/heap.service --json >/root/estimate 2>/dev/null
    data=$(grep -oP '"data_bytes": \K\d+' /root/estimate)
    pressed=$(estimated denseram_under_pressure) at_rest=$(estimated denseram)
    echo "SIZE=$((pressed >> 20))" >/etc/default/zramswap
    check "the plan names the limit" says 'delete .limit. afterwards' $LOOSE switch
    check "the machine switches" $LOOSE switch --yes
    echo "$data" >/sys/fs/cgroup/system.slice/heap.service/memory.reclaim
    echo "under pressure: $(field swap data_bytes | head -n 1) of $data bytes in $(field swap memory_bytes); estimated: $pressed"
    check "swap holds the heap within that limit" is_within_a_tenth "$(field swap data_bytes | head -n 1)" "$data"
    check "and needs about that much RAM" is_within_a_tenth "$(field swap memory_bytes)" "$pressed"
    check "it settles" within 600 has_settled
    echo "at rest: $(field swap memory_bytes) bytes; estimated: $at_rest"
    check "it then needs the RAM that was estimated" is_within_a_tenth "$(field swap memory_bytes)" "$at_rest"
    touch /run/verify
    check "the heap is intact" within 300 test -e /run/intact
}
