"""Mounted disks on ublk and on FUSE, in a guest whose clock counts instructions."""

import re
from pathlib import Path

from .counted import in_guests
from .results import Results

ROUTES = ("ublk", "fuse")
START = """modprobe -a crc32c_generic ext4 fuse loop; mkdir -p /mnt /etc; ln -s /proc/mounts /etc/mtab
timed() { from=$(centiseconds); "$@" >/dev/null; echo "took $(($(centiseconds) - from))"; }
"""
PROGRAMS = ("--with", "mkfs.ext4", "--file", "/etc/mke2fs.conf")


def seconds(output: str) -> list[float]:
    return [int(time) / 100 for time in re.findall(r"^took (\d+)", output, re.MULTILINE)]


def commits(directory: Path) -> Results:
    """10,000 SQLite commits of one row, on each route"""
    load = """for mode in delete wal; do
        { echo "pragma journal_mode = $mode; create table t(text);"
          seq 10000 | sed "s/.*/insert into t values ('row & row & row & row & row & row & row & row &');/"; } >/tmp/sql
        timed sqlite3 /mnt/$mode </tmp/sql
    done"""
    places = {"tmpfs": "mount -t tmpfs none /mnt"} | {route: f"denseram create d --attach {route} --mount /mnt" for route in ROUTES}
    scripts = (f"{START}{set_up}\n{load}" for set_up in places.values())
    times = [seconds(output) for output in in_guests(directory, scripts, *PROGRAMS, "--with", "sqlite3", "--memory", "512")]
    rows = [
        [name, *(f"{own:.2f} ({own / peer:.1f}×)" for own, peer in zip(row, times[0], strict=True))]
        for name, row in zip(places, times, strict=True)
    ]
    return Results(["", "Rollback journal, s", "WAL, s"], rows)


def confined(directory: Path) -> Results:
    """writing and syncing 200 MiB of real pages in a 16 GiB guest, freely and under memory.max=128M"""
    limits = {"none": "", "1G": "--limit 1G"}
    load = """mount -t cgroup2 none /sys/fs/cgroup 2>/dev/null || true
    echo '+memory +io' >/sys/fs/cgroup/cgroup.subtree_control
    mkdir /sys/fs/cgroup/max /sys/fs/cgroup/128M; echo 128M >/sys/fs/cgroup/128M/memory.max
    dd if=/dev/vda of=/tmp/pages bs=1M count=200 skip=100 iflag=direct 2>/dev/null
    write() { echo $$ >/sys/fs/cgroup/$1/cgroup.procs; dd if=/tmp/pages of=/mnt/file bs=1M conv=fsync 2>/dev/null; }
    """
    for flags in limits.values():
        for group in ("max", "128M"):
            load += f"denseram create d --attach $route --size 1G --mount /mnt {flags}; timed write {group}\n"
            load += "echo $$ >/sys/fs/cgroup/cgroup.procs; denseram remove d\n"
    outputs = in_guests(directory, (f"{START}route={route}\n{load}" for route in ROUTES), *PROGRAMS, "--memory", "16384")
    rows = [
        [route, limit, f"{free:.2f}", f"{held:.2f}", f"{held / free:.2f}"]
        for route, times in zip(ROUTES, map(seconds, outputs), strict=True)
        for limit, free, held in zip(limits, times[::2], times[1::2], strict=True)
    ]
    return Results(["Route", "--limit", "Free, s", "Confined, s", "× free"], rows)


def pause(directory: Path) -> Results:
    """how long a sync holds a writer, with one changing file among 200,000, on each route"""
    load = """mkfs.ext4 -q -N 250000 /dev/vdb; mount /dev/vdb /mnt; mkdir /mnt/kept
    denseram create d --attach $route --size 1G --mount /mnt/kept --persist --sync-interval never
    for n in $(seq 400); do mkdir /mnt/kept/$n; (cd /mnt/kept/$n; seq 500 | xargs touch); done
    denseram sync d; echo line >/mnt/kept/log
    (last=$(centiseconds) longest=0
     until [ -e /tmp/done ]; do
        echo line >>/mnt/kept/log; usleep 5000; now=$(centiseconds)
        longest=$((now - last > longest ? now - last : longest)) last=$now
     done; echo "took $longest") &
    timed denseram sync d; touch /tmp/done; wait"""
    scripts = (f"{START}route={route}\n{load}" for route in ROUTES)
    outputs = in_guests(directory, scripts, *PROGRAMS, "--memory", "2048", "--flash", "fast")
    rows = [[route, *(f"{time:.2f}" for time in seconds(output))] for route, output in zip(ROUTES, outputs, strict=True)]
    return Results(["Route", "Sync, s", "Longest pause, s"], rows)
