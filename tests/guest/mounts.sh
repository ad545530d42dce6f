# shellcheck shell=dash
# Disks on the kernel's drivers: filling a machine, small sectors, and a kept directory whose device
# dies in mid-sync.
modprobe -q crc32c_generic || true
modprobe ext4
mkdir -p /mnt /etc /disk
ln -s /proc/mounts /etc/mtab
free_mib() { df -m /mnt | awk 'END { print $4 }'; }

echo "with no limit, the disk is full before the machine is"
device=$(denseram create d --size 1G --mount /mnt --sector-size 512)
[ "$(figure d attach)" = "$ROUTE" ] || fail "$ROUTE was not chosen"
[ "$(blockdev --getss /dev/disk/by-id/denseram-d)" = 512 ] || fail "the sectors are not small"
promised=$(free_mib)
says 'No space left' dd if=/dev/urandom of=/mnt/noise bs=1M
sync /mnt/noise || fail "what was accepted is lost"
taken=$(($(stat -c %s /mnt/noise) >> 20))
echo "measured: df showed $promised MiB, and $taken were taken"
[ "$taken" -gt $((promised * 3 / 4)) ] && [ "$taken" -lt $((promised * 5 / 4)) ] || fail "df was not fair"
no_kills d
rm /mnt/noise
has_room_again() { [ "$(free_mib)" -gt $((promised * 3 / 4)) ]; }
eventually has_room_again
umount /mnt
/usr/bin/e2fsck -fn "$device" >/dev/null
denseram remove d

echo "a sync that waits for a dead device holds up neither writers nor the next start"
/usr/bin/mkfs.ext4 -q -I 256 /dev/vdb 64M
mount -t ext4 /dev/vdb /disk
keep() { denseram create k --size 64M --mount /disk/kept --persist >/dev/null; }
mkdir /disk/kept
keep
echo old >/disk/kept/file
denseram sync k
echo new >/disk/kept/file
pids="$(figure k keeper_pid) $(figure k worker_pid)"
# shellcheck disable=SC2086
kill -STOP $pids
denseram sync k 2>/dev/null &
eventually test -e /run/denseram/k.command
sleep 1
# shellcheck disable=SC2086
kill -9 $pids
keep
! wait $! || fail "the sync succeeded"
[ "$(cat /disk/kept/file)" = old ] || fail "the last sync is not there"
denseram remove k
[ "$(ls -A /disk/kept)" = file ] && [ -z "$(ls /run/denseram)" ] && [ "$(daemons)" = 0 ] || fail "something is left"
