# shellcheck shell=dash
# The memory plan in `status --json` against what the kernel counts.

# planned NAME LINE...: the sum of those lines.
planned() {
    denseram status "$1" --json | sed -n '/"memory_plan": {/,/}/p' >/tmp/plan && shift
    for line; do grep "\"$line\":" /tmp/plan || fail "the plan has no line $line" >&2; done >/tmp/lines
    awk '{ sum += $2 } END { printf "%.0f\n", sum }' /tmp/lines
}
LINES="tables reserve ballast buffers codec_contexts stacks heap"

# agree WHAT PLANNED COUNTED: to within a tenth.
agree() {
    echo "measured: $1: $(($2 >> 10)) KiB planned, $(($3 >> 10)) KiB counted"
    [ $(($2 * 10)) -gt $(($3 * 9)) ] && [ $(($2 * 10)) -lt $(($3 * 11)) ] || fail "the plan is wrong"
}
process_bytes() { awk -v field="$2:" '$1 == field { print $2 * 1024 }' "/proc/$1/status"; }

for flags in "--size 448M" "--size 64G --limit 64M" "--size 448M --backing /dev/vdb --force"; do
    before=$(kernel_bytes)
    # shellcheck disable=SC2086
    denseram create s --swap $flags >/dev/null
    sleep 1
    # shellcheck disable=SC2086
    all=$(planned s $LINES) text=$(planned s program_text)
    agree "swap with $flags" "$all" $(($(kernel_bytes) - before))
    worker=$(figure s worker_pid)
    agree "its program text" "$text" $(($(process_bytes "$worker" RssFile) + $(process_bytes "$worker" RssShmem) - $(planned s tables reserve)))
    denseram remove s
done

# A disk takes memory only as it works, so its lines are allowances.
for attach in ublk fuse; do
    before=$(kernel_bytes)
    disk=$(denseram create d --size 64M --attach $attach)
    # shellcheck disable=SC2086
    all=$(planned d $LINES) empty=$(($(kernel_bytes) - before))
    yes | dd of="$disk" bs=1M count=32 iflag=fullblock oflag=direct 2>/dev/null
    dd if="$disk" of=/dev/null bs=1M count=32 iflag=direct 2>/dev/null
    busy=$(($(kernel_bytes) - before))
    echo "measured: a disk on $attach: $((all >> 10)) KiB planned, $((empty >> 10)) KiB counted when new, $((busy >> 10)) KiB after use"
    [ "$busy" -le "$all" ] && [ "$busy" -gt $((all / 4)) ] || fail "the plan is wrong"
    denseram remove d
done
clean_kernel_log
