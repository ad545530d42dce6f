"""Mounted disks on this machine, beside what people use instead. These need root."""

import os
import random
import shutil
import sqlite3
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

from .common import GIB, MIB, ask, denseram, run
from .results import Results

ROUNDS = 5
SOURCES = [Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"), "registry/src"), Path("/usr/include")]
# For each log: its lines per minute, and whether it has a header that changes with every line, as journald's
# files do.
LOGS = {"syslog": (20, False), "auth.log": (2, False), "access.log": (30, False), "journal": (20, True)}
WRITE_BACKS_A_MINUTE = 2


@contextmanager
def mounted(directory: Path, *source: str | Path) -> Iterator[None]:
    run("mount", "--mkdir", *source, directory)
    try:
        yield
    finally:
        run("umount", directory)


@contextmanager
def plain(directory: Path) -> Iterator[None]:
    directory.mkdir()
    try:
        yield
    finally:
        # Deleted later: ext4 is slow to reuse inodes that were freed a moment ago.
        directory.rename(f"{directory}-{time.monotonic_ns()}")


def unpack(directory: Path) -> Results:
    """unpacking a source tree and syncing it: this project's crates and /usr/include"""
    archive, target = directory / "sources.tar", directory / "target"
    run("tar", "-cf", archive, "-C", "/", *(path.relative_to("/") for path in SOURCES))
    places: dict[str, Callable[[], AbstractContextManager[object]]] = {
        "the disk of $TMPDIR": lambda: plain(target),
        "denseram": lambda: denseram("--mount", target, size=4 * GIB),
        "tmpfs": lambda: mounted(target, "-t", "tmpfs", "none"),
    }
    times: dict[str, list[float]] = {name: [] for name in places}
    for _ in range(ROUNDS):
        for name, place in places.items():
            shutil.rmtree(target, ignore_errors=True)
            with place():
                os.sync()
                began = time.monotonic()
                run("tar", "-xf", archive, "-C", target)
                run("sync", "-f", target)
                times[name].append(time.monotonic() - began)
    medians = [statistics.median(each) for each in times.values()]
    rows = [[name, f"{median:.2f}", f"{median / medians[0]:.2f}"] for name, median in zip(places, medians, strict=True)]
    entries = len(run("tar", "-tf", archive).splitlines())
    return Results([f"{entries:,} files, {archive.stat().st_size / MIB:.0f} MiB", "Seconds", "× disk"], rows)


def log_a_day(logs: Path, after_batch: Callable[[], object], hourly: Callable[[], object]) -> int:
    """Appends lines, rotates the logs at noon, and returns the bytes logged."""
    dice, logged = random.Random(1), 0
    for hour in range(24):
        for batch in range(60 * WRITE_BACKS_A_MINUTE):
            for name, (rate, has_header) in LOGS.items():
                count = dice.randint(0, 2 * rate // WRITE_BACKS_A_MINUTE)
                lines = (f"{hour:02}:{batch // 2:02} host unit[{dice.randrange(9999)}]: {dice.randbytes(30).hex()}\n" for _ in range(count))
                with (logs / name).open("a") as log:
                    logged += log.write("".join(lines))
                if has_header:
                    with (logs / name).open("r+") as log:
                        log.write(f"{logged:16}")
            after_batch()
        if hour == 11:
            for name in LOGS:
                (logs / name).rename(logs / f"{name}.1")
        hourly()
    return logged


def logging(directory: Path) -> Results:
    """bytes that a day of logging sends to an ext4 with its journal, with hourly syncs"""
    image, disk, in_ram = directory / "image", directory / "disk", directory / "ram"
    logs = disk / "log"

    def sent() -> int:
        run("sync", "-f", disk)
        number = disk.stat().st_dev
        return int(Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}/stat").read_text().split()[6]) * 512

    def direct() -> int:
        # This stands for the kernel's write-back every 30 s.
        return log_a_day(logs, sent, sent)

    def with_rsync(*flags: str) -> int:
        def copy() -> None:
            run("rsync", "-aX", "--delete", "--inplace", *flags, f"{in_ram}/", logs)
            sent()

        with mounted(in_ram, "-t", "tmpfs", "none"):
            return log_a_day(in_ram, lambda: None, copy)

    def kept() -> int:
        with denseram("--mount", logs, "--persist", "--sync-interval", "never"):
            return log_a_day(logs, lambda: None, lambda: (ask("sync"), sent()))

    ways: dict[str, Callable[[], int]] = {
        "direct writes": direct,
        "rsync --inplace": with_rsync,
        "rsync --inplace --no-whole-file": lambda: with_rsync("--no-whole-file"),
        "denseram --persist": kept,
    }
    written = {}
    for name, way in ways.items():
        run("mkfs.ext4", "-qF", "-b", "4096", "-E", "lazy_itable_init=0,lazy_journal_init=0", image, "512M")
        with mounted(disk, "-o", "loop,noatime", image):
            logs.mkdir()
            before, logged = sent(), way()
            written[name] = sent() - before
    rows = [[name, f"{size / MIB:.1f}", f"{size / written['direct writes']:.3f}"] for name, size in written.items()]
    return Results([f"{logged / MIB:.1f} MiB of logs", "MiB written", "× direct"], rows)


def commits(directory: Path) -> Results:
    """2,000 SQLite commits of one row, with a rollback journal and with WAL"""
    target = directory / "target"
    places: dict[str, Callable[[], AbstractContextManager[object]]] = {
        "tmpfs": lambda: mounted(target, "-t", "tmpfs", "none"),
        "denseram": lambda: denseram("--mount", target),
    }

    def seconds(name: str, mode: str) -> float:
        with places[name](), closing(sqlite3.connect(target / "db", isolation_level=None)) as database:
            database.executescript(f"pragma journal_mode = {mode}; create table t(text)")
            began = time.monotonic()
            for number in range(2000):
                database.execute("insert into t values (?)", [f"row {number} " * 10])
            return time.monotonic() - began

    rows = []
    for mode in ("delete", "wal"):
        rounds = [[seconds(name, mode) for name in places] for _ in range(ROUNDS)]
        theirs, ours = map(statistics.median, zip(*rounds, strict=True))
        rows.append([mode, f"{theirs:.3f}", f"{ours:.3f}", f"{ours / theirs:.1f}"])
    return Results(["Journal", "tmpfs, s", "denseram, s", "× tmpfs"], rows)


def longest_wait(file: Path, during: Callable[[], object]) -> tuple[float, float]:
    """The seconds that `during` takes, and the longest that an append to `file` takes meanwhile."""
    longest, done = 0.0, threading.Event()

    def append() -> None:
        nonlocal longest
        with file.open("ab", buffering=0) as log:
            while not done.wait(0.001):
                began = time.monotonic()
                log.write(b"a line\n")
                longest = max(longest, time.monotonic() - began)

    writer, began = threading.Thread(target=append), time.monotonic()
    writer.start()
    during()
    done.set()
    writer.join()
    return time.monotonic() - began, longest


def pause(directory: Path) -> Results:
    """how long a sync holds a writer, with one changing file among 200,000"""
    kept = directory / "kept"
    kept.mkdir()
    with denseram("--mount", kept, "--persist", "--sync-interval", "never", size=GIB):
        for number in range(200_000):
            folder = kept / str(number // 500)
            folder.mkdir(exist_ok=True)
            (folder / f"{number:032x}").touch()
        rounds = [longest_wait(kept / "log", lambda: ask("sync")) for _ in range(1 + ROUNDS)]
    later = map(statistics.median, zip(*rounds[1:], strict=True))
    rows = [["all 200,000 files", *(f"{it:.2f}" for it in rounds[0])], ["one file", *(f"{it:.2f}" for it in later)]]
    return Results(["Changed", "Sync, s", "Longest pause, s"], rows)
