"""How evenly swap's work spreads over the worker's threads, in a guest with four processors and 1 GiB.

The host may have fewer processors than the guest, so the clock cannot show a speed-up. But no job ends before its
busiest thread does, so the threads' total CPU time divided by that thread's time is the most that processors can gain.
"""

import re
from pathlib import Path
from typing import NamedTuple

from .common import guest
from .counted import ON_NBD
from .results import Results
from .swap import denseram_swap

PROCESSORS = 4
HEAP_MIB = 1100
ROUTES = {"ublk": "--attach ublk", "NBD device": ON_NBD}
# The threads that execute swap-outs. The others work beside them, mostly on recompression.
SERVING = ("ublk-queue", "nbd-device", "nbd-compress", "blocking-io")
# A thread with less than this share is counted, but not listed.
LEAST_LISTED = 0.01

# `measure JOB COMMAND...` prints the state of each of the worker's threads before and after the command.
LOAD = f"""worker=$(figure s worker_pid)
    threads() {{ sed "s/^/$1 /" /proc/"$worker"/task/*/stat; }}
    measure() {{ job=$1 && shift; threads "before $job"; "$@" >/dev/null; threads "after $job"; }}
    fill() {{
        rm -f /tmp/full* /tmp/stop
        for n in $(seq "$1"); do heap /dev/vda $(({HEAP_MIB} / $1)) fill "say:/tmp/full$n" await:/tmp/stop & done
        for n in $(seq "$1"); do until [ -e "/tmp/full$n" ]; do no_kills s; sleep 5; done; done
    }}
    measure four fill 4
    touch /tmp/stop; wait
    measure one fill 1
    measure compact denseram compact s
    no_kills s
"""
JOBS = {"one": "Swapping out one program", "four": "Swapping out four programs", "compact": "`compact`"}


class Thread(NamedTuple):
    name: str
    seconds: float


def snapshot(output: str, label: str) -> dict[str, Thread]:
    """Each thread's CPU time so far, by thread id: fields 14 and 15 of its `stat`, in hundredths of a second."""
    lines = re.findall(rf"^{label} (\d+) \((.*)\)(?: \S+){{11}} (\d+) (\d+)", output, re.MULTILINE)
    return {thread: Thread(name, (int(user) + int(system)) / 100) for thread, name, user, system in lines}


def spent_on(output: str, job: str) -> list[Thread]:
    """Each thread's CPU time during the job, the busiest first."""
    before, after = snapshot(output, f"before {job}"), snapshot(output, f"after {job}")
    if not before or before.keys() != after.keys():
        raise SystemExit(f"benchmark: the worker's threads changed:\n{output}")
    spent = (Thread(name, seconds - before[thread].seconds) for thread, (name, seconds) in after.items())
    return sorted(spent, key=lambda thread: -thread.seconds)


def speed_up(threads: list[Thread]) -> str:
    times = [thread.seconds for thread in threads]
    return f"{min(sum(times) / max(times), PROCESSORS):.2f}"


def listing(threads: list[Thread], total: float) -> str:
    by_name: dict[str, list[str]] = {}
    for name, seconds in threads:
        if seconds >= LEAST_LISTED * total:
            by_name.setdefault(name, []).append(f"{100 * seconds / total:.0f}")
    return "; ".join(f"`{name}` {', '.join(percents)}" for name, percents in by_name.items())


def shares(directory: Path) -> Results:
    """each thread's share of swapping out and of `compact`, and the speed-up that four processors allow"""
    rows = []
    for route, flags in ROUTES.items():
        output = guest(directory, denseram_swap(flags) + LOAD, "--cpus", str(PROCESSORS), "--memory", "1024", "--timeout", "3600")
        for job, title in JOBS.items():
            threads = spent_on(output, job)
            total = sum(thread.seconds for thread in threads)
            serving = "" if job == "compact" else speed_up([thread for thread in threads if thread.name in SERVING])
            rows.append([f"{title}, {route}", f"{total:.0f}", listing(threads, total), speed_up(threads), serving])
    return Results(["", "CPU time, s", "Each thread's share, %", "Speed-up", "Of the serving threads alone"], rows)
