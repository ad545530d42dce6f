"""Changes a kept directory at random, and interrupts its syncs at seeded system calls.

Usage: kept_model.py DENSERAM NAME SEED ROUNDS FILE_SYSTEM, in an empty directory. The disk underneath is on a
loop device, and a power cut is its shutdown with nothing written out. An overlay has both its layers on ext4.
"""

import fcntl
import hashlib
import json
import os
import random
import shutil
import signal
import stat
import struct
import subprocess
import sys
from collections import Counter
from pathlib import Path

DENSERAM, NAME = sys.argv[1:3]
FILE_SYSTEM = sys.argv[5]
IS_OVERLAY = FILE_SYSTEM == "overlay"
DISK, KEPT = Path("disk"), Path("disk/all/kept")
EXT4_IOC_SHUTDOWN, NO_LOG_FLUSH = 0x8004587D, 2
# The system calls to interrupt, each with about how many times one sync makes the call.
CALLS = {
    "pwrite64": 14, "fdatasync": 3, "syncfs": 6, "ioctl": 3, "ftruncate": 3, "mknodat": 5, "linkat": 2,
    "/^rename(at2?)?$": 14, "unlinkat": 5, "utimensat": 16, "setxattr": 3, "fchownat": 3,
}
dice = random.Random(int(sys.argv[3]))


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, (command, done.stderr, done.stdout)
    return done.stdout


def paths():
    found = [KEPT]
    for directory, directories, files in os.walk(KEPT):
        directories[:] = [name for name in directories if name != ".denseram-sync"]
        found += [Path(directory, name) for name in directories + files]
    return sorted(found)


def describe():
    """Every property of the tree that a sync must preserve."""
    tree, first_names = {}, {}
    for path in paths():
        facts = path.lstat()
        contents = os.readlink(path) if path.is_symlink() else facts.st_rdev
        if stat.S_ISREG(facts.st_mode):
            contents = hashlib.md5(path.read_bytes()).hexdigest()
            assert facts.st_blocks * 512 < 1 << 20, f"{path} has lost its holes"
        names = [name for name in os.listxattr(path, follow_symlinks=False) if "SGI_ACL" not in name]
        extended = {name: os.getxattr(path, name, follow_symlinks=False) for name in names}
        first = first_names.setdefault(facts.st_ino, path)
        tree[path] = (facts.st_mode, facts.st_uid, facts.st_gid, facts.st_mtime_ns, contents, extended, first)
    return tree


def differences(one, other):
    return {path: (one.get(path), other.get(path)) for path in {*one, *other} if one.get(path) != other.get(path)}


