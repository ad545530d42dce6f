# shellcheck shell=dash
# Compares the memory plan in `status --json` with the RAM that the kernel counts.

# planned NAME LINE...: prints the sum of those lines of the device's memory plan, in bytes.
planned() {
    denseram status "$1" --json | sed -n '/"memory_plan": {/,/}/p' >/tmp/plan
    shift
    for line; do grep "\"$line\":" /tmp/plan || fail "the plan has no line $line" >&2; done >/tmp/lines
    awk '{ sum += $2 } END { printf "%.0f\n", sum }' /tmp/lines
}
LINES="tables reserve ballast buffers codec_contexts stacks heap"

# agree WHAT PLANNED COUNTED: fails unless the two numbers of bytes are within 10% of each other.
agree() {
    echo "measured: $1: $(($2 >> 10)) KiB planned, $(($3 >> 10)) KiB counted"
    [ $(($2 * 10)) -gt $(($3 * 9)) ] && [ $(($2 * 10)) -lt $(($3 * 11)) ] || fail "the plan is wrong"
}

for flags in "--size 448M" "--size 448M --attach nbd-device" "--size 16G --limit 64M" "--size 448M --backing /dev/vdb --force" "--size 448M --algorithm zstd"; do
    before=$(kernel_bytes)
    # shellcheck disable=SC2086
    denseram create s --swap $flags >/dev/null
    sleep 1
    # shellcheck disable=SC2086
    all=$(planned s $LINES)
    # The probe takes two bits of kernel memory for each slot, which kernel_bytes does not count.
    agree "swap with $flags" "$all" $(($(kernel_bytes) - before + $(figure s size_bytes) / 4096 / 4))
    agree "its memory_bytes" "$all" "$(figure s memory_bytes)"
    denseram remove s
done

denseram create s --swap --size 448M >/dev/null
text=$(planned s program_text) segments=$(awk 'NR > 1 { sum += $15 } END { print sum }' /proc/sysvipc/shm)
# The guest's programs are in tmpfs, so they count as shared memory, like the region and the scratch.
mapped=$(awk '/^Rss(File|Shmem)/ { sum += $2 } END { print sum * 1024 }' "/proc/$(figure s worker_pid)/status")
agree "program text" "$text" $((mapped - segments))
denseram remove s

# A restarted worker must need no more memory than the first, whatever settings have changed. The ballast must
# grow with the page tables that the restarted worker will need.
anonymous() { awk '/^RssAnon/ { print $2 }' "/proc/$(figure s "$1")/status"; }
denseram create s --swap --size 448M >/dev/null
worker=$(anonymous worker_pid)
denseram set s --algorithm zstd
kill_and_wait s worker_pid
[ "$(anonymous worker_pid)" -lt $((worker + 128)) ] || fail "a new worker took memory that the ballast lacks"
denseram set s --algorithm auto
sleep 1
ballast() { awk '/^RssAnon/ { print $2 }' "/proc/$(named dense-supplier)/status"; }
before=$(ballast)
heap /dev/vda 300 fill
[ "$(ballast)" -ge $((before + 200)) ] || fail "the ballast did not grow with the store"
denseram remove s
dmesg -c >/dev/null

# A disk allocates memory only while it is busy, so the lines of its plan are upper bounds.
for attach in ublk nbd-device fuse; do
    before=$(kernel_bytes)
    disk=$(denseram create d --size 64M --attach $attach)
    # shellcheck disable=SC2086
    all=$(planned d $LINES) empty=$(($(kernel_bytes) - before))
    dd if=/dev/zero of="$disk" bs=8M count=4 oflag=direct 2>/dev/null
    busy=$(($(kernel_bytes) - before))
    echo "measured: a disk on $attach: $((all >> 10)) KiB planned, $((empty >> 10)) KiB counted when new, $((busy >> 10)) KiB after use"
    [ "$busy" -le "$all" ] && [ "$empty" -lt $((1280 << 10)) ] || fail "the plan is wrong"
    denseram remove d
done
! dmesg | grep 'has taken over' || fail "a process was replaced while its device was removed"
clean_kernel_log
