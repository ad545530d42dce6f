# shellcheck shell=bash
# Tests of directories that are too large for their RAM: pass-through paths, and warnings of a full disk.

subdirectories_and_mounts_stay_underneath() {
    card 64M
    mkdir -p card/k/{old/archive,mounted}
    text 40M >card/k/old/archive/large
    mount -t tmpfs none card/k/mounted
    echo inner >card/k/mounted/file
    mount --make-rshared card
    refuses 'the largest: "old/archive/large" \(40 MiB\)' denseram create k --size 16M --mount card/k --persist
    refuses 'not a path within' keep --pass-through ../other
    for unmount in 'denseram remove k' 'umount card/k'; do
        denseram create k --size 16M --mount card/k --persist --pass-through old/archive:new >/dev/null
        is "mounted new old/archive" "$(field k '.persist.passed_through | join(" ")')"
        echo "$unmount" | tee card/k/{log,new/file} >card/k/old/archive/rotated
        is "$unmount" "$(cat under/k/old/archive/rotated)"
        # shellcheck disable=SC2086
        refuses busy $unmount 3<card/k/log
        is inner "$(cat card/k/mounted/file)"
        $unmount
        is "$unmount $unmount inner" "$(cat card/k/{log,new/file,mounted/file} | xargs)"
        is 1 "$(findmnt -rno TARGET | grep -c "^$T/card/k")"
    done
}

an_imported_set_up_starts_on_what_the_old_tool_held() {
    mkdir logs
    for zram in false true; do
        head -c 39M /dev/urandom >logs/syslog.2.gz
        printf 'SIZE=40M\nLOG_DISK_SIZE=40M\nPATH_DISK=%s\nZL2R=%s\n' "$T/logs" $zram >log2ram.conf
        denseram import log2ram.conf >own.toml
        denseram start --config own.toml
        denseram stop --config own.toml
    done
}

is_warned_of() {
    has "$1" "$(warnings disk)"
    has "warn .*$1" "$(denseram doctor || true)"
}

a_disk_that_is_nearly_full_says_so() {
    denseram create disk --size 24M --mount disk >/dev/null
    [[ $(warnings disk) != *left* ]]
    text 20M >disk/file
    is_warned_of 'nearly full.*--size'
    rm disk/file
    seq -f disk/%g 5800 | xargs touch
    is_warned_of 'inodes left'
    denseram remove disk
    denseram create disk --size 256M --limit 24M --mount disk >/dev/null
    [[ $(warnings disk) != *left* ]]
    head -c 30M /dev/urandom >disk/file || true
    sync -f disk
    is_warned_of 'nearly full.*--limit'
}

node_exporter_shows_every_metric() {
    card 32M
    keep
    mkdir text
    denseram metrics >text/denseram.prom
    local port=$((20000 + RANDOM % 10000))
    prometheus-node-exporter --collector.disable-defaults --collector.textfile --collector.textfile.directory text \
        --web.listen-address 127.0.0.1:$port &>/dev/null &
    # shellcheck disable=SC2317
    fetch() { python3 -c "import urllib.request as web; print(web.build_opener(web.ProxyHandler({})).open('http://127.0.0.1:$port/metrics').read().decode())" >served; }
    eventually fetch 2>/dev/null
    names() { grep -o '^denseram_[a-z_]*' "$1" | sort -u; }
    is "$(names text/denseram.prom)" "$(names served)"
    has '^denseram_last_sync_timestamp_seconds.* 1\.[0-9]*e\+09' "$(<served)"
    has '^denseram_available_inodes' "$(<served)"
}

a_pass_through_that_is_moved_or_unmounted_loses_nothing() {
    card 32M
    keep --pass-through old/archive:other
    mv card/k/{old,new}
    umount card/k/other
    echo work >card/k/other/file
    refuses 'written while its mount was missing' denseram remove k
    mv card/k/other/file card/k/new/archive
    denseram remove k
    is new/archive/file:work "$(files)"
}

settings_that_would_lose_files_are_refused() {
    card 32M
    refuses inline_data keep --mkfs-options='-O inline_data'
    refuses '"10M" is not a time' denseram create k --size 32M --mount card/k --persist --sync-interval 10M
}
