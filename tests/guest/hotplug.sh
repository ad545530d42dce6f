# shellcheck shell=dash
# Memory and processors come and go under live devices.
rmmod ublk_drv
denseram doctor | grep -q '^ok  *swap route  *ublk' || fail "doctor overlooks a driver that is not loaded: $(denseram doctor)"
disk=$(denseram create d --size 64M --limit 10%)
printf '[device.s]\nsize = "256M"\nlimit = "min(ram / 4, 1G)"\n' >/tmp/denseram.toml
denseram start --config /tmp/denseram.toml >/dev/null
page_lists_fit
follows_ram() {
    ram=$(meminfo MemTotal)
    [ $(($(figure d limit_bytes) >> 20)) = $((ram / 10 >> 20)) ] && [ $(($(figure s limit_bytes) >> 20)) = $((ram >> 22)) ]
}
follows_ram || fail "the limits are not shares of RAM"
whole=$(meminfo MemTotal)
for block in /sys/devices/system/memory/memory*/online; do
    if timeout 10 sh -c "echo 0 >$block" 2>/dev/null; then break; fi
done
[ "$(meminfo MemTotal)" -lt "$whole" ] || fail "no block of memory could be unplugged"
follows_ram || fail "the limits do not shrink with RAM"
kill_and_wait d worker_pid
echo 1 >"$block"
follows_ram || fail "the limits do not grow with RAM"

copy() { taskset -c "$1" dd if=/dev/vda of="$2" bs=1M count=4 oflag=direct 2>/dev/null; }
echo 0 >/sys/devices/system/cpu/cpu1/online
copy 0 "$disk"
late=$(denseram create late --size 64M)
for _ in $(seq 8); do kill_and_wait s worker_pid; done
echo 1 >/sys/devices/system/cpu/cpu1/online
copy 1 "$disk"
copy 1 "$late"
restarts="$(figure d restarts) $(figure s restarts) $(figure late restarts)"
[ "$restarts" = "1 8 0" ] || fail "a worker restarted unasked: $restarts"
clean_kernel_log
