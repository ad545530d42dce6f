# shellcheck shell=bash
# Tests of mounting through fstab and mount(8). A line for tmpfs must work with only its type changed.

# line DIRECTORY OPTIONS: creates the directory, and adds a line for it to ./fstab.
line() {
    mkdir -p "$1"
    echo "tmpfs $T/$1 denseram $2 0 0" >>fstab
}
size_mib() { echo $(($(field "$1" .size_bytes) >> 20)); }

lines_share_their_first_field_and_take_the_options_of_tmpfs() {
    line one defaults,noatime,size=41943040,huge=never,inode64,silent
    line two nosuid,defaults,nr_blocks=6k,mode=0755,mpol=local
    line three size=1G,nr_inodes=400k,users
    chmod 751 one
    mount -T fstab -a
    mount -T fstab -a
    is "tmpfs tmpfs-2 tmpfs-3" "$(denseram list -n --raw -o NAME | xargs)"
    is "40 24 751" "$(size_mib tmpfs) $(size_mib tmpfs-2) $(stat -c %a one)"
    has '^rw,nosuid,noatime' "$(findmnt -no OPTIONS two)"
    has '^rw,nosuid,nodev,noexec' "$(findmnt -no OPTIONS three)"
    (($(stat -fc %c three) >= 409600))
}

the_flags_of_mount_are_taken() {
    line disk size=16M,nosuch
    refuses '"nosuch"' mount -T fstab -f "$T/disk"
    mount -T fstab -s "$T/disk"
    umount disk
    eventually is_gone tmpfs
    unshare --mount sleep 100 &
    eventually test "/proc/$!/exe" -ef /bin/sleep
    mount -N $! -t denseram -o size=16M other "$T/disk"
    grep -q " $T/disk " "/proc/$!/mountinfo"
    refuses '' mountpoint disk
    nsenter -m -t $! umount "$T/disk"
    eventually is_gone other
}

a_disk_grows_by_a_remount_by_set_and_by_a_reload() {
    line disk size=32M
    mount -T fstab -a
    echo old >disk/file
    mount -T fstab -o remount,size=96M,noexec "$T/disk"
    text 80M >disk/more
    has noexec "$(findmnt -no OPTIONS disk)"
    denseram set tmpfs --size 160M
    text 60M >>disk/more
    refuses 'at most 256 MiB' denseram set tmpfs --size 300M --limit 100M
    mount -T fstab -o remount,noexec "$T/disk"
    refuses 'cannot shrink' mount -T fstab -o remount,size=64M "$T/disk"
    is "160 null old $((140 << 20))" "$(size_mib tmpfs) $(field tmpfs .limit_bytes) $(cat disk/file) $(stat -c %s disk/more)"

    card 64M
    configure() { printf '[device.k]\nmount = "%s"\npersist = true\nsize = "%s"\nsync-interval = "%s"\n' "$T/card/k" "$@" >own.toml; }
    configure 16M never
    denseram start --config own.toml
    configure 128M 1s
    has 'changed size, sync-interval' "$(denseram start --config own.toml)"
    text 40M >card/k/file
    eventually cmp -s {card,under}/k/file
    denseram set k --sync-interval never
    is 0 "$(field k .persist.interval_seconds)"
}
