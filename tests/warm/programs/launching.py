"""Stands in for torchrun, by its name. It describes its parent, starts one child, and ends as it is told."""

import os
import subprocess
import sys

CHILD = "print('child', 'libtorch' in open('/proc/self/maps').read(), flush=True)"

print("parent", os.getppid() == int(sys.argv[1]), os.getpgrp() == os.getpgid(os.getppid()), sys.stdin.read())
subprocess.run([sys.executable, "-c", CHILD], check=True)
exec(sys.argv[2])
