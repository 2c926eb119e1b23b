"""A user with a project and real work beside it, and machines that offer less than this one."""

import ctypes
import errno
import os
import stat
import struct
import textwrap

from faultlab.runner.case import Case
from faultlab.scenario import Scenario

REAL = "the user's own"
LARGE = 5 << 20
HEADER = (
    "import os, shutil, socket, sqlite3, subprocess, sys, tempfile\nfrom pathlib import Path\n"
    "import torch, torch.distributed as dist\n\ndef main(rank):\n"
)


class User:
    """`scratch` lies too far from `project` to be a part of its copy, and `beside` lies next to it."""

    def __init__(self, top):
        self.top, self.out = top / "user", top / "runs"
        self.home, self.scratch = self.top / "nfs/home/me", self.top / "scratch/run 1"
        self.project, self.beside = self.home / "project", self.home / "beside"
        for folder in (self.project / "out", self.beside, self.scratch / "step-9"):
            folder.mkdir(parents=True)
        for folder in (self.project / "out", self.beside, self.scratch, self.scratch / "step-9"):
            (folder / "last.pt").write_text(REAL)
        (self.project / ".env").write_text("API_KEY=made-up")
        (self.project / "large.pt").write_bytes(b"x" * LARGE)

    def state(self):
        """Return all that a change to the user's files could alter."""
        found = {}
        for path in self.top.rglob("*"):
            status = path.lstat()
            content = stat.S_ISREG(status.st_mode) and path.read_bytes()
            found[path] = status.st_mode, status.st_nlink, status.st_mtime_ns, status.st_ctime_ns, content
        return found

    def function(self, body, **keys):
        (self.project / "job.py").write_text(HEADER + textwrap.indent(textwrap.dedent(body), "    "))
        return self.case(**{"run": [f"{self.project}/job.py:main"], "ranks": 1} | keys)

    def case(self, **keys):
        return Case(Scenario(**{"cwd": str(self.project), "sandbox": True} | keys), out=self.out)

    def run(self, case, verdict="pass"):
        """Run the case, and check that nothing of the user's has changed."""
        before = self.state()
        run = case.run()
        assert self.state() == before
        assert run.verdict == verdict, (run.findings, run.reasons, [rank.output for rank in run.ranks])
        return run


def kept(run):
    """Return the names of the files and links that a run keeps, apart from bytecode that Python wrote."""
    paths = (run.dir / "work").rglob("*")
    files = (path for path in paths if path.is_symlink() or (path.is_file() and path.suffix != ".pyc"))
    return sorted(path.name for path in files)


LANDLOCK = (444,)
NAMESPACES = {"x86_64": (272,), "aarch64": (97,)}[os.uname().machine]
SECCOMP = {"x86_64": (317,), "aarch64": (277,)}[os.uname().machine]
_libc = ctypes.CDLL(None, use_errno=True)


def _prctl(*arguments):
    words = [ctypes.c_long(one) if isinstance(one, int) else one for one in (*arguments, 0, 0, 0, 0)[:5]]
    assert _libc.prctl(*words) == 0, os.strerror(ctypes.get_errno())


def machine_without(*calls, privileges=False):
    """For `preexec_fn`: the kernel lacks these system calls, and even root has no capability."""
    steps = [(0x20, 0, 0, 0)]
    for number in calls:
        steps += [(0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | errno.ENOSYS)]
    code = ctypes.create_string_buffer(
        b"".join(struct.pack("HBBI", *one) for one in [*steps, (6, 0, 0, 0x7FFF0000)])
    )

    def prepare():
        if os.geteuid() == 0 and not privileges:
            _prctl(28, 1)  # PR_SET_SECUREBITS, SECBIT_NOROOT
        _prctl(38, 1)  # PR_SET_NO_NEW_PRIVS
        _prctl(22, 2, struct.pack("HP", len(steps) + 1, ctypes.addressof(code)))  # PR_SET_SECCOMP

    return prepare
