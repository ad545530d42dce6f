"""Images of several processes of one program, for corpus.py.

Each process starts afresh, so it has its own addresses and hash seeds, and no
two get the same input. An image holds one process after another.

"pythons", "services", "jvms" and "compilers" are for tuning. "perls", "redises",
"browser" and "guests" are held out: no setting was chosen on them.
"""

import itertools
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from heaps import (
    ENV,
    MIB,
    TIMEOUT_S,
    Skip,
    anonymous_pages,
    compiling,
    heap_size,
    records,
    redis_holding,
    require,
    snapshot,
    spawn,
    walk,
)

# Each service takes its number, loads the file "notes", creates the file "ready", and then waits.
PYTHON = """
import argparse, asyncio, collections, concurrent.futures, dataclasses, datetime, decimal, email.message
import hashlib, http.server, importlib, json, logging.handlers, sqlite3, ssl, sys, urllib.request, uuid
number = int(sys.argv[1])
extras = "flask requests yaml jinja2 click unittest xmlrpc.server multiprocessing.pool tarfile".split()
for place, name in enumerate(extras):
    if (place + number) % 3:
        try:
            importlib.import_module(name)
        except ImportError:
            pass

@dataclasses.dataclass
class Note:
    key: uuid.UUID
    changed: datetime.datetime
    price: decimal.Decimal
    title: str
    body: str

cache, index = {}, collections.defaultdict(list)
for row in open("notes"):
    source, line, mtime, title, body = json.loads(row)
    if number % 3 == 0:
        changed = datetime.datetime.fromtimestamp(mtime + line)
        cache[source, line] = Note(uuid.uuid4(), changed, decimal.Decimal(len(body)) / 100, title, body)
    elif number % 3 == 1:
        cache[hashlib.sha1(row.encode()).hexdigest()] = {"path": source, "line": line, "text": body.splitlines()}
    else:
        for word in body.lower().split():
            index[word].append((source, line))
open("ready", "w").close()
sys.stdin.read()
"""

NODE = """
const fs = require("fs"), crypto = require("crypto"), number = +process.argv[1];
for (const name of ["http", "https", "zlib", "stream", "url", "child_process", "readline"]) require(name);
["semver", "tar", "glob", "cacache", "make-fetch-happen", "minimatch"].forEach((name, place) => {
  try { if ((place + number) % 3) require(`${process.argv[2]}/node_modules/${name}`); } catch {}
});
globalThis.cache = new Map();
for (const row of fs.readFileSync("notes", "utf8").trim().split("\\n")) {
  const [source, line, mtime, title, body] = JSON.parse(row);
  if (number % 2) cache.set(crypto.randomUUID(), {source, line, changed: new Date(mtime * 1000), title, body});
  else cache.set(`${source}:${line}`, {title, words: body.split(/\\s+/), score: body.length / line});
}
fs.writeFileSync("ready", "");
process.stdin.resume();
"""

JAVA = """
import java.nio.file.*;
import java.security.MessageDigest;
import java.time.Instant;
import java.util.*;
import java.util.logging.Logger;
import javax.xml.parsers.DocumentBuilderFactory;

public class Service {
    record Note(UUID key, Instant seen, byte[] digest, List<String> fields) {}
    static final Map<String, Object> cache = new java.util.concurrent.ConcurrentHashMap<>();

    public static void main(String[] args) throws Exception {
        var document = DocumentBuilderFactory.newInstance().newDocumentBuilder().newDocument();
        var digest = MessageDigest.getInstance("SHA-256");
        for (var row : Files.readAllLines(Path.of("notes"))) {
            var fields = List.of(row.split(", ", 5));
            var key = String.format("%s:%s", fields.get(0), fields.get(1));
            if (Integer.parseInt(args[0]) % 2 == 0) {
                cache.put(key, new Note(UUID.randomUUID(), Instant.now(), digest.digest(row.getBytes()), fields));
            } else {
                var element = document.createElement("note");
                element.setAttribute("changed", fields.get(2));
                element.setTextContent(fields.get(4));
                cache.put(key, element);
            }
        }
        Logger.getLogger("service").fine("loaded " + cache.size());
        Files.createFile(Path.of("ready"));
        System.in.read();
    }
}
"""

PERL = r"""
my ($number, %cache) = @ARGV;
eval "require $_" for qw(POSIX IO::Socket::INET HTTP::Tiny JSON::PP Getopt::Long File::Temp Data::Dumper
    Time::Piece Encode Storable Math::BigFloat Pod::Usage Archive::Tar Digest::SHA Sys::Syslog);
open my $notes, "<", "notes" or die;
while (<$notes>) {
    my ($source, $line, $mtime, $text) = split /, /, $_, 4;
    if ($number % 2) { $cache{"$source:$line"} = {changed => $mtime + 0, lines => [split /\\n/, $text]} }
    else { push @{$cache{lc $_}}, $line + 0 for split " ", $text }
}
open my $ready, ">", "ready";
<STDIN>;
"""

# Headers, and the code that uses them.
SOURCES = [
    ("regex map", "bool f(std::string s) { return std::regex_match(s, std::regex(s)); }"),
    ("iostream future random unordered_map", "int f() { return std::async([] { return std::mt19937()(); }).get(); }"),
    ("vector algorithm ranges filesystem fstream", "void f(std::vector<std::filesystem::path> v) { std::ranges::sort(v); }"),
    ("memory chrono complex valarray variant sstream", "auto f(std::valarray<std::complex<double>> v) { return v.sum(); }"),
]


