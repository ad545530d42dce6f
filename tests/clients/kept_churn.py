"""Makes, renames and deletes numbered names in a running kept directory, and checks the disk after each sync.

Usage: kept_churn.py NAME IN_RAM UNDERNEATH SEED ROUNDS. Real directories are full of names that differ in one
digit, and whose inode numbers are neighbours too. The names here have from 1 to 41 bytes.
"""

import itertools
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

NAME, IN_RAM, UNDERNEATH = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
dice = random.Random(int(sys.argv[4]))


def describe(top):
    """The contents of each file, and None for each directory."""
    tree = {}
    for directory, directories, files in os.walk(top):
        directories[:] = [name for name in directories if name != ".denseram-sync"]
        inside = Path(directory).relative_to(top)
        tree |= {inside / name: None for name in directories}
        tree |= {inside / name: Path(directory, name).read_bytes() for name in files}
    return tree


def create(path):
    if dice.randrange(8) == 0:
        path.mkdir()
        path /= "0"
    path.write_bytes(dice.randbytes(8))


def change(directory, names):
    one, other = (directory / dice.choice(names) for _ in range(2))
    changes = [
        lambda: create(one),
        lambda: create(one),
        lambda: one.rename(other),
        lambda: os.link(one, other),
        lambda: shutil.rmtree(one) if one.is_dir() else one.unlink(),
    ]
    try:
        dice.choice(changes)()
    except OSError:
        pass


families = {}
for letters in [*range(9), 15, 16, 40]:
    for place, copy in itertools.product({0, letters // 2, letters}, range(8)):
        directory = IN_RAM / f"{letters}-{place}-{copy}"
        directory.mkdir()
        families[directory] = [f"{'x' * place}{digit}{'x' * (letters - place)}" for digit in range(10)]
        for name in families[directory][:8]:
            create(directory / name)

for number in range(int(sys.argv[5])):
    done = subprocess.run(["denseram", "sync", NAME], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, ""), (number, done.stderr)
    wrong = describe(IN_RAM).items() ^ describe(UNDERNEATH).items()
    assert not wrong, (number, sorted(str(path) for path, _ in wrong))
    for directory, names in families.items():
        for _ in range(dice.randrange(6)):
            change(directory, names)
