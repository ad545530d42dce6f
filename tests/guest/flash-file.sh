# shellcheck shell=dash
# Swap spills to a small backing file on ext4. It passes its write budget and collects garbage, until both RAM
# and the file are full.
modprobe -a crc32c_generic ext4
mkfs.ext4 -q -E nodiscard /dev/vdb 320M >/dev/null
mkdir -p /mnt
mount /dev/vdb /mnt
denseram create s --size 1G --swap --limit 32M --algorithm lz4 \
    --backing /mnt/flash --backing-size 232M --write-budget 0 >/dev/null
heap random 200 fill until:/tmp/stop verify &
is_collecting() { [ "$(figure s backing_collected_bytes)" -gt $((1 << 20)) ]; }
eventually is_collecting
kill_and_wait s worker_pid
touch /tmp/stop
wait $!
no_kills s
denseram status s | grep -q 'warning.*budget' || fail "status does not tell of the budget"
echo "measured: $(($(figure s backing_collected_bytes) >> 20)) of $(($(figure s backing_written_bytes) >> 20)) MiB were written by collection"

killed heap random 2000 fill
heap random 180 fill verify
denseram remove s
clean_kernel_log
