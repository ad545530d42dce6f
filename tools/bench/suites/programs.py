"""Real programs that outgrow RAM, on denseram's default swap and on zram, in counted instructions.

Beside each program runs tests/guest/bystander.c, which reports how long an interactive program would have waited.
"""

import os
import re
import sysconfig
from pathlib import Path

from .common import MIB
from .counted import TUNED, in_guests
from .results import Chart, Results
from .swap import denseram_swap, zram_swap

# zram gets more than it can fill, so that only its density bounds it.
SET_UPS = {
    "zram lz4": zram_swap("lz4", size="$(($(meminfo MemTotal) * 6))"),
    "zram zstd": zram_swap("zstd", size="$(($(meminfo MemTotal) * 6))"),
    "denseram": denseram_swap(),
}
REDIS = """redis-server --port 0 --unixsocket /tmp/redis --save '' --dir /tmp --logfile /tmp/log &
    eventually test -e /tmp/redis
"""


def memory_mib(default: int) -> int:
    return int(os.environ.get("GUEST_MIB", default))


def beside_a_bystander(directory: Path, load: str, memory: int, *options: str) -> dict[str, str]:
    """Runs the shell commands `load` on each set-up, and returns each guest's output."""
    script = f"bystander /tmp/stop & bystander=$!\nsleep 1\n{load}\ntouch /tmp/stop; wait $bystander\n"
    scripts = (TUNED + set_up + script for set_up in SET_UPS.values())
    outputs = in_guests(directory, scripts, "--memory", str(memory), *options, reads_image="/dev/vda" in load)
    return dict(zip(SET_UPS, outputs, strict=True))


def number(pattern: str, output: str) -> float:
    found = re.search(pattern, output)
    if found is None:
        raise SystemExit(f"benchmark: the guest did not print {pattern!r}:\n{output}")
    return float(found[1])


def worst_stall(output: str) -> str:
    return f"{number(r'BYSTANDER ([0-9.]+)', output):.2f}"


def with_redis(directory: Path) -> tuple[str, ...]:
    """The guest's options for Redis. Its orders take their titles from real text, Python's library."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = directory / "titles"
    text.write_bytes(b" ".join(word for path in sources for word in path.read_bytes().split())[:MIB])
    return ("--with", "redis-server", "--file", str(text))


def redis(directory: Path) -> Results:
    """the keys that Redis holds in 512 MiB before it crawls or is killed"""
    load = f"{REDIS}redis-load /tmp/redis {directory}/titles"
    outputs = beside_a_bystander(directory, load, memory_mib(512), *with_redis(directory))
    if any("REDIS wrong" in output for output in outputs.values()):
        raise SystemExit("benchmark: Redis returned a wrong value")
    keys = {name: number(r"REDIS \w+ (\d+)", output) for name, output in outputs.items()}
    steps = {name: [float(step) for step in re.findall(r"STEP \d+ (\S+)", output)] for name, output in outputs.items()}
    peer, rows = steps["zram zstd"], []
    for name, output in outputs.items():
        both = min(len(peer), len(steps[name]))
        rows.append([
            name,
            f"{keys[name]:,.0f}",
            f"{keys[name] / keys['zram zstd']:.2f}",
            f"{sum(steps[name][:both]) / sum(peer[:both]):.2f}",
            worst_stall(output),
        ])
    chart = Chart("The keys that Redis holds in 512 MiB of RAM, in thousands", {name: count / 1000 for name, count in keys.items()})
    return Results(["", "Keys", "× zram zstd", "Time for the same keys, × zram zstd", "Worst stall, s"], rows, chart)


def runaway(directory: Path) -> Results:
    """the time until a program that leaks real pages, a quarter of them random, is killed in 1 GiB"""
    load = """from=$(centiseconds); RANDOM_EVERY=4 killed heap /dev/vda 20000 fill
        echo "took $(($(centiseconds) - from))"
    """
    outputs = beside_a_bystander(directory, load, memory_mib(1024))
    times = {name: number(r"took (\d+)", output) / 100 for name, output in outputs.items()}
    rows = [[name, f"{time:.1f}", f"{time / times['zram zstd']:.2f}", worst_stall(outputs[name])] for name, time in times.items()]
    return Results(["", "Seconds", "× zram zstd", "Worst stall, s"], rows)
