"""Starting the servers and guests that the suites measure."""

import fcntl
import json
import mmap
import os
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PAGE, MIB, GIB = 4096, 1 << 20, 1 << 30
TOOLS = Path(__file__).resolve().parents[2]
DENSERAM = Path(os.environ.get("DENSERAM", TOOLS.parent / "target/release/denseram"))
CORPUS = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "denseram/corpus")
IMAGE = CORPUS / "mixed.img"
NAME = "benchmark"
BLKDISCARD = 0x1277


def run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"benchmark: {' '.join(map(str, command))} failed:\n{done.stderr}{done.stdout}")
    return done.stdout


def kernel_bytes() -> int:
    """The kernel's count of RAM in use, after 2 s to go idle. A server's cost is the rise in this count."""
    time.sleep(2)
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return sum(int(fields[name].split()[0]) for name in ("AnonPages", "Shmem", "PageTables")) << 10


@contextmanager
def denseram(*flags: str | Path, size: int = GIB) -> Iterator[str]:
    """Yields the device's path or URI."""
    address = run(DENSERAM, "create", NAME, "--size", str(size), *flags)
    try:
        yield address.strip()
    finally:
        run(DENSERAM, "remove", NAME)


def ask(verb: str, *flags: str) -> str:
    return run(DENSERAM, verb, NAME, *flags)


def figure(field: str) -> int:
    return int(json.loads(ask("status", "--json"))[field])


def compacted_bytes(directory: Path, file: Path, size: int) -> int:
    """The RAM of an NBD export that holds `file`, after `compact`, as `status` gives it."""
    with denseram("--nbd", directory / "socket", size=size) as uri:
        run("nbdcopy", file, uri)
        ask("compact")
        time.sleep(2)  # Its threads give their buffers back.
        return figure("memory_bytes")


@contextmanager
def nbdkit(directory: Path) -> Iterator[str]:
    socket, ready = directory / "nbdkit.sock", directory / "nbdkit.pid"
    command = ["nbdkit", "--exit-with-parent", "--unix", str(socket), "--pidfile", str(ready)]
    with subprocess.Popen([*command, "memory", str(GIB), "allocator=zstd"]) as server:
        try:
            while not ready.exists():
                if server.poll() is not None:
                    sys.exit("benchmark: nbdkit did not start")
                time.sleep(0.01)
            yield f"nbd+unix:///?socket={socket}"
        finally:
            server.kill()
            socket.unlink(missing_ok=True)
            ready.unlink(missing_ok=True)


class Disk:
    """Direct I/O on a block device, in pages, from the image's page `source` or its same page."""

    def __init__(self, fd: int, image: memoryview) -> None:
        self.fd, self.image, self.pages = fd, image, len(image) // PAGE
        self.buffer = mmap.mmap(-1, PAGE)

    def write(self, first: int, count: int = 1, source: int | None = None) -> None:
        source = first if source is None else source
        os.pwrite(self.fd, self.image[source * PAGE : (source + count) * PAGE], first * PAGE)

    def discard(self, first: int, count: int) -> None:
        fcntl.ioctl(self.fd, BLKDISCARD, struct.pack("QQ", first * PAGE, count * PAGE))

    def check(self, page: int, source: int | None = None) -> None:
        source = page if source is None else source
        os.preadv(self.fd, [self.buffer], page * PAGE)
        if self.buffer[:] != self.image[source * PAGE : (source + 1) * PAGE].tobytes():
            sys.exit(f"benchmark: page {page} is wrong")


@contextmanager
def disk(*flags: str | Path) -> Iterator[Disk]:
    with denseram(*flags) as path, IMAGE.open("rb") as image:
        fd = os.open(path, os.O_RDWR | os.O_DIRECT)
        try:
            yield Disk(fd, memoryview(mmap.mmap(image.fileno(), 0, prot=mmap.PROT_READ)))
        finally:
            os.close(fd)


def guest(directory: Path, script: str, *options: str) -> str:
    """Runs a script in a fresh guest of 256 MiB and two processors, unless options say otherwise."""
    file = directory / f"script-{threading.get_ident()}"
    file.write_text(script)
    command: list[str | Path] = [TOOLS / "vm/guest", "--denseram", DENSERAM, "--cpus", "2", "--timeout", "1800"]
    # Benchmarks use a processor with cmpxchg16b, like a real one. The tests turn that instruction off.
    command += ["--qemu-arg", "-cpu", "--qemu-arg", "qemu64"]
    return run(*command, *options, file)


def zram(algorithm: str, size: str) -> str:
    """Guest commands that set up /dev/zram0. The guest's files take RAM, so denseram is deleted."""
    return (
        "rm /usr/bin/denseram; modprobe zram\n"
        f"echo {algorithm} >/sys/block/zram0/comp_algorithm; echo {size} >/sys/block/zram0/disksize\n"
    )
