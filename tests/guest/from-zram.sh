# shellcheck shell=dash
# A machine that moves from zram runs zram and denseram together for a while. zram's pool grows during
# reclaim, and can take the last free page.

modprobe zram
echo 512M >/sys/block/zram0/disksize
mkswap /dev/zram0 >/dev/null
# 100 is the default priority of both zram-generator and denseram.
/usr/bin/swapon -p 100 /dev/zram0

echo "a heap is in zram when our swap starts"
heap /dev/vda 230 fill say:/tmp/full await:/tmp/go verify >/dev/null &
first=$!
eventually test -e /tmp/full
[ "$(swap_used /dev/zram0)" -gt $((30 << 20)) ] || fail "zram holds too little to test anything"
denseram create s --size 640M --swap >/dev/null

echo "both take pages, until a program that never stops is killed"
for _ in 1 2; do
    # The OOM killer must choose this heap, although the first heap is just as large.
    killed sh -c 'echo 1000 >/proc/self/oom_score_adj && exec heap random 2000 fill'
done

echo "zram's pages move over"
held=$(swap_used /dev/zram0) began=$(centiseconds)
swapoff /dev/zram0
echo "measured: $((held >> 20)) MiB left zram in $((($(centiseconds) - began) / 100)) s"
touch /tmp/go
wait $first || fail "the first heap ended with status $?"
checked s
clean_kernel_log
denseram remove s