def services_of(work: Path, commands: list[list[str]], notes_each: int) -> bytes:
    """Run each command on notes of its own, and snapshot it once it is ready."""
    notes, image, ready = records(), b"", work / "ready"
    for command in commands:
        (work / "notes").write_text("".join(json.dumps(note) + "\n" for note in itertools.islice(notes, notes_each)))
        ready.unlink(missing_ok=True)
        with spawn(work, *command) as child:
            deadline = time.monotonic() + TIMEOUT_S
            while not ready.exists():
                heap_size(child)
                if time.monotonic() > deadline:
                    raise Skip(f"{command[0]} did not get ready")
                time.sleep(0.05)
            image += snapshot(child)
    return image


def python_commands(count: int) -> list[list[str]]:
    return [[sys.executable, "-I", "-c", PYTHON, str(number)] for number in range(count)]


def pythons(work: Path) -> bytes:
    """Six Python services of three kinds."""
    return services_of(work, python_commands(6), 10_000)


def services(work: Path) -> bytes:
    """Four Python services and four Node services, in turn."""
    npm = str(Path(require("npm")).resolve().parents[1])
    nodes = [["node", "-e", NODE, str(number), npm] for number in range(4)]
    return services_of(work, [command for pair in zip(python_commands(4), nodes, strict=True) for command in pair], 7_000)


def jvms(work: Path) -> bytes:
    """Four Java services of two kinds."""
    (work / "Service.java").write_text(JAVA)
    subprocess.run([require("javac"), "Service.java"], cwd=work, env=ENV, check=True)
    return services_of(work, [["java", "-Xmx128m", "-XX:-UsePerfData", "Service", str(n)] for n in range(4)], 10_000)


def compilers(work: Path) -> bytes:
    """Four C++ compilers on different sources, each at a different stage."""
    image = b""
    for number, (headers, code) in enumerate(SOURCES):
        includes = "".join(f"#include <{header}>\n" for header in headers.split())
        # The last header keeps the compiler running until its heap is large enough.
        image += compiling(work, f"{includes}{code}\n#include <bits/stdc++.h>\n", (68 - 6 * number) * MIB)
    return image


def perls(work: Path) -> bytes:
    """Six Perl services of two kinds."""
    return services_of(work, [["perl", "-e", PERL, str(number)] for number in range(6)], 10_000)


def redises(work: Path) -> bytes:
    """Four Redis servers, each with a quarter of the notes."""
    notes = list(records())
    share = len(notes) // 4
    return b"".join(redis_holding(work, notes[number * share :][:share]) for number in range(4))


def process_group(leader: int) -> list[int]:
    members = []
    for pid in sorted(int(path.name) for path in Path("/proc").glob("[0-9]*")):
        with suppress(ProcessLookupError):
            if os.getpgid(pid) == leader:
                members.append(pid)
    return members


def browser(work: Path) -> bytes:
    """All of Chromium's processes, with eight pages of Rust's documentation open."""
    root = subprocess.check_output([require("rustc"), "--print", "sysroot"], text=True).strip()
    books = (walk(Path(root, "share/doc/rust/html", book), "*.html") for book in ("std", "book", "reference", "cargo"))
    pages = [page for book in books for page in [page for page in book if 30_000 < page.stat().st_size < 400_000][:2]]
    if not pages:
        raise Skip("Rust's documentation is not installed")
    opens = "".join(f'open("{page.as_uri()}", "_blank", "noopener");' for page in pages)
    (work / "start.html").write_text(f"<script>{opens}</script>")
    # Chromium calls home unless it has no network. Its sandbox would not start for root.
    command = [require("unshare"), "--net", "--map-root-user", require("chromium"), "--headless", "--no-sandbox"]
    command += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND", "--disable-popup-blocking"]
    # Without a debugging port, a headless Chromium may exit once the first page has loaded.
    command += ["--remote-debugging-port=0", f"--user-data-dir={work}/profile", (work / "start.html").as_uri()]
    env = ENV | {"HOME": str(work), "DBUS_SYSTEM_BUS_ADDRESS": "disabled:", "DBUS_SESSION_BUS_ADDRESS": "disabled:"}
    with subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL, start_new_session=True) as child:
        try:
            time.sleep(20)
            heap_size(child)
            os.killpg(child.pid, signal.SIGSTOP)
            time.sleep(0.5)
            return b"".join(map(anonymous_pages, process_group(child.pid)))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def guests(work: Path) -> bytes:
    """The RAM of two virtual machines, each with its kernel, its files, and a Redis that holds other notes."""
    notes, image = records(), b""
    for number in range(2):
        ram, script, keys = work / f"ram-{number}", work / "script", work / "keys"
        lines = (json.dumps(json.dumps(note)) for note in itertools.islice(notes, 15_000))
        keys.write_text("".join(f"SET note:{key} {line}\n" for key, line in enumerate(lines)))
        script.write_text(
            "redis-server --port 0 --unixsocket /tmp/redis --save '' >/dev/null &\n"
            f"until [ -e /tmp/redis ]; do sleep 1; done; redis-cli -s /tmp/redis --pipe <{keys}\n"
        )
        qemu = ["-object", f"memory-backend-file,id=ram,size=192M,mem-path={ram},share=on", "-machine", "memory-backend=ram"]
        options = ["--memory", "192", "--with", require("redis-server"), "--with", require("redis-cli"), "--file", str(keys)]
        options += [word for argument in qemu for word in ("--qemu-arg", argument)]
        subprocess.run([Path(__file__).parents[1] / "vm/run-in-guest", *options, script], check=True)
        image += ram.read_bytes()
    return image


LIKE_PROCESSES = {make.__name__: make for make in (pythons, services, jvms, compilers, perls, redises, browser, guests)}
