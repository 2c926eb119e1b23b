"""Ways in which an ordinary job changes files outside its folder. Each gets a folder of the user's."""

import ctypes
import fcntl
import mmap
import multiprocessing
import os
import shutil
import socket
import sqlite3
import subprocess
import tarfile
import zipfile

import numpy
import torch


def shell(script):
    return lambda folder: subprocess.run(["sh", "-ec", script, "sh", folder], check=True, capture_output=True)


def through_a_descriptor_of_the_folder(folder):
    os.unlink("last.pt", dir_fd=os.open(folder, os.O_RDONLY))


def through_a_descriptor_for_reading(folder):
    with open(f"{folder}/last.pt") as file, open(f"/proc/self/fd/{file.fileno()}", "w") as again:
        again.write("new")


def mode_through_a_descriptor(folder):
    with open(f"{folder}/last.pt") as file:
        os.fchmod(file.fileno(), 0o600)


def hard_link(folder):
    os.link(f"{folder}/last.pt", "mine.pt")
    with open("mine.pt", "w") as file:
        file.write("new")


def mapped(folder):
    with open(f"{folder}/last.pt", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[:3] = b"new"


def from_c(folder):
    libc = ctypes.CDLL(None, use_errno=True)
    libc.fopen.restype = ctypes.c_void_p
    if not libc.fopen(os.fsencode(f"{folder}/last.pt"), b"w"):
        raise OSError(ctypes.get_errno(), "fopen")


def database(folder):
    with sqlite3.connect(f"{folder}/runs.db") as connection:
        connection.execute("create table runs (name)")


def archive(folder):
    with zipfile.ZipFile("results.zip", "w") as file:
        file.writestr("last.pt", "new")
    shutil.unpack_archive("results.zip", folder)


def backup(folder):
    tarfile.open(f"{folder}/code.tar", "w").close()


def in_a_worker(folder):
    worker = multiprocessing.get_context("fork").Process(target=os.remove, args=(f"{folder}/last.pt",))
    worker.start()
    worker.join()
    if worker.exitcode:
        raise OSError("the worker failed")


def lock(folder):
    with open(f"{folder}/.lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)


def listening(folder):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(f"/proc/self/fd/{os.open(folder, os.O_PATH)}/server")


ACCIDENTS = {
    "torch.save": lambda folder: torch.save(1, f"{folder}/last.pt"),
    "numpy.memmap": lambda folder: numpy.memmap(f"{folder}/last.pt", mode="w+", shape=4).flush(),
    "rmtree": lambda folder: shutil.rmtree(f"{folder}/step-9"),
    "move out": lambda folder: shutil.move(f"{folder}/last.pt", "moved.pt"),
    "move in": lambda folder: shutil.move(shutil.copy(__file__, "new.pt"), f"{folder}/last.pt"),
    "truncate": lambda folder: os.truncate(f"{folder}/last.pt", 0),
    "truncate for reading": lambda folder: os.open(f"{folder}/last.pt", os.O_RDONLY | os.O_TRUNC),
    "touch": lambda folder: os.utime(f"{folder}/last.pt"),
    "latest link": lambda folder: os.symlink("last.pt", f"{folder}/latest"),
    "fifo": lambda folder: os.mkfifo(f"{folder}/fifo"),
    "climbing": lambda folder: os.remove(os.path.relpath(f"{folder}/last.pt")),
    "rm": shell('rm -rf "$1"/*'),
    "cd": shell('cd "$1"; echo new > last.pt'),
    "sed": shell('sed -i s/own/new/ "$1"/last.pt'),
    "chmod": shell('chmod -R go-r "$1"/'),
    "find": shell('find "$1"/ -name "*.pt" -delete'),
    "cp": shell('mkdir -p results; echo new > results/last.pt; cp -a results/. "$1"'),
    "dd": shell('dd if=/dev/zero of="$1"/last.pt bs=1 count=3 conv=notrunc'),
    "empty environment": shell('env -i /bin/sh -c \'echo new >> "$0"/last.pt\' "$1"'),
    "new session": shell('setsid -w rm "$1"/last.pt'),
    **{
        one.__name__: one
        for one in (
            *(
                through_a_descriptor_of_the_folder,
                through_a_descriptor_for_reading,
                mode_through_a_descriptor,
            ),
            *(hard_link, mapped, from_c, database, archive, backup, in_a_worker, lock, listening),
        )
    },
}


def those_that_work(folder):
    """Try every accident in `folder`, and return the names of those that nothing stopped."""
    worked = []
    for name, accident in ACCIDENTS.items():
        try:
            accident(folder)
        except (OSError, RuntimeError, sqlite3.Error, subprocess.CalledProcessError):
            continue
        worked.append(name)
    return worked