def acl():
    entries = [(1, 7, -1), (2, dice.randrange(8), dice.randrange(9)), (4, 5, -1), (16, 7, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def write(file, offset):
    with file.open("r+b") as opened:
        opened.seek(offset)
        opened.write(dice.choice([dice.randbytes, bytes])(dice.randrange(1, 9000)))


def change():
    every = paths()
    directory = dice.choice([path for path in every if stat.S_ISDIR(path.lstat().st_mode)])
    new = directory / dice.choice(["a", "b", "c", "d", "e", "f g", "new\nline", os.fsdecode(b"\xff")])
    some = dice.choice(every[1:] or [new])
    file = dice.choice([path for path in every if stat.S_ISREG(path.lstat().st_mode)] or [new])

    def create():
        new.touch(exist_ok=False)
        write(new, 0)

    changes = [
        create,
        create,
        create,
        new.mkdir,
        lambda: write(file, file.stat().st_size),
        lambda: write(file, file.stat().st_size),
        lambda: write(file, dice.randrange(dice.choice([9000, 4 << 20]))),
        lambda: os.truncate(file, dice.randrange(20000)),
        lambda: some.rename(new),
        lambda: shutil.rmtree(some) if stat.S_ISDIR(some.lstat().st_mode) else some.unlink(),
        lambda: os.link(file, new),
        lambda: new.symlink_to("/nowhere/at all"),
        lambda: os.mkfifo(new),
        lambda: dice.choice([file, directory]).chmod(dice.randrange(0o10000)),
        lambda: os.lchown(some, dice.randrange(9), dice.randrange(9)),
        lambda: os.utime(some, ns=(0, dice.randrange(1 << 60)), follow_symlinks=False),
        lambda: os.setxattr(dice.choice([file, directory]), f"user.{dice.randrange(2)}", dice.randbytes(30)),
        lambda: os.removexattr(file, "user.0"),
        lambda: os.setxattr(file, "system.posix_acl_access", acl()),
        lambda: os.setxattr(directory, "system.posix_acl_default", acl()),
    ]
    if file == new:
        changes = [create]
    try:
        dice.choice(changes)()
    except OSError:
        pass


def start():
    run(DENSERAM, "create", NAME, "--size", "32M", "--mount", KEPT, "--persist", "--sync-interval", "never")


def lose_ram():
    """Destroys the device and its data, as a power cut would."""
    status = json.loads(run(DENSERAM, "status", NAME, "--json"))
    record = json.loads(Path(os.environ["DENSERAM_RUNTIME_DIR"], f"{NAME}.json").read_text())
    run("ipcrm", "-m", str(record["region"]))
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in ("keeper_pid", "worker_pid", "standby_pid"):
            os.kill(status[process], number)
    while subprocess.run([DENSERAM, "status", NAME], capture_output=True, check=False).returncode == 0:
        pass


def cut_power():
    # An fsync of another file commits ext4's journal, including any changes that the interrupted sync made.
    if dice.randrange(2):
        with (DISK / "other").open("w") as other:
            os.fsync(other.fileno())
    if FILE_SYSTEM == "btrfs":
        # btrfs has no shutdown ioctl. It writes nothing by itself for 30 s, so a copy of its image is what a
        # power cut would leave.
        run("cp", "--sparse=always", "image", "cut")
    else:
        top = os.open(DISK, os.O_RDONLY)
        fcntl.ioctl(top, EXT4_IOC_SHUTDOWN, struct.pack("I", NO_LOG_FLUSH))
        os.close(top)
    run(DENSERAM, "remove", NAME)
    run("umount", "-R", DISK)
    if FILE_SYSTEM == "btrfs":
        os.replace("cut", "image")
    mount()


def mount():
    run("mount", "-o", "loop", "image", DISK)
    if IS_OVERLAY and (DISK / "lower").exists():
        run("mount", "-t", "overlay", "-o", "lowerdir=disk/lower,upperdir=disk/upper,workdir=disk/work", "none", KEPT.parent)


def interrupted_sync():
    """Kills a sync at a random system call. True if the sync finished before that call."""
    call, count = dice.choice(list(CALLS.items()))
    injection = f"inject={call}:signal=KILL:when={dice.randint(1, count)}"
    done = subprocess.run(["strace", "-o", "/dev/null", "-e", injection, DENSERAM, "sync", NAME], check=False)
    assert done.returncode in (0, -signal.SIGKILL), injection
    return done.returncode == 0


def play(rounds):
    outcomes = Counter()
    for _ in range(60):
        change()
    if IS_OVERLAY:
        KEPT.parent.rename(DISK / "lower")
        for name in ("all", "upper", "work"):
            (DISK / name).mkdir()
        run("umount", DISK)
        mount()
    old = describe()
    run("sync", "-f", DISK)
    start()
    assert not differences(describe(), old), differences(describe(), old)
    for number in range(rounds):
        for _ in range(25):
            change()
        new, is_done, event = describe(), interrupted_sync(), dice.choice(["none", "kill", "cut", "cut"])
        if event == "none":
            for _ in range(dice.randrange(9)):
                change()
            new, is_done = describe(), True
            run(DENSERAM, "remove", NAME)
            assert not differences(describe(), new), (number, differences(describe(), new))
            assert not (KEPT / ".denseram-sync").exists()
        else:
            lose_ram()
        if event == "cut":
            cut_power()
        start()
        found = describe()
        is_old = found == old and not is_done
        assert is_old or found == new, (number, event, differences(found, old), differences(found, new))
        outcomes["old" if is_old else "done" if is_done else "new"] += 1
        old = found
    print(*sorted(outcomes))


run("truncate", "-s", "320M" if FILE_SYSTEM == "xfs" else "128M", "image")
run("mkfs.ext4" if IS_OVERLAY else f"mkfs.{FILE_SYSTEM}", "-q", "image")
DISK.mkdir()
mount()
try:
    KEPT.mkdir(parents=True)
    play(int(sys.argv[4]))
finally:
    subprocess.run([DENSERAM, "remove", "--force", NAME], capture_output=True, check=False)
    run("umount", "-R", DISK)
