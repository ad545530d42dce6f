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

echo "a sync that waits for a dead device goes on at the next verb"
/usr/bin/mkfs.ext4 -q -I 256 /dev/vdb 64M
mount -t ext4 /dev/vdb /disk
mkdir /disk/kept
keep() { denseram create k --size 64M --mount /disk/kept --persist >/dev/null; }
# Kills all of the device's processes while a sync and a write wait for the device.
kill_in_sync() {
    echo "$1" >/disk/kept/file
    pids=$(processes_of k)
    # shellcheck disable=SC2086
    kill -STOP $pids
    denseram sync k 2>/dev/null &
    syncing=$!
    eventually test -e /run/denseram/k.command
    sleep 1
    # shellcheck disable=SC2086
    kill -9 $pids
}
keep
kill_in_sync first
denseram remove k
wait $syncing
[ "$(cat /disk/kept/file)" = first ] || fail "the file was not synced"

echo "if its region is gone too, requests fail, and the next start is not held up"
keep
region=$(sed -n 's/.*"region": *\([0-9]*\).*/\1/p' /run/denseram/k.json)
ipcrm -m "$region"
kill_in_sync second
says 'its data with them' denseram set k --algorithm lz4
! wait $syncing || fail "the sync succeeded"
! { echo more >>/disk/kept/file; } 2>/dev/null || fail "a dead disk accepts writes"
grep -q 'its requests fail' /run/denseram/k.log || fail "the log does not say why"
keep
[ "$(cat /disk/kept/file)" = first ] || fail "the last sync is not there"
denseram remove k
[ "$(ls -A /disk/kept)" = file ] || fail "something is left underneath"

echo "a disk grows while it is in use"
denseram create g --size 32M --mount /mnt >/dev/null
exec 3>/mnt/file
denseram set g --size 256M
dd if=/dev/zero bs=1M count=200 2>/dev/null >&3
exec 3>&-
sync /mnt/file
[ "$(stat -fc %c /mnt)" -ge 16384 ] || fail "it has got no inodes"
denseram remove g
nothing_is_left
