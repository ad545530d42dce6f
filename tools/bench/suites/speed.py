"""Speed over NBD beside `nbdkit memory allocator=zstd`, FUSE plus loop, and recovery.

In each round, each server starts empty with default settings, takes the image, and must give it
back unchanged. Reads are of those real pages. fio cannot write a file's pages at random, so
its writes are new, distinct pages of short random runs, which compress about as well.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from .common import GIB, IMAGE, MIB, PAGE, denseram, figure, nbdkit, run
from .results import Chart, Results

ROUNDS = 3
FIO_SECONDS = 3
# Random writes come last, because they replace the real pages.
FIO_JOBS = {
    "4 KiB read, depth 1": ("randread", 1),
    "4 KiB read, depth 32": ("randread", 32),
    "4 KiB write, depth 32": ("randwrite", 32),
}


class Target(NamedTuple):
    """How the tools reach one device."""

    copy_in: list[str]
    copy_out: list[str]
    dump: list[str]
    fio: list[str]


def nbd_target(uri: str) -> Target:
    return Target(
        copy_in=["nbdcopy", str(IMAGE), uri],
        copy_out=["nbdcopy", uri, "null:"],
        dump=["nbdcopy", uri, "-"],
        fio=["--ioengine=nbd", "--uri=" + uri],
    )


def block_target(path: str) -> Target:
    count = f"count={IMAGE.stat().st_size}"
    dump = ["dd", f"if={path}", "bs=1M", "iflag=direct,count_bytes", count, "status=none"]
    return Target(
        copy_in=["dd", f"if={IMAGE}", f"of={path}", "bs=1M", "oflag=direct"],
        copy_out=[*dump, "of=/dev/null"],
        dump=dump,
        fio=["--ioengine=libaio", "--direct=1", "--filename=" + path],
    )


def throughput(command: list[str], size: int) -> float:
    started = time.perf_counter()
    run(*command)
    return size / MIB / (time.perf_counter() - started)


def verify(target: Target) -> None:
    with subprocess.Popen(target.dump, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as dump:
        compare = ["cmp", f"--bytes={IMAGE.stat().st_size}", str(IMAGE), "-"]
        same = subprocess.run(compare, stdin=dump.stdout, check=False).returncode == 0
        dump.kill()
    if not same:
        sys.exit("benchmark: the image did not come back unchanged")


def iops(target: Target, pattern: str, depth: int, size: int) -> float:
    output = run(
        "fio",
        "--name=benchmark",
        *target.fio,
        f"--rw={pattern}",
        f"--iodepth={depth}",
        "--bs=4k",
        f"--size={size}",
        "--time_based",
        f"--runtime={FIO_SECONDS}",
        "--refill_buffers",
        "--buffer_compress_percentage=75",
        "--buffer_compress_chunk=32",
        "--output-format=json",
    )
    # fio's NBD engine prints a line of its own first.
    job = json.loads(output[output.index("{") :])["jobs"][0]
    return float(job[pattern.removeprefix("rand")]["iops"])


def measure(target: Target) -> dict[str, float]:
    size = IMAGE.stat().st_size
    rates = {"copy in": throughput(target.copy_in, size), "copy out": throughput(target.copy_out, size)}
    verify(target)
    return rates | {name: iops(target, *job, size) for name, job in FIO_JOBS.items()}


def nbd(directory: Path) -> Results:
    """copying and random I/O over NBD beside nbdkit, and through FUSE plus loop for root"""
    # The first server must not pay for bringing the image into the page cache.
    run("dd", f"if={IMAGE}", "of=/dev/null", "bs=1M")
    rounds: dict[str, list[dict[str, float]]] = {}
    for _ in range(ROUNDS):
        with nbdkit(directory) as uri:
            rounds.setdefault("nbdkit zstd", []).append(measure(nbd_target(uri)))
        with denseram("--nbd", directory / "socket") as uri:
            rounds.setdefault("denseram NBD", []).append(measure(nbd_target(uri)))
        if os.geteuid() == 0:
            with denseram("--attach", "fuse") as path:
                rounds.setdefault("denseram FUSE plus loop", []).append(measure(block_target(path)))
    rows, ratios = [], {"nbdkit zstd": 1.0}
    for name in rounds["nbdkit zstd"][0]:
        rates = [statistics.median(each[name] for each in side) for side in rounds.values()]
        ratios[f"denseram, {name}"] = rates[1] / rates[0]
        unit = "IOPS" if name in FIO_JOBS else "MiB/s"
        rows.append([f"{name}, {unit}", *(f"{rate:,.0f}" for rate in rates), f"{rates[1] / rates[0]:.2f}"])
    chart = Chart("Speed over NBD, as a multiple of nbdkit's", ratios, ".1f")
    return Results(["", *rounds, "NBD × nbdkit"], rows, chart)


def median_ms(work: Callable[[], object], prepare: Callable[[], object] = lambda: None) -> str:
    times = []
    for _ in range(5):
        prepare()
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return f"{statistics.median(times) * 1000:,.0f}"


def recovery_ms(uri: str) -> str:
    def read() -> None:
        command = ["qemu-io", "-r", "-f", "raw", "-c", "read 0 4k", uri]
        while subprocess.run(command, capture_output=True, check=False).returncode:
            pass

    return median_ms(read, prepare=lambda: os.kill(figure("worker_pid"), signal.SIGKILL))


def recovery(directory: Path) -> Results:
    """the time from kill -9 of the worker to the next answered read"""
    rows, pages = [], bytearray(IMAGE.read_bytes())
    for copies in (1, 10):
        with denseram("--nbd", directory / "socket", size=copies * GIB) as uri:
            with subprocess.Popen(["nbdcopy", "-", uri], stdin=subprocess.PIPE) as copy:
                assert copy.stdin
                for number in range(copies):
                    pages[::PAGE] = bytes([number]) * (len(pages) // PAGE)
                    copy.stdin.write(pages)
            rows.append([f"{figure('data_bytes') / MIB:,.0f} MiB", recovery_ms(uri)])
    return Results(["Data", "Recovery, ms"], rows)


def large(directory: Path) -> Results:
    """status and recovery with 1, 10 and 100 GiB mapped"""
    rows, real = [], directory / "real"
    for gibibytes in (1, 10, 100):
        with denseram("--nbd", directory / "socket", size=gibibytes * GIB) as uri:
            # The first 1/256 of the device gets real pages, and the rest gets one repeated byte.
            fill = [f"--cmd=write -P 7 {number * 256}M 256M" for number in range(gibibytes * 4)]
            run("qemu-io", "-f", "raw", *fill, uri)
            real.write_bytes(IMAGE.read_bytes()[: gibibytes * GIB // 256])
            run("nbdcopy", real, uri)
            status = median_ms(lambda: figure("data_bytes"))
            rows.append([f"{figure('data_bytes') / GIB:.0f}", status, recovery_ms(uri)])
    return Results(["Mapped, GiB", "Status, ms", "Recovery, ms"], rows)
