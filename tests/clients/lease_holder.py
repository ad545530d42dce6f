"""Holds write leases as a file server does: it writes its client's cached data before it lets go of one.

Usage: lease_holder.py DIRECTORY. It keeps leasing 12 files there. After the first sync has begun to read them, it also
leases a new file, which only a later pass of that sync can find.
"""

import fcntl
import os
import signal
import sys

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
files, leased = [], set()


def add_file():
    files.append(os.open(f"{sys.argv[1]}/{len(files)}", os.O_WRONLY | os.O_CREAT))


def take_leases():
    for file in files:
        try:
            if file not in leased:
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
                leased.add(file)
                os.write(file, b"first\n")
        except BlockingIOError:
            pass


for _ in range(12):
    add_file()
while True:
    take_leases()
    signal.sigtimedwait([signal.SIGIO], 0.005)
    for file in [file for file in leased if fcntl.fcntl(file, fcntl.F_GETLEASE) != fcntl.F_WRLCK]:
        if len(files) == 12:
            add_file()
            take_leases()
        os.write(file, b"cached\n")
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        leased.remove(file)
