# shellcheck shell=bash
# Tests that a sync reproduces awkward names, links and attributes.

numbered_names_are_synced_through_many_renames() {
    card 64M
    keep
    python3 "$HERE/../clients/kept_churn.py" k card/k under/k 1 10
}

an_overlays_upper_layer_means_the_same_after_a_restart() {
    card 32M
    keep
    mkdir -p lower/{emptied,old} card/k/{upper,work}
    for name in emptied/deleted old/moved private; do echo data >"lower/$name"; done
    overlay() { mount --mkdir -t overlay -o lowerdir=lower,upperdir=card/k/upper,workdir=card/k/work,index=on,redirect_dir=on,metacopy=on none merged; }
    overlay
    rm -r merged/emptied
    mkdir merged/emptied
    mv merged/{old,new}
    chmod 600 merged/private
    umount merged
    denseram remove k
    keep
    overlay
    is 'new/moved:data private:data' "$(files merged)"
    umount merged
}

an_attribute_may_grow_into_the_room_that_another_gives_up() {
    card 32M mkfs.ext4 -q -b 4096
    keep
    touch card/k/file
    set_sizes() { python3 -c "import os; [os.setxattr('card/k/file', 'user.' + name, bytes(size)) for name, size in $1]"; }
    set_sizes "[('a', 200), ('b', 3000)]"
    denseram sync k
    set_sizes "[('b', 200), ('a', 3000)]"
    denseram sync k
    is '3000 200' "$(python3 -c "import os; print(*(len(os.getxattr('under/k/file', 'user.' + name)) for name in 'ab'))")"
}

more_than_half_of_the_most_hard_links_are_renamed_at_once() {
    card 64M mkfs.ext4 -q -b 4096
    keep
    mkdir card/k/{old,new}
    echo data >card/k/file
    python3 -c "import os; [os.link('card/k/file', f'card/k/old/{number}') for number in range(33000)]"
    denseram sync k
    python3 -c "import os; [os.rename(f'card/k/old/{number}', f'card/k/new/{number}') for number in range(33000)]"
    denseram sync k
    is 33001 "$(stat -c %h under/k/new/0)"
    is 33001 "$(find under/k -samefile under/k/file | wc -l)"
    is '' "$(ls under/k/old)"
    is data "$(cat under/k/file)"
}

a_new_generation_number_loses_no_copy() {
    card 32M
    # ext4 refuses to change a generation number if it has checksums.
    keep --mkfs-options '-O ^metadata_csum'
    mkdir -p card/k/{one,two/inner}
    echo data | tee card/k/one/file >card/k/two/inner/file
    denseram sync k
    chattr -v 5 card/k/one/file card/k/two/inner
    denseram sync k
    is 'one/file:data two/inner/file:data' "$(files)"
    chattr -R -v 6 card/k
    denseram sync k
    is 'one/file:data two/inner/file:data' "$(files)"
    echo new >card/k/top
    denseram sync k
    is 'one/file:data top:new two/inner/file:data' "$(files)"
}
