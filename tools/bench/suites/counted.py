"""Beside zram in counted instructions: the guest's clock advances a nanosecond for each.

Such times repeat whatever the host's load, so guests may share the machine. They leave out cache
misses and the true cost of a context switch, and the emulated processor has no vectors beyond SSE2.
"""

import json
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from .common import guest
from .results import Chart, Results
from .swap import denseram_swap, zram_swap

ON_NBD = "--attach nbd-device"
TUNED = "echo 0 >/proc/sys/vm/page-cluster; echo 150 >/proc/sys/vm/swappiness\n"
# How to print the size that a heap reached, for each way in which the heap can end.
ENDINGS = {"killed": "{:.0f}", "stalled": "{:.0f}, then stalled", "disk-ended": "at least {:.0f}"}


class Workset(NamedTuple):
    """What tests/guest/workset.c prints."""

    outcome: str
    filled_mib: float
    fill_s: float
    work_s: float
    faults: float
    median_us: float


def in_guests(directory: Path, scripts: Iterable[str], *options: str, reads_image: bool = False) -> list[str]:
    # With sleep=off, an idle guest's clock jumps to its next timer. Each read of the image would then seem to take
    # up to a second, in which pages would age and be recompressed for free.
    clock = "shift=0" if reads_image else "shift=0,sleep=off"
    counted = ("--cpus", "1", "--timeout", "3600", "--qemu-arg", "-icount", "--qemu-arg", clock)
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda script: guest(directory, script, *counted, *options), scripts))


def worksets(directory: Path, set_ups: dict[str, str], arguments: str, *options: str) -> dict[str, Workset]:
    scripts = (f"{TUNED}{set_up}workset {arguments} || true" for set_up in set_ups.values())
    lines = (output.split("WORKSET")[1].split() for output in in_guests(directory, scripts, *options, reads_image=True))
    return {name: Workset(line[0], *map(float, line[1:6])) for name, line in zip(set_ups, lines, strict=True)}


def workset(directory: Path) -> Results:
    """a program with a skewed working set: a 320 MiB heap in 256 MiB"""
    set_ups = {
        "zram lz4": zram_swap("lz4"),
        "zram zstd": zram_swap("zstd"),
        "denseram": denseram_swap(),
        "denseram, NBD device": denseram_swap(ON_NBD),
    }
    runs = worksets(directory, set_ups, "320 200000")
    peer, rows = runs["zram lz4"], []
    for name, run in runs.items():
        if run.outcome != "ok":
            raise SystemExit(f"benchmark: on {name} the program ended as {run.outcome}")
        rows.append([
            name,
            f"{run.fill_s:.2f} ({run.fill_s / peer.fill_s:.2f}×)",
            f"{run.work_s:.2f} ({run.work_s / peer.work_s:.2f}×)",
            f"{run.faults:,.0f}",
            f"{run.median_us:.0f} ({run.median_us / peer.median_us:.2f}×)",
        ])
    return Results(["", "Fill, s", "Work, s", "Faults", "Median fault, µs"], rows)


def read_ahead(directory: Path) -> Results:
    """a scan of a 320 MiB heap in 256 MiB, and the working set, with and without the kernel's read-ahead"""
    set_ups = {
        "zram lz4": zram_swap("lz4"),
        "denseram": denseram_swap(),
        "denseram, page-cluster 3": denseram_swap() + "echo 3 >/proc/sys/vm/page-cluster\n",
    }
    load = "heap /dev/vda 320 fill verify; workset 320 200000"
    outputs = in_guests(directory, (TUNED + set_up + load for set_up in set_ups.values()), reads_image=True)
    rows = [
        [name, re.findall(r"verify\D+([0-9.]+)", output)[0], output.split("WORKSET")[1].split()[3]]
        for name, output in zip(set_ups, outputs, strict=True)
    ]
    return Results(["", "Scan, s", "Work, s"], rows)


def capacity(directory: Path) -> Results:
    """the largest heap that a 192 MiB guest fills, with no page twice"""
    set_ups = {
        "zram lz4": zram_swap("lz4"),
        "zram zstd": zram_swap("zstd"),
        "denseram": denseram_swap(),
        "denseram, NBD device": denseram_swap(ON_NBD),
    }
    runs = worksets(directory, set_ups, "1280 0", "--memory", "192")
    for name, run in runs.items():
        if run.outcome not in ENDINGS:
            raise SystemExit(f"benchmark: on {name} the program ended as {run.outcome}")
    sizes = {name: run.filled_mib for name, run in runs.items()}
    rows = [
        [name, ENDINGS[runs[name].outcome].format(size)]
        + [f"{size / sizes[peer]:.2f}" for peer in ("zram lz4", "zram zstd")]
        for name, size in sizes.items()
    ]
    chart = Chart("The largest heap on a machine with 192 MiB of RAM, in MiB", sizes)
    return Results(["", "MiB", "× zram lz4", "× zram zstd"], rows, chart)


def hog(directory: Path) -> Results:
    """the time until a program that fills RAM with random bytes is killed"""
    set_ups = {"zram lz4": zram_swap("lz4"), "zram zstd": zram_swap("zstd"), "denseram": denseram_swap()}
    load = 'from=$(centiseconds); killed heap random 2000 fill; echo "took $(($(centiseconds) - from))"'
    outputs = in_guests(directory, (set_up + load for set_up in set_ups.values()))
    times = [int(re.findall(r"took (\d+)", output)[0]) / 100 for output in outputs]
    rows = [[name, f"{time:.1f}", f"{time / times[0]:.2f}"] for name, time in zip(set_ups, times, strict=True)]
    return Results(["", "Seconds", "× zram lz4"], rows)


def compare(directory: Path) -> Results:
    """denseram compare --zram, on 64 MiB of real pages"""
    script = """modprobe -a crc32c_generic ext4; modprobe zram num_devices=0
        dd if=/dev/vda of=/tmp/pages bs=1M count=64 iflag=direct 2>/dev/null
        TERM=dumb denseram compare --zram -s 64 -n 0 -f --data /tmp/pages --format json /tmp 2>/dev/null"""
    [output] = in_guests(directory, [script], "--memory", "768", "--with", "mkfs.ext4")
    runs = {run["name"]: run for run in json.loads(output)["runs"]}
    ours, theirs = runs["denseram"], runs["zram"]
    phases = {
        "Write, MiB/s": ("put_block", 1024),
        "Rewrite, MiB/s": ("rewrite", 1024),
        "Read, MiB/s": ("get_block", 1024),
        "Seeks a second": ("seeks", 1),
    }
    figures = {name: [run["phases"][key]["rate"] / unit for run in (theirs, ours)] for name, (key, unit) in phases.items()}
    figures["RAM held, MiB"] = [run["memory_bytes"] / (1 << 20) for run in (theirs, ours)]
    rows = [[name, f"{peer:,.0f}", f"{own:,.0f}", f"{own / peer:.2f}"] for name, (peer, own) in figures.items()]
    return Results(["", "zram lz4", "denseram", "× zram"], rows)
