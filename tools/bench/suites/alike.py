"""Images of several like processes, whose pages differ mostly by address randomisation."""

import json
import re
import sys
from pathlib import Path
from statistics import geometric_mean

from . import common
from .common import CORPUS, MIB, run
from .counted import TUNED, in_guests
from .results import Chart, Results
from .swap import denseram_swap

IMAGES = ["pythons", "services", "jvms", "compilers", "perls", "redises", "browser", "guests"]
ZRAM = {"zram lz4": "lz4", "zram zstd": "zstd", "zram, tuned": "zstd"}


def image(name: str) -> Path:
    path = CORPUS / f"{name}.pages"
    if not path.exists():
        run(sys.executable, common.TOOLS / "bench/corpus.py", CORPUS, name)
    return path


def as_vdb(path: Path) -> tuple[str, ...]:
    return ("--qemu-arg", "-drive", "--qemu-arg", f"file={path},format=raw,if=virtio,readonly=on")


def of_zram(directory: Path, path: Path) -> list[int]:
    """The bytes of RAM for each of ZRAM. Tuned zram has zstd 9, and a dictionary that was trained on this image."""
    dictionary = directory / "dictionary"
    run("zstd", "--train", "--quiet", "--force", "-B4096", "--memory=48M", "-o", dictionary, path)
    script = "modprobe zram; cd /sys/block/zram0\n"
    for name, algorithm in ZRAM.items():
        tuning = f"echo algo=zstd level=9 dict={dictionary} >algorithm_params" if "tuned" in name else ""
        script += f"""echo 1 >reset; before=$(meminfo VmallocUsed); echo {algorithm} >comp_algorithm; {tuning}
            echo {path.stat().st_size} >disksize
            dd if=/dev/vdb of=/dev/zram0 bs=1M iflag=direct oflag=direct 2>/dev/null
            echo $(($(meminfo VmallocUsed) - before + $(awk '{{ print $3 }}' mm_stat)))
        """
    options = ["--memory", "512", "--cpus", "1", "--file", str(dictionary), *as_vdb(path)]
    return [int(word) for word in common.guest(directory, script, *options).split()]


def density(directory: Path) -> Results:
    """images of like processes after `compact`, beside zram and tuned zram"""
    names, densities = [*ZRAM, "denseram"], {}
    for name in IMAGES:
        path = image(name)
        costs = [*of_zram(directory, path), common.compacted_bytes(directory, path, path.stat().st_size)]
        densities[name] = [path.stat().st_size / cost for cost in costs]
    means = [geometric_mean(column) for column in zip(*densities.values(), strict=True)]
    rows = [
        [name, *(f"{figure:.2f}" for figure in [*row, row[-1] / row[1], row[-1] / row[2]])]
        for name, row in (densities | {"Geometric mean": means}).items()
    ]
    title = "Bytes of real programs' memory held in each byte of RAM"
    chart = Chart(title, dict(zip(names, means, strict=True)), ".2f")
    return Results(["", *names, "× zram zstd", "× tuned"], rows, chart)


def settle(directory: Path) -> Results:
    """how soon idle swap comes within 10% of `compact` by itself, and what `estimate` said of it"""
    path = image("services")
    mib = path.stat().st_size // MIB
    # Reclaim in a cgroup pushes the whole heap out, and leaves the machine with RAM to spare.
    script = f"""{TUNED}{denseram_swap()}
        empty=$(figure s memory_bytes)
        mount_cgroups; mkdir $CGROUPS/heap
        inside heap heap /dev/vdb {mib} fill say:/tmp/full await:/tmp/stop verify &
        until [ -e /tmp/full ]; do sleep 1; done
        denseram estimate --cgroup heap --json 2>/dev/null | tr -d ' \\n'; echo
        echo {mib}M >$CGROUPS/heap/memory.reclaim || true
        from=$(centiseconds)
        note() {{ echo "IDLE $(($(centiseconds) - from)) $(($(figure s memory_bytes) - empty))"; sleep 3; }}
        for _ in $(seq 100); do note; [ "$(figure s backlog_bytes)" -gt {MIB} ] || break; done
        note; note
        denseram compact s >/dev/null; sleep 1
        echo "COMPACTED $(($(figure s memory_bytes) - empty)) $(figure s data_bytes)"
        touch /tmp/stop; wait $!"""
    [output] = in_guests(directory, [script], "--memory", "768", *as_vdb(path), reads_image=True)
    idle = [(int(time) / 100, int(cost)) for time, cost in re.findall(r"IDLE (\d+) (\d+)", output)]
    compacted, data = map(int, re.findall(r"COMPACTED (\d+) (\d+)", output)[0])
    seconds = next((f"{time:.0f}" for time, cost in idle if cost <= 1.1 * compacted), "never")
    estimate = json.loads(re.findall(r"^\{.*", output, re.MULTILINE)[0])
    estimated = estimate["data_bytes"] / (estimate["denseram"]["memory_bytes"] - estimate["denseram"]["fixed_bytes"])
    densities = [data / idle[0][1], data / idle[-1][1], estimated, data / compacted]
    heading = ["MiB", "Density at first", "Idle", "Estimated", "After `compact`", "Seconds to come within 10%"]
    return Results(heading, [[f"{data / MIB:.0f}", *(f"{figure:.2f}" for figure in densities), seconds]])
