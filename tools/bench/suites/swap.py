"""Swap in the guest, in emulated time."""

import re
from pathlib import Path

from .common import MIB, guest, zram
from .results import Results


def zram_swap(algorithm: str, size: str = "1280M") -> str:
    return zram(algorithm, size) + "mkswap /dev/zram0 >/dev/null; swapon -d /dev/zram0\n"


def denseram_swap(*flags: str) -> str:
    return f"denseram create s --swap {' '.join(flags)} >/dev/null\n"


def seconds_of(output: str) -> float:
    """The time of `heap`'s steps."""
    return sum(map(float, re.findall(r"heap: (?:fill|verify) ([\d.]+) s", output)))


def empty(directory: Path) -> Results:
    """an empty swap device of the default size, on a small machine and a large one"""
    script = f"""before=$(kernel_bytes)
        {denseram_swap()}
        sleep 2
        echo $(($(kernel_bytes) - before))
        awk '$2 ~ /^r-/ && $6 ~ /^\\/(usr|lib)/ {{ print $1, $6 }}' /proc/$(figure s worker_pid)/maps"""
    rows = []
    for memory, processors in [(256, 2), (8192, 8)]:
        rise, *maps = guest(directory, script, "--memory", str(memory), "--cpus", str(processors)).splitlines()
        text = {True: 0, False: 0}
        for start, end, path in (re.split("[- ]", line, maxsplit=2) for line in maps):
            text[path.endswith("/denseram")] += int(end, 16) - int(start, 16)
        parts = [int(rise), text[True], text[False]]
        rows.append([f"{memory:,} MiB, {processors} processors", *(f"{part / MIB:.1f}" for part in [*parts, sum(parts)])])
    return Results(["", "Memory, MiB", "Its text", "Libraries' text", "All"], rows)
