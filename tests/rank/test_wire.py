"""A rank's connection to the harness."""

import subprocess
import sys

# The second connect blocks, as the listener's queue is full. The handler makes room for it.
INTERRUPTED = """
import signal, socket, sys
from faultlab.protocol import wire
listener = socket.socket(socket.AF_UNIX)
listener.bind("socket")
listener.listen(0)
first = wire.connect(sys.argv[1])
signal.signal(signal.SIGALRM, lambda *_: listener.accept())
signal.setitimer(signal.ITIMER_REAL, 0.05)
wire.connect(sys.argv[1]).send(ask="fire")
print(wire.Wire(listener.accept()[0]).reply()["ask"])
"""


def test_a_connection_is_made_although_a_signal_interrupts_it(tmp_path):
    command = [sys.executable, "-c", INTERRUPTED, str(tmp_path / "socket")]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stdout == "fire\n", done.stderr
