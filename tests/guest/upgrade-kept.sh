# shellcheck shell=dash
# An earlier release keeps a directory, and is upgraded. The new release must also sync the changes from
# before the upgrade.
modprobe -q crc32c_generic || true
modprobe ext4
mkdir -p /disk /under /etc
ln -s /proc/mounts /etc/mtab
mkfs.ext4 -q /dev/vdb 64M
mount /dev/vdb /disk
mount -o bind /disk /under
mkdir -p /disk/k/folder /disk/k/deleted
for file in same log table folder/file deleted/file; do echo old >/disk/k/$file; done
ln /disk/k/log /disk/k/twin
released create k --size 32M --mount /disk/k --persist >/dev/null
echo synced >>/disk/k/log
released sync k
copy=$(stat -c %i /under/k/same)
rm -r /disk/k/deleted
mv /disk/k/folder /disk/k/moved
echo new | tee /disk/k/made /disk/k/table >>/disk/k/log
echo card >/under/k/own

denseram sync k
[ "$(readlink "/proc/$(figure k keeper_pid)/exe")" = /usr/bin/denseram ] || fail "the old keeper could not sync at shutdown"
[ "$(denseram status k --json | sed -n 's/.*"syncs": \([0-9]*\).*/\1/p')" = 2 ] || fail "the history is lost"
denseram remove k
found=$(cd /disk/k && grep -r . . | sed 's|^\./||' | sort | xargs)
wanted='log:new log:old log:synced made:new moved/file:old own:card same:old table:new twin:new twin:old twin:synced'
[ "$found" = "$wanted" ] || fail "it holds $found"
[ "$(stat -c %i /disk/k/same)" = "$copy" ] || fail "a file that did not change was written again"
nothing_is_left
