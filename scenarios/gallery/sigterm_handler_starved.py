"""A SIGTERM handler that should end the job when it is preempted.

Python runs handlers between bytecodes of the main thread, so none runs while that thread waits in a
collective. --fixed issues the collective asynchronously and polls it.
"""

import signal
import sys
import time

import torch
import torch.distributed as dist

from faultlab import recovery


def main(fixed):
    signal.signal(signal.SIGTERM, lambda number, frame: recovery.forced_exit(128 + number))
    dist.init_process_group("gloo")
    for _ in range(3):
        work = dist.all_reduce(torch.ones(1), async_op=True)
        while fixed and not work.is_completed():
            time.sleep(0.01)
        work.wait()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
