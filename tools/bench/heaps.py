"""Run programs on real text and read their heaps, for corpus.py."""

import gzip
import json
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import sysconfig
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

PAGE = 4096
MIB = 1 << 20
TARGET_SIZE, MAX_SIZE = 80 * MIB, 96 * MIB
TIMEOUT_S = 180
PRESENT, FILE_OR_SHARED, EXCLUSIVE = 1 << 63, 1 << 61, 1 << 56
ENV = {"PATH": os.environ.get("PATH", os.defpath)}
STDLIB = Path(sysconfig.get_path("stdlib"))
DOCS = Path("/usr/share/doc")

Child = subprocess.Popen[bytes]
Record = tuple[str, int, int, str, str]


class Skip(Exception):
    """The corpus cannot be made on this system."""


def require(program: str) -> str:
    path = shutil.which(program)
    if path is None:
        raise Skip(f"{program} is not installed")
    return path


def walk(root: Path, pattern: str = "*") -> list[Path]:
    """List regular files in a fixed order that mixes directories."""
    found = (p for p in root.rglob(pattern) if "site-packages" not in p.parts)
    return sorted((p for p in found if p.is_file() and not p.is_symlink()), key=lambda p: str(p)[::-1])


def contents(path: Path) -> bytes:
    try:
        data = path.read_bytes()
        return gzip.decompress(data) if path.suffix == ".gz" else data
    except (OSError, EOFError):
        return b""


def records() -> Iterator[Record]:
    """Yield (source, line, mtime, title, body) for each distinct paragraph of real text."""
    seen: set[str] = set()
    for path in walk(DOCS) + walk(STDLIB, "*.py"):
        data = contents(path)[: 256 << 10]
        if b"\0" in data:
            continue
        line, mtime = 1, int(path.stat().st_mtime)
        for body in data.decode(errors="ignore").split("\n\n"):
            if 40 <= len(body) <= 4000 and body not in seen:
                seen.add(body)
                yield f"{path.parent.name}/{path.name}", line, mtime, " ".join(body.split()[:6]), body
            line += body.count("\n") + 2


@contextmanager
def spawn(work: Path, program: str, *args: str) -> Iterator[Child]:
    with subprocess.Popen(
        [require(program), *args], cwd=work, env=ENV, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
    ) as child:
        try:
            yield child
        finally:
            child.kill()


def heap_size(child: Child) -> int:
    match = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{child.pid}/status").read_text())
    if match is None or child.poll() is not None:
        raise Skip("the workload ended before its heap was large enough")
    return int(match[1]) << 10


def anonymous_pages(pid: int) -> bytes:
    """Read the resident private anonymous pages of a stopped process."""
    proc, pages = Path(f"/proc/{pid}"), bytearray()
    with open(proc / "pagemap", "rb") as pagemap, open(proc / "mem", "rb") as mem:
        for mapping in (proc / "maps").read_text().splitlines():
            span, perms = mapping.split()[:2]
            if perms[0] != "r" or perms[3] != "p" or "[v" in mapping:
                continue
            first, last = (int(address, 16) // PAGE for address in span.split("-"))
            entries = os.pread(pagemap.fileno(), (last - first) * 8, first * 8)
            for number, (entry,) in enumerate(struct.iter_unpack("Q", entries), first):
                # Requiring EXCLUSIVE leaves out the kernel's shared zero page.
                if entry & (PRESENT | FILE_OR_SHARED | EXCLUSIVE) == PRESENT | EXCLUSIVE:
                    pages += os.pread(mem.fileno(), PAGE, number * PAGE)
    return bytes(pages[:MAX_SIZE])


def snapshot(child: Child) -> bytes:
    """Stop the child and read its pages."""
    child.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    return anonymous_pages(child.pid)


def grow(child: Child, size: int = TARGET_SIZE) -> bytes:
    """Snapshot a child that builds its own heap."""
    deadline = time.monotonic() + TIMEOUT_S
    while heap_size(child) < size and time.monotonic() < deadline:
        time.sleep(0.005)
    return snapshot(child)


def feed(child: Child, send: Callable[[bytes], object], commands: Iterable[bytes]) -> bytes:
    """Snapshot a child whose heap is built by commands sent to it."""
    for count, command in enumerate(commands):
        send(command)
        if count % 256 == 0 and heap_size(child) >= TARGET_SIZE:
            break
    return snapshot(child)


def parse(child: Child, paths: Iterable[Path]) -> bytes:
    """Snapshot a child that loads the files listed on its input."""
    assert child.stdin
    child.stdin.write(b"\n".join(map(bytes, paths)))
    child.stdin.close()
    return grow(child)


def compiling(work: Path, source: str, size: int = TARGET_SIZE) -> bytes:
    """Snapshot the C++ compiler when its heap has reached `size`."""

    def ask(option: str) -> str:
        return subprocess.check_output([require("g++"), option], env=ENV, text=True).strip()

    (work / "heavy.cc").write_text(source)
    options = ["-quiet", "-imultiarch", ask("-print-multiarch"), "-D_GNU_SOURCE", "-std=c++20", "-O2"]
    with spawn(work, ask("-print-prog-name=cc1plus"), *options, "heavy.cc") as child:
        return grow(child, size)


def redis_holding(work: Path, notes: Iterable[Record]) -> bytes:
    """Snapshot a Redis that holds the notes as hashes, JSON strings and sorted sets."""

    def encode(*words: object) -> bytes:
        parts = [str(word).encode() for word in words]
        return b"*%d\r\n" % len(parts) + b"".join(b"$%d\r\n%b\r\n" % (len(p), p) for p in parts)

    def commands() -> Iterator[bytes]:
        yield encode("CLIENT", "REPLY", "OFF")
        for number, (source, line, mtime, title, body) in enumerate(notes):
            key = f"note:{number}"
            fields = {"source": source, "line": line, "mtime": mtime, "title": title, "body": body}
            if number % 2:
                yield encode("HSET", key, *(word for pair in fields.items() for word in pair))
            else:
                yield encode("SET", key, json.dumps(fields))
            yield encode("ZADD", f"source:{source}", line, key)

    path = work / "redis.sock"
    options = ["--port", "0", "--unixsocket", str(path), "--save", ""]
    with spawn(work, "redis-server", *options) as child, socket.socket(socket.AF_UNIX) as client:
        while client.connect_ex(str(path)):
            heap_size(child)
            time.sleep(0.05)
        return feed(child, client.sendall, commands())
