"""Real programs that outgrow RAM, on denseram's default swap and on zram, in counted instructions.

Beside each program runs tests/guest/bystander.c, which reports how long an interactive program would have waited.
"""

import os
import re
import shutil
import sysconfig
from pathlib import Path

from .common import MIB, run
from .counted import TUNED, in_guests
from .results import Chart, Results
from .swap import denseram_swap, zram_swap

# zram gets more than it can fill, so that only its density bounds it.
SET_UPS = {
    "zram lz4": zram_swap("lz4", size="$(($(meminfo MemTotal) * 6))"),
    "zram zstd": zram_swap("zstd", size="$(($(meminfo MemTotal) * 6))"),
    "denseram": denseram_swap(),
}
REDIS = """redis-server --port 0 --unixsocket /tmp/redis --save '' --dir /tmp --logfile /tmp/log \\
    --repl-diskless-sync yes --repl-diskless-sync-delay 0 &
    eventually test -e /tmp/redis
"""


# Builds a heap of about 1.1 times the RAM, and times a full collection. An earlier one finishes any marking in progress.
NODE = """const words = require("fs").readFileSync(process.argv[2], "latin1").split(" "), orders = [];
    const word = number => words[number * 7919 % words.length];
    for (let id = 0, end = require("os").totalmem() / 435; id < end; id++)
        orders.push({id, seen: new Date(id * 1e5), title: [0, 1, 2, 3, 4].map(n => word(id + n)).join(" "),
            items: [1, 2, 3].map(n => ({name: word(id * n), price: id % 977 / n}))});
    gc();
    const began = Date.now();
    gc();
    console.log(`took ${(Date.now() - began) / 10} for ${orders.length} orders`);
"""
# A compiler takes about 150 MiB for this.
COMPILED = "".join(f"#include <{header}>\n" for header in ("regex", "map", "iostream", "future"))
COMPILED += 'int f(std::map<std::string, int> counts) { return counts["a"]; }\n'
PEERS = ("zram lz4", "zram zstd")


def timed(command: str) -> str:
    return f'from=$(centiseconds); {command}\necho "took $(($(centiseconds) - from))"'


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


def real_text(directory: Path) -> Path:
    """A file of words from Python's library, for the programs' strings."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = directory / "titles"
    text.write_bytes(b" ".join(word for path in sources for word in path.read_bytes().split())[:MIB])
    return text


def with_redis(directory: Path) -> tuple[str, ...]:
    return ("--with", "redis-server", "--with", "redis-cli", "--file", str(real_text(directory)))


def times_of(outputs: dict[str, str]) -> Results:
    times = {name: number(r"took ([0-9.]+)", output) / 100 for name, output in outputs.items()}
    rows = [
        [name, f"{time:.1f}", *(f"{time / times[peer]:.2f}" for peer in PEERS), worst_stall(outputs[name])]
        for name, time in times.items()
    ]
    return Results(["", "Seconds", *(f"× {peer}" for peer in PEERS), "Worst stall, s"], rows)


def redis(directory: Path) -> Results:
    """the keys that Redis holds before it crawls or is killed"""
    memory = memory_mib(512)
    load = f"{REDIS}redis-load /tmp/redis {directory}/titles"
    outputs = beside_a_bystander(directory, load, memory, *with_redis(directory))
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
    chart = Chart(
        f"The keys that Redis holds in {memory} MiB of RAM, in thousands",
        {name: count / 1000 for name, count in keys.items()},
    )
    return Results(["", "Keys", "× zram zstd", "Time for the same keys, × zram zstd", "Worst stall, s"], rows, chart)


def runaway(directory: Path) -> Results:
    """the time until a program that leaks real pages, a quarter of them random, is killed"""
    load = timed("RANDOM_EVERY=4 killed heap /dev/vda 20000 fill")
    return times_of(beside_a_bystander(directory, load, memory_mib(512)))


def bgsave(directory: Path) -> Results:
    """a background save of a Redis that is larger than RAM"""
    memory = memory_mib(512)
    # The save goes to a socket, as for a replica, so that no disk takes part.
    load = f"{REDIS}redis-load /tmp/redis {directory}/titles {memory * 1150} | grep 'REDIS done'\n"
    load += timed("redis-cli -s /tmp/redis --rdb - >/dev/null")
    return times_of(beside_a_bystander(directory, load, memory, *with_redis(directory)))


def collection(directory: Path) -> Results:
    """a full garbage collection in a Node heap that is larger than RAM"""
    program, text = directory / "heap.js", real_text(directory)
    program.write_text(NODE)
    load = f"node --expose-gc --max-old-space-size=4000 --single-threaded-gc {program} {text}"
    options = ["--with", "node", "--file", str(program), "--file", str(text)]
    return times_of(beside_a_bystander(directory, load, memory_mib(512), *options))


def make(directory: Path) -> Results:
    """make -j of C++, with more compilers than fit in RAM"""
    memory, tree = memory_mib(512), directory / "tree"
    tree.mkdir()
    (tree / "source.cc").write_text(COMPILED)
    run("g++", "-std=c++20", "-E", "-o", tree / "source.ii", tree / "source.cc")
    shutil.copy(run("g++", "-print-prog-name=cc1plus").strip(), directory)
    targets = [f"{number}.s" for number in range(memory // 100)]
    rule = "cc1plus -quiet -fpreprocessed -std=c++20 -frandom-seed=$@ source.ii -o /dev/null"
    (tree / "Makefile").write_text(f"all: {' '.join(targets)}\n%.s:\n\t{rule}\n")
    options = ["--with", "make", "--with", str(directory / "cc1plus"), "--file", str(tree)]
    return times_of(beside_a_bystander(directory, timed(f"make -r -s -j -C {tree}"), memory, *options))
