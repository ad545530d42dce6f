# shellcheck shell=bash
# Tests that nothing makes syncs fail for ever, such as a full disk or a name that cannot be stored, and that
# a sync does not endanger the machine's memory.

peak_mib() {
    /usr/bin/time -o kib -f %M denseram sync k
    echo $(($(tail -n 1 kib) >> 10))
}

many_files_and_a_deep_tree_take_little_memory() {
    card 2G mkfs.ext4 -q -N 250000
    denseram create k --size 1G --mount card/k --persist >/dev/null
    python3 -c "
import os
os.chdir('card/k')
for number in range(200_000):
    if number % 500 == 0: os.mkdir(str(number // 500))
    os.mknod(f'{number // 500}/{number:032x}')
for _ in range(700): os.mkdir('d' * 255); os.chdir('d' * 255)"
    for change in true 'touch card/k/one' 'chmod -R g+w card/k' 'find card/k -mindepth 1 -delete'; do
        $change
        local peak
        peak=$(peak_mib)
        echo "measured: $peak MiB after $change"
        ((peak <= 32))
        is "$(find card/k -printf . | wc -c)" "$(find under/k -name .denseram-sync -prune -o -printf . | wc -c)"
    done
}

a_sync_may_be_killed_like_any_program() {
    card 32M
    keep
    touch card/k/file
    has 'write\(.*oom_score_adj>, "0"' "$(strace -y -e write denseram sync k 2>&1)"
}

deleting_and_cutting_logs_frees_a_full_card() {
    card 32M
    text 8M | tee card/k/old >card/k/cut
    keep
    for change in 'rm card/k/old' 'truncate -s 0 card/k/cut'; do
        cat /dev/zero >>card/other 2>/dev/null || true
        text 2M >>card/k/today
        refuses 'No space left' denseram sync k
        $change
        denseram sync k
        diff -r -x .denseram-sync {card,under}/k
    done
}

a_lack_of_room_parts_no_database_from_its_journal() {
    card 32M
    echo old >card/k/db
    text 8M >card/k/db-wal
    text 1M >card/k/old
    keep
    cp -r card/k before
    cat /dev/zero >card/other 2>/dev/null || true
    text 4M >>card/k/db
    rm card/k/{db-wal,old}
    refuses 'No space left' denseram sync k
    diff -r -x .denseram-sync before under/k
}

what_the_card_can_never_hold_is_named_and_holds_up_nothing() {
    card 320M mkfs.xfs -q
    keep
    echo new >card/k/log
    ln -s "$(printf 'x/%.0s' {1..600})" card/k/link
    python3 -c "
import os
os.chdir('card/k')
for _ in range(2100): os.mkdir('d'); os.chdir('d')"
    refuses '"link" cannot be stored underneath.*|2048 levels deep' denseram sync k
    is new "$(cat under/k/log)"
    is 2048 "$(find under/k -name d -printf . | wc -c)"
    refuses 'remove --force' denseram remove k
    rm -r card/k/{link,d}
    denseram remove k
    is log "$(ls -A card/k)"
}

an_attribute_that_the_card_cannot_hold_is_named() {
    card 64M mkfs.ext4 -q -b 1024
    keep
    echo new >card/k/file
    python3 -c "import os; os.setxattr('card/k/file', 'user.long', bytes(3000))"
    has '"file" is stored underneath without its attribute user.long' "$(denseram remove k 2>&1)"
    is file:new "$(files)"
}

a_read_only_disk_still_syncs() {
    card 32M
    keep
    echo work >card/k/file
    mount -i -o remount,ro card/k
    denseram remove k
    is file:work "$(files)"
}

a_directory_that_went_past_its_limit_starts_again() {
    card 64M
    keep --limit 16M
    dd if=/dev/zero of=card/k/file bs=1M count=30 conv=fsync status=none
    head -c 30M /dev/urandom >noise
    dd if=noise of=card/k/file bs=1M conv=notrunc status=none
    denseram remove k
    keep --limit 16M
    cmp noise card/k/file
    has 'past its limit' "$(warnings)"
}

each_sync_is_of_one_moment_while_files_move() {
    card 64M
    keep
    # At any moment there are fifty files, each with one name and with the lines 0, 1, 2 and so on.
    python3 -c "
import os, random
os.chdir('card/k')
folders, files = ['.'], {name: ('.', 0) for name in range(50)}
for name in files: open(f'{name}.file', 'w').close()
open('../../ready', 'w').close()
for step in range(10**9):
    name, there = random.randrange(50), random.choice(folders)
    here, count = files[name]
    with open(f'{here}/{name}.file', 'a') as file: print(count, file=file)
    os.rename(f'{here}/{name}.file', f'{there}/{name}.file')
    files[name] = there, count + 1
    if len(folders) < 12:
        folders.append(f'{there}/{step}')
        os.mkdir(folders[-1])
    old, new = random.choice(folders[1:]), f'{random.choice(folders)}/{step}r'
    within = lambda path: (path + '/').startswith(old + '/')
    if not any(within(path) for path, _ in files.values()) and not any(within(path) for path in set(folders) - {old}):
        os.rmdir(old)
        folders.remove(old)
    elif not within(new):
        os.rename(old, new)
        moved = lambda path: new + path[len(old):] if within(path) else path
        folders, files = [*map(moved, folders)], {name: (moved(path), count) for name, (path, count) in files.items()}" &
    eventually test -e ready
    for _ in {1..25}; do
        denseram sync k
        is "$(seq 0 49 | xargs)" "$(find under/k -type f ! -name journal -printf '%f\n' | sort -n | sed 's/\.file$//' | xargs)"
        find under/k -name '*.file' -exec awk '$0 != FNR - 1 { exit 1 }' {} +
    done
    kill $!
    wait $! || true
    denseram sync k
    diff -r -x .denseram-sync {card,under}/k
}

a_full_card_keeps_the_old_version_of_a_replaced_file() {
    card 32M
    text 4M >card/k/saved
    keep
    cat /dev/zero >card/other 2>/dev/null || true
    text 1M >card/k/new
    mv card/k/{new,saved}
    refuses 'No space left' denseram sync k
    is $((4 << 20)) "$(stat -c %s under/k/saved)"
}

leases_whose_holder_writes_before_it_lets_go_hold_up_no_sync() {
    card 32M
    keep
    python3 "$HERE/../clients/lease_holder.py" card/k &
    eventually test -s card/k/11
    for round in 1 2 3; do
        echo $round >card/k/other
        denseram sync k
        is $round "$(cat under/k/other)"
        is cached "$(tail -q -n 1 under/k/[0-9]* | sort -u)"
    done
    kill $!
    wait $! || true
}

a_whiteout_that_an_overlay_refuses_is_named_and_holds_up_nothing() {
    card 32M
    mkdir card/{upper,work,merged}
    mount -t overlay -o lowerdir=card/k,upperdir=card/upper,workdir=card/work none card/merged
    mkdir card/merged/k
    denseram create k --size 32M --mount card/merged/k --persist >/dev/null
    mknod card/merged/k/gone c 0 0
    echo new >card/merged/k/file
    refuses '"gone" cannot be stored underneath' denseram sync k
    is file:new "$(files card/upper/k)"
}

a_sync_that_fills_btrfs_is_undone() {
    card 200M mkfs.btrfs -q
    noise() { head -c "$1" /dev/urandom; }
    noise 3000001 | tee card/k/patched >card/k/grown
    keep
    for free_and_patch in 300K:2M 3M:2M 300K:0 3M:0; do
        noise "${free_and_patch%:*}" >under/spare
        cat /dev/zero >>under/filler 2>/dev/null || true
        sync -f under
        rm under/spare
        sync -f under
        local before
        before=$(md5sum under/k/*)
        noise "${free_and_patch#*:}" | dd of=card/k/patched conv=notrunc status=none
        noise 6M >>card/k/grown
        refuses 'No space left' denseram sync k
        is "$before" "$(md5sum under/k/*)"
        rm under/filler
        sync -f under
        denseram sync k
        diff -r -x .denseram-sync {card,under}/k
    done
}
