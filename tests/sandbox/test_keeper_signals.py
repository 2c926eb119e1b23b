"""A child of the keeper may end at any moment, and that must not fail a call which the keeper is serving."""

import pytest

import faultlab
from faultlab.harness.processes import process_tree

# The kernel ends the wait in a listener's ioctl if a signal is delivered meanwhile. That window is a few
# microseconds long, so this keeper gets a SIGCHLD in each ioctl, which then ends as the kernel would end it.
INTERRUPTED_KEEPER = """
import errno, fcntl, os, signal
from faultlab.sandbox.keeper import seccomp

def ioctl(fd, request, argument, real=fcntl.ioctl):
    if request == seccomp._ADD_FD and is_serving_a_run:
        os.kill(os.getpid(), signal.SIGCHLD)
        if signal.SIGCHLD not in signal.sigpending():
            raise InterruptedError(errno.EINTR, os.strerror(errno.EINTR))
    return real(fd, request, argument)

from faultlab.sandbox.keeper.supervisor import Supervisor

def begin(*arguments, real=Supervisor.begin, **keys):
    global is_serving_a_run
    is_serving_a_run = True
    return real(*arguments, **keys)

is_serving_a_run, fcntl.ioctl, Supervisor.begin = False, ioctl, begin
"""


@pytest.fixture
def interrupted_keeper(monkeypatch):
    def python_calling(module, function, *flags, real=process_tree.python_calling):
        *words, code = real(module, function, *flags)
        if module.endswith(".keeper"):
            code = code.replace("\n", INTERRUPTED_KEEPER, 1)
        return [*words, code]

    process_tree.close_idle()
    monkeypatch.setattr(process_tree, "python_calling", python_calling)
    yield
    process_tree.close_idle()


def test_a_process_joins_the_clock_although_a_child_of_the_keeper_ends_meanwhile(user, interrupted_keeper):
    command = "grep -q memfd:faultlab-clock /proc/self/maps"
    run = faultlab.run(command=command, sandbox=True, clock="virtual", check=False)
    (launcher,) = run.history.launches[0].commands
    assert launcher.exit.code == 0
