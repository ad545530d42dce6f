# shellcheck shell=dash
# One boot of tools/tests/power-cuts. It prints what it finds in the kept directory, changes that,
# prints the result, and ends in mid-sync. The guest then resets with nothing written out.
modprobe -q crc32c_generic || true
modprobe ext4
mkdir -p /disk /etc
ln -s /proc/mounts /etc/mtab
mount -t ext4 /dev/vdb /disk
denseram create k --size 64M --mount /disk/kept --persist >/dev/null
cd /disk/kept || exit
describe() {
    { find . -exec stat -c '%N %F %a %u %y' {} + && find . -type f -exec md5sum {} +; } | sort | md5sum | cut -c1-32
}
echo "found $(describe)"

# The offset depends on SEED, so each boot copies different data.
copy() { dd if=/dev/vda skip=$((SEED % 9973 * 97 + $2)) count="$2" of="$1" conv=notrunc seek="${3:-0}" 2>/dev/null; }
mkdir -p "directory$((SEED % 3))/inner"
for number in 1 2 3; do
    copy "directory$((SEED % 3))/inner/$number" $((number * 90))
    head -c $((SEED % 7 * 999 + 1)) /dev/urandom >>"log$number"
done
copy database 40 $((SEED % 11 * 24))
mv log3 "log3.$((SEED % 2))"
rm -rf "directory$(((SEED + 1) % 3))"
ln -f log1 "link$((SEED % 2))"
ln -sf "$SEED" symlink
chown "$((SEED % 5))" log2
echo "made $(describe)"

if strace -o /dev/null -e "inject=$CALL:signal=KILL:when=$WHEN" denseram sync k; then echo synced; fi
# Syncing another file commits ext4's journal, including any changes that the interrupted sync made.
if [ $((SEED % 2)) = 0 ]; then echo "$SEED" >/disk/other && sync /disk/other; fi
