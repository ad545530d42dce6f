# shellcheck shell=bash
# Tests of features that only some file systems underneath have, such as XFS, btrfs and overlayfs.
# kept_model.py tests what they all have in common.

acls_on_xfs() {
    card 320M mkfs.xfs -q
    touch card/k/old
    setfacl -m u:77:rwx card/k/old
    keep
    install -m 600 /dev/null card/k/new
    setfacl -m u:77:rw card/k/new
    setfacl -x u:77 card/k/old
    denseram sync k
    echo more | tee -a card/k/new >>card/k/old
    local wanted
    wanted=$(getfacl -cn card/k/{old,new})
    denseram remove k
    is "$wanted" "$(getfacl -cn card/k/{old,new})"
}

a_project_quota_is_passed_through_and_a_late_one_jams_nothing() {
    card 320M mkfs.xfs -q
    mkdir card/k/{site,late}
    xfs_io -c 'chproj 7' -c 'chattr +P' card/k/site
    keep
    echo new | tee card/k/site/file >card/k/late/file
    is "site/file:new" "$(files)"
    xfs_io -c 'chproj 8' -c 'chattr +P' under/k/late
    refuses '"late" has got a project quota' denseram sync k
    xfs_io -c 'chproj 0' -c 'chattr -P' under/k/late
    denseram remove k
    is "late/file:new site/file:new" "$(files)"
}

flags_and_subvolumes_on_btrfs() {
    card 200M mkfs.btrfs -q
    mkdir card/k/{packed,plain}
    chattr +c card/k/packed
    chattr +C card/k/plain
    btrfs -q subvolume create card/k/volume
    keep
    mkdir card/k/plain/new
    echo new | tee card/k/{packed,plain,plain/new,volume}/file >card/k/file
    denseram remove k
    is "c C C" "$(lsattr card/k/{.,packed,plain,plain/new}/file | cut -d ' ' -f 1 | tr -d - | xargs)"
    is new "$(cat card/k/volume/file)"
}

the_partitions_restrictions_hold() {
    card 32M
    mount -o remount,noexec card
    echo "k $T/card/k denseram defaults,size=32M,persist 0 0" >fstab
    mount -T fstab -a
    has noexec "$(findmnt -no OPTIONS card/k)"
    umount card/k
    keep --mount-options exec
    cp /bin/true card/k
    card/k/true
}

overlay() {
    mkdir -p card/{lower/k,upper,work,all}
    mount -t overlay none -o lowerdir=card/lower,upperdir=card/upper,workdir=card/work card/all
    denseram create k --size 64M --mount card/all/k --persist >/dev/null
}

links_and_directories_of_an_overlays_lower_layer() {
    card 64M
    mkdir -p card/lower/k/{moved/inner,deleted}
    echo old | tee card/lower/k/{moved/inner,deleted}/file >card/lower/k/one
    ln card/lower/k/{one,two}
    overlay
    mv card/all/k/{moved,there}
    rm -r card/all/k/deleted
    for word in more last; do
        echo $word >>card/all/k/one
        denseram sync k
    done
    denseram remove k
    is "one:last one:more one:old there/inner/file:old two:last two:more two:old" "$(files card/all/k)"
}

a_failed_write_below_an_overlay_fails_the_sync() {
    mount --mkdir -t tmpfs -o size=100M none small
    truncate -s 64M made
    mkfs.ext4 -q -b 4096 -E nodiscard,lazy_itable_init=0,lazy_journal_init=0 made
    cp --sparse=never made small/image
    mount --mkdir -o loop small/image card
    overlay
    sync -f card
    fstrim card
    cat /dev/zero >small/filler 2>/dev/null || true
    head -c 4M /dev/urandom >card/all/k/file
    refuses 'was not synced' denseram sync k
}

an_undo_on_an_overlay_keeps_what_was_written_since() {
    card 64M
    mkdir -p card/lower/k/folder
    echo old >card/lower/k/folder/file
    overlay
    rm -r card/all/k/folder
    killed_sync syncfs 5
    mount --mkdir --bind card/all below
    mkdir below/k/folder
    echo card >below/k/folder/file
    denseram remove k
    has ":card" "$(files card/all/k)"
}

encryption_on_ext4() {
    card 32M mkfs.ext4 -q -O encrypt
    encrypt() { xfs_io -c "set_encpolicy $(head -c 64 /dev/urandom | xfs_io -c add_enckey card | awk '{ print $NF }')" "$1"; }
    mkdir card/k/{secret,late}
    encrypt card/k/secret
    keep
    echo new | tee card/k/secret/file >card/k/late/file
    is "secret/file:new" "$(files)"
    encrypt under/k/late
    refuses '"late" has got .*encryption' denseram sync k
    rmdir under/k/late
    denseram remove k
    is "late/file:new secret/file:new" "$(files)"

    mkdir card/k/secret/other
    denseram create k --size 32M --mount card/k/secret --persist >/dev/null
    echo more >card/k/secret/other/file
    denseram remove k
    is "file:new other/file:more" "$(files card/k/secret)"
}

an_undo_on_an_overlay_restores_a_directory_whose_number_was_reused() {
    card 64M
    mkdir -p card/lower/k/folder
    touch card/lower/k/folder/{a,b}
    chown 77 card/lower/k/folder
    overlay
    rm -r card/all/k/folder
    mkdir card/all/k/other
    killed_sync renameat 3
    lose_ram card/all/k
    denseram create k --size 64M --mount card/all/k --persist >/dev/null
    is "755 77" "$(stat -c '%a %u' card/all/k/folder)"
}

deleting_a_large_file_of_an_overlays_lower_layer_needs_no_room() {
    card 32M
    mkdir -p card/lower/k
    text 20M >card/lower/k/large
    overlay
    rm card/all/k/large
    echo new >card/all/k/file
    denseram remove k
    is "file:new" "$(files card/all/k)"
}
