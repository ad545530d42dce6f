# shellcheck shell=dash
# Zeros, which take no RAM, are overwritten with random bytes, far past the limit and until the machine runs
# out of memory.
modprobe -a crc32c_generic ext4
mkdir -p /mnt /etc
dmesg -n 1
device=$(denseram create d --size 512M --limit 32M --mount /mnt)
dd if=/dev/zero of=/mnt/file bs=1M count=260 conv=fsync 2>/dev/null
# Give the OOM killer a victim. Killing this heap frees enough memory for the rest of the test, and killing dd
# would not.
heap text 24 fill lock say:/tmp/full await:/tmp/never >/dev/null &
echo 500 >/proc/$!/oom_score_adj
echo -1000 >/proc/self/oom_score_adj
eventually test -e /tmp/full
status=0
sh -c 'echo 1000 >/proc/self/oom_score_adj; exec dd if=/dev/urandom of=/mnt/file bs=1M count=260 conv=notrunc' 2>/dev/null || status=$?
[ $status = 137 ] || fail "the writer ended with $status, not by a kill"
kill -9 $! 2>/dev/null || true
sync /mnt/file || fail "what was accepted is lost"

[ "$(cat "/sys/fs/ext4/${device#/dev/}/errors_count")" = 0 ] || fail "ext4 has had errors"
! dmesg | grep -E 'I/O error|space allocation error' || fail "a write was refused"
echo "measured: $(($(figure d memory_bytes) >> 20)) MiB were held when the writer was killed"
[ "$(figure d memory_bytes)" -gt $((120 << 20)) ] || fail "the writer was killed early"
rm /mnt/file
echo text >/mnt/small
sync /mnt/small
denseram remove d
nothing_is_left
