"""Bytes of data for each byte of RAM."""

import array
import random
from pathlib import Path

from . import common
from .common import GIB, IMAGE, MIB, PAGE, ask, kernel_bytes, run
from .results import Results

DISCARDED = -1


def of_denseram(directory: Path, image: Path) -> list[int]:
    """A denseram device's bytes of RAM when empty, after writing, and after `compact`."""
    before = kernel_bytes()
    with common.denseram("--nbd", directory / "socket") as uri:
        costs = [kernel_bytes()]
        run("nbdcopy", image, uri)
        costs.append(kernel_bytes())
        ask("compact")
        return [cost - before for cost in [*costs, kernel_bytes()]]


def of_nbdkit(directory: Path, image: Path) -> list[int]:
    before = kernel_bytes()
    with common.nbdkit(directory) as uri:
        empty = kernel_bytes()
        run("nbdcopy", image, uri)
        return [empty - before, kernel_bytes() - before]


def of_zram(directory: Path, algorithm: str) -> list[int]:
    """zram's bytes of RAM: its slot table and compressors in vmalloc memory, and the data in its pool."""
    script = f"""before=$(meminfo VmallocUsed)
        {common.zram(algorithm, "1G")}
        cost() {{ echo $(($(meminfo VmallocUsed) - before + $(awk '{{ print $3 }}' /sys/block/zram0/mm_stat))); }}
        cost
        dd if=/dev/vda of=/dev/zram0 bs=1M iflag=direct oflag=direct 2>/dev/null
        cost"""
    return [int(word) for word in common.guest(directory, script, "--memory", "768").split()]


def mixed(directory: Path) -> Results:
    """the mixed image on a 1 GiB device, beside zram and nbdkit"""
    empty, written, compacted = of_denseram(directory, IMAGE)
    peers = {
        "zram lz4": of_zram(directory, "lz4"),
        "zram zstd": of_zram(directory, "zstd"),
        "nbdkit zstd": of_nbdkit(directory, IMAGE),
    }
    costs = peers | {
        "denseram, just written": [empty, written],
        "denseram, after compact": [empty, compacted],
    }
    densities = {name: IMAGE.stat().st_size / full for name, (_, full) in costs.items()}
    rows = [
        [name, f"{empty / MIB:.1f}", f"{full / MIB:.1f}", f"{densities[name]:.2f}"]
        + [f"{densities[name] / densities[peer]:.2f}" for peer in peers]
        for name, (empty, full) in costs.items()
    ]
    return Results(
        ["", "Empty, MiB", "Full, MiB", "Density", *(f"× {peer}" for peer in peers)],
        rows,
    )


def churn(_directory: Path) -> Results:
    """random overwrites and discards of ten times the device's size (needs root)"""
    dice = random.Random(1)
    # An array, because the kernel's count would include the growth of a list of numbers.
    sources = array.array("i", [DISCARDED]) * (IMAGE.stat().st_size // PAGE)
    before = kernel_bytes()
    with common.disk() as disk:
        left = 10 * GIB // PAGE
        while left > 0:
            count = 1 << dice.randrange(7)
            first, start = (dice.randrange(disk.pages - count) for _ in range(2))
            if dice.random() < 0.8:
                disk.write(first, count, start)
                sources[first : first + count] = array.array("i", range(start, start + count))
            else:
                disk.discard(first, count)
                sources[first : first + count] = array.array("i", [DISCARDED]) * count
            left -= count
        ask("compact")
        churned = kernel_bytes() - before
        for page, source in enumerate(sources):
            if source != DISCARDED:
                disk.check(page, source)
    before = kernel_bytes()
    with common.disk() as disk:
        for page, source in enumerate(sources):
            if source != DISCARDED:
                disk.write(page, 1, source)
        ask("compact")
        fresh = kernel_bytes() - before
    costs = {"A fresh fill": fresh, "The same pages after churn": churned}
    rows = [[name, f"{cost / MIB:.1f}", f"{cost / fresh:.3f}"] for name, cost in costs.items()]
    return Results(["", "MiB after compact", "× fresh"], rows)
