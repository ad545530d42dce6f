# shellcheck shell=bash
# Tests of conflicts with other programs, and of crashes. A sync must never destroy bytes that it did not
# write, and never drop the only good copy of a file.

whoever_would_go_on_with_the_hidden_copy_is_named() {
    card 32M
    mkdir card/k/part
    echo text >card/k/part/file
    (cd card/k/part && refuses 'working directory' denseram create k --size 32M --mount "$T/card/k" --persist)
    refuses 'a file open' keep 3<card/k/part
    cp /bin/sleep card/k
    card/k/sleep 100 &
    eventually grep -q card/k/sleep "/proc/$!/maps"
    refuses 'a file mapped' keep
    kill $!
    wait $! || true
    mount --mkdir --bind card/k/part bound
    refuses 'bound is a bind mount' keep
    unshare --mount sleep 100 &
    eventually test "/proc/$!/exe" -ef /bin/sleep
    umount bound
    refuses 'bound is a bind mount' keep
    keep --pass-through part
}

both_versions_are_kept() {
    card 32M
    mkdir card/k/{folder,deleted}
    for file in both below removed touched folder/file deleted/file; do echo old >card/k/$file; done
    keep
    for file in both new; do echo ram >>card/k/$file; done
    rm -r card/k/{removed,deleted}
    for file in both below removed new own deleted/{file,own}; do echo card >"under/k/$file"; done
    touch under/k/touched
    rm -r under/k/folder
    echo card >under/k/folder
    has '"both" was also written underneath' "$(denseram sync k 2>&1)"
    has 'kept underneath as "new.denseram-conflict"' "$(warnings)"
    echo again >under/k/below
    denseram remove k
    is "below.denseram-conflict-2:again below.denseram-conflict:card below:old both.denseram-conflict:card both:old both:ram \
file.denseram-conflict:card folder.denseram-conflict:card folder/file:old new.denseram-conflict:card new:ram \
own.denseram-conflict:card own:card removed:card touched:old" "$(files)"
}

a_damaged_copy_is_written_again() {
    card 32M
    mkdir card/k/folder
    for file in deleted emptied folder/file linked; do echo old >card/k/$file; done
    ln card/k/{linked,twin}
    keep
    rm -r under/k/{deleted,folder,twin}
    : >under/k/emptied
    denseram remove k
    is "deleted:old emptied:old folder/file:old linked:old twin:old" "$(files)"
    [[ card/k/linked -ef card/k/twin ]]
}

an_interrupted_sync_deletes_nothing_of_others() {
    card 32M
    keep
    echo card >under/k/own
    for call in 'fdatasync 1' 'syncfs 4' 'fdatasync 2' 'rename 1' 'renameat 2' 'fdatasync 3' 'unlinkat 1'; do
        echo "$call" >card/k/new
        mv card/k/{new,file}
        # shellcheck disable=SC2086
        killed_sync $call || true
        denseram sync k
        is "file:$call own:card" "$(files)"
    done
}

a_power_cut_brings_back_no_slot_of_an_earlier_sync() {
    card 32M
    echo first >card/k/a
    echo second >card/k/b
    keep
    rm card/k/a
    denseram sync k
    rm card/k/b
    # This is the first flush of the card. Only the journal's records have reached the card before it.
    killed_sync syncfs 4
    lose_ram
    xfs_io -x -c shutdown card
    denseram remove k
    umount under card
    mount -o loop card.img card
    keep
    is b:second "$(files card/k)"
}

what_is_written_after_a_crash_outlives_the_journal() {
    card 32M
    echo old >card/k/log
    text 20000 >card/k/table
    keep
    echo ram >>card/k/log
    killed_sync utimensat 1
    lose_ram
    echo card >>card/k/log
    keep
    is "old" "$(cat card/k/log)"
    is "old ram card" "$(xargs <card/k/log.denseram-conflict)"

    echo ram | dd of=card/k/table conv=notrunc status=none
    killed_sync rename 1
    lose_ram
    echo card | dd of=card/k/table conv=notrunc status=none
    keep
    is "ram card" "$(head -qn 1 card/k/table{,.denseram-conflict} | xargs)"
}

unmounting_ends_it() {
    card 32M
    keep
    text 20M >card/k/bulk
    echo first >card/k/file
    umount card/k
    is first "$(cat card/k/file)"
    is_gone k
    keep
    echo second >card/k/file
    umount -i card/k
    eventually is_gone k
    is second "$(cat card/k/file)"
}

an_unmount_whose_sync_fails_keeps_the_data() {
    card 32M
    keep
    echo work >card/k/file
    mount -o remount,ro card
    refuses 'Read-only' umount card/k
    umount -i card/k
    eventually grep -q 'stays for now' run/k.log
    has 'last sync failed' "$(warnings)"
    mount -o remount,rw card
    eventually is_gone k
    is "file:work" "$(files)"
}

the_journals_name_costs_no_file() {
    card 32M
    mkdir -m 700 card/k/.denseram-sync
    echo mine >card/k/.denseram-sync/1
    refuses 'rename it' keep
    mv card/k/{.denseram-sync,folder}
    keep
    mv card/k/{folder,.denseram-sync}
    denseram remove k
    is ".denseram-sync.own/1:mine" "$(files)"
}

a_journal_of_format_1_is_settled() {
    for sync in 'undone folder/moved:old gone/file:old log:old table:old' 'committed log:more log:old made:new table:new there/moved:old'; do
        tar -xzf "$HERE/../fixtures/formats/journal-1/${sync%% *}.tar.gz"
        denseram create k --size 16M --mount k --persist >/dev/null
        denseram remove k
        is "${sync#* }" "$(files k)"
        rm -r k
    done
}

copies_that_were_linked_underneath_part_again() {
    card 32M
    echo same | tee card/k/a >card/k/b
    keep
    ln -f under/k/{a,b}
    for file in a b; do echo $file >>card/k/$file; done
    denseram remove k
    is "a:a a:same b:b b:same" "$(files)"
}

a_directory_that_is_remade_after_a_crash_is_kept() {
    card 32M
    mkdir card/k/folder
    echo old >card/k/folder/file
    keep
    rm -r card/k/folder
    killed_sync syncfs 5
    lose_ram
    mkdir card/k/folder
    echo card >card/k/folder/file
    keep
    is "folder.denseram-conflict/file:card folder/file:old" "$(files)"
}

a_file_that_became_a_directory_after_a_crash_blocks_no_start() {
    card 32M
    text 20000 >card/k/table
    keep
    echo ram | dd of=card/k/table conv=notrunc status=none
    killed_sync rename 1
    lose_ram
    rm card/k/table
    mkdir card/k/table
    echo card >card/k/table/file
    keep
    is "table/file:card" "$(files card/k)"
}
