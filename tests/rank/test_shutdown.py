"""What a forked process leaves out of the interpreter's shutdown."""

import subprocess
import sys

import pytest

PROGRAM = """
import ctypes, sys
from faultlab.rank import shutdown

libc = ctypes.CDLL(None)
for _ in range(2):
    ctypes.pythonapi.Py_AtExit(libc.abort if sys.argv[1] == "inherited" else libc.getppid)
shutdown.inherit({})
if sys.argv[1] == "own":
    ctypes.pythonapi.Py_AtExit(libc.abort)
"""


@pytest.mark.parametrize(("whose", "status"), [("inherited", 0), ("own", -6)])
def test_only_the_exit_functions_of_preloaded_libraries_are_dropped(tmp_path, whose, status):
    assert subprocess.run([sys.executable, "-c", PROGRAM, whose], cwd=tmp_path).returncode == status
