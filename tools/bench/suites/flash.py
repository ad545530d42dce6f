"""The flash tier."""

import random
import statistics
import time
from pathlib import Path

from . import common
from .common import IMAGE, MIB, PAGE, ask, figure, kernel_bytes, run
from .results import Chart, Results
from .swap import denseram_swap, seconds_of

HEAP_MIB = 544


def overflow(directory: Path) -> list[list[str]]:
    before, size = kernel_bytes(), IMAGE.stat().st_size
    flags = ["--limit", "48M", "--backing", str(directory / "overflow"), "--backing-size", "512M"]
    with common.denseram("--nbd", directory / "socket", *flags) as uri:
        run("nbdcopy", IMAGE, uri)
        ram, written = kernel_bytes() - before, figure("backing_written_bytes")
    return [
        ["The image through a 48 MiB limit: RAM, MiB", f"{ram / MIB:.1f}"],
        ["Its bytes on flash for each byte of data", f"{written / size:.3f}"],
    ]


def amplification(directory: Path) -> list[list[str]]:
    dice, backing = random.Random(1), 128 * MIB
    flags = ["--limit", "16M", "--backing", str(directory / "worn"), "--backing-size", str(backing)]
    with common.disk(*flags) as disk:
        pages = 0
        while figure("backing_bytes") < backing * 0.7:
            disk.write(pages, 256)
            pages += 256
        totals = []
        # The first round brings the log to its steady state.
        for _ in range(2):
            for _ in range(3 * pages):
                disk.write(dice.randrange(pages))
            totals.append((figure("backing_written_bytes"), figure("backing_collected_bytes")))
        written, collected = (after - before for before, after in zip(*totals, strict=True))
        title = f"Write amplification, {figure('backing_bytes') / backing:.0%} full"
    return [[title, f"{written / (written - collected):.2f}"]]


def hot_set(directory: Path) -> list[list[str]]:
    dice = random.Random(1)
    with common.disk("--limit", "48M", "--backing", directory / "cold") as disk:
        for first in range(0, disk.pages, 256):
            disk.write(first, 256)
        hot = dice.sample(range(disk.pages), 96 * MIB // PAGE)
        for _ in range(8):
            before = figure("backing_read_pages")
            for page in dice.sample(hot, len(hot)):
                disk.check(page)
        share = (figure("backing_read_pages") - before) / len(hot)
        ask("writeback", "--all")
        times = []
        for page in dice.sample(range(disk.pages), 5000):
            began = time.perf_counter()
            disk.check(page)
            times.append((time.perf_counter() - began) * 1e6)
    cuts = statistics.quantiles(times, n=100)
    return [
        ["A scattered hot set of 96 MiB: reads from flash in the eighth pass", f"{share:.2%}"],
        ["Reading a page from flash, through the block device: p50, p99", f"{cuts[49]:.0f}, {cuts[98]:.0f} µs"],
    ]


def wear(directory: Path) -> Results:
    """bytes written, write amplification and a hot set, on a backing file (needs root)"""
    return Results(["", "Measured"], overflow(directory) + amplification(directory) + hot_set(directory))


def rates_at_the_limit(directory: Path, *flags: str) -> list[float]:
    """MiB/s of a device that is full already: the image's second half in order, then random pages."""
    dice = random.Random(1)
    with common.disk("--limit", "48M", "--backing", directory / "spent", *flags) as disk:
        half = disk.pages // 512 * 256
        for first in range(0, half, 256):
            disk.write(first, 256)
        began = time.perf_counter()
        for first in range(half, 2 * half, 256):
            disk.write(first, 256)
        in_order = time.perf_counter() - began
        for _ in range(half // 2):
            disk.write(dice.randrange(2 * half), source=dice.randrange(2 * half))
        at_random = time.perf_counter() - began - in_order
    return [half * PAGE / MIB / in_order, half // 2 * PAGE / MIB / at_random]


def spent_budget(directory: Path) -> Results:
    """writes at the limit with the write budget spent, beside none (needs root)"""
    free, spent = (rates_at_the_limit(directory, *flags) for flags in ([], ["--write-budget", "0"]))
    rows = [
        [name, f"{free[column]:.0f}", f"{spent[column]:.0f}", f"{free[column] / spent[column]:.2f}"]
        for column, name in enumerate(["In order", "Random 4 KiB"])
    ]
    return Results(["", "No budget, MiB/s", "Budget spent, MiB/s", "Times slower"], rows)


def swap(directory: Path) -> Results:
    """a heap that overflows the guest's RAM onto an eMMC, beside plain swap and zswap"""
    plain = "rm /usr/bin/denseram; mkswap /dev/vdb >/dev/null; swapon /dev/vdb\n"
    zswap = "/sys/module/zswap/parameters"
    set_ups = {
        "denseram": denseram_swap("--backing /dev/vdb --force"),
        "zswap lzo": f"echo 1 >{zswap}/enabled\n{plain}",
        "plain swap": plain,
    }
    load = f"heap /dev/vda {HEAP_MIB} fill verify; awk '{{ print $7 }}' /sys/block/vdb/stat"
    times, written = {}, {}
    for name, set_up in set_ups.items():
        output = common.guest(directory, set_up + load, "--flash", "emmc")
        times[name], written[name] = seconds_of(output), int(output.split()[-1]) * 512 / MIB
    rows = [
        [name, f"{times[name]:.0f}", f"{times[name] / times['plain swap']:.2f}"]
        + [f"{written[name]:.0f}", f"{written[name] / written['plain swap']:.2f}"]
        for name in set_ups
    ]
    chart = Chart(f"MiB written to flash for a {HEAP_MIB} MiB heap in 256 MiB of RAM", written)
    return Results(["", "Seconds", "× plain", "MiB written", "× plain"], rows, chart)
