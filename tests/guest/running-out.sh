# shellcheck shell=dash
# A program that takes more memory than RAM and swap can hold is killed, and nothing else is harmed.
denseram create s --size 1280M --swap >/dev/null
worker=$(figure s worker_pid)
killed heap random 2000 fill
# This heap compresses well, so it is killed only after all pages have been recompressed.
[ -z "${SLOW:-}" ] || killed heap text 8000 fill
[ "$(figure s worker_pid)" = "$worker" ] || fail "the worker did not survive"
echo "measured: denseram started $(figure s oom_kills) kills"
kills=$(figure s oom_kills)
heap /dev/vda 250 fill check:5000
[ "$(figure s oom_kills)" = "$kills" ] || fail "a heap that fits caused a kill"
has_dictionary() { [ "$(figure s dictionaries)" -gt 0 ]; }
eventually has_dictionary
denseram remove s

denseram create s --size 1280M --swap --limit 32M >/dev/null
killed heap random 2000 fill
[ "$(figure s oom_kills)" = 1 ] || fail "denseram did not start exactly one kill"
dmesg | grep -q 'denseram: s: .*OOM killer' || fail "the kill was not logged"
[ "$(figure s peak_memory_bytes)" -le $((32 << 20)) ] || fail "the limit was passed"
killed heap text 8000 fill
# The kernel keeps the slots of pages that it reads back, so the limit must hold the whole heap.
denseram set s --limit 85M
heap /dev/vda 170 fill verify
denseram remove s
clean_kernel_log
dmesg -c >/dev/null

# A refused write kills no program with --no-oom-kill, or on a device that is not swap.
denseram create s --size 1280M --swap --limit 32M --no-oom-kill >/dev/null
disk=$(denseram create d --size 256M --limit 10M)
dd if=/dev/urandom of="$disk" bs=1M count=16 oflag=direct 2>/dev/null && fail "a write passed the limit"
# The large heap stalls the machine until its own timer kills it. A program that is in reclaim exits only once
# it gets a page, which can take minutes here. So a small, sleeping heap is killed 3 seconds later, to free
# some pages.
heap random 16 doom:15 fill say:/tmp/asleep await:/tmp/never >/dev/null &
eventually test -e /tmp/asleep
killed heap random 2000 doom:12 fill
dmesg | grep -q 'Write-error on swap' || fail "the hog did not reach the limit"
[ "$(figure s oom_kills)$(figure d oom_kills)" = 00 ] || fail "the OOM killer was started"
! dmesg | grep 'denseram: .*OOM killer' || fail "a kill was logged"
clean_kernel_log
