"""Answers the system calls that the seccomp filter has stopped.

Each process that the keeper starts for a guarded run installs the filter, and its descendants inherit it. A
warm parent does so once, and serves many runs. The keeper serves one run at a time, so it needs only the
rules of the current one. It is the ancestor of all these processes, which lets it read their memory without
root.
"""

from __future__ import annotations

import errno
import functools
import os
import select
import signal
import socket
import struct
from collections.abc import Callable
from typing import Any

from faultlab.protocol.events import RefusalKind, Refused
from faultlab.protocol.wire import Message
from faultlab.sandbox import confinement
from faultlab.sandbox.confinement import Confined, Rules
from faultlab.sandbox.keeper import files, network, seccomp
from faultlab.sandbox.keeper.seccomp import Denied, Listener, Syscall
from faultlab.sandbox.links import Links
from faultlab.system import linux
from faultlab.system.reaper import Reaper

_MOST_REFUSALS = 200  # A job that is refused in a loop must not flood the history.
_TRIAL_TIMEOUT_MS = 30_000  # The trial's call comes at once, unless the machine is badly overloaded.


class Supervisor:
    """Serves the sandbox in a keeper. `on_refusal` is called once for each distinct refusal of a run."""

    def __init__(self, reaper: Reaper, on_refusal: Callable[[Refused], object]) -> None:
        self.links: Links | None = None  # the links of the current run
        self._reaper, self._on_refusal = reaper, on_refusal
        self._listeners: list[Listener] = []
        self._inbox, self._outbox = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        reaper.watch(self._inbox.fileno(), lambda _: self._add_listener())

    def begin(self, rules: dict[str, Any], links: dict[str, Any]) -> Message:
        """Take the rules of the next run, and the state of its private copy."""
        self._rules, self.links = Rules(**rules), Links(**links)
        self._refused: set[tuple[str, str]] = set()
        self._helpers: list[int] = []
        self._has_lost_a_call = False
        self._files = files.FileGuard(self._rules, self.links, functools.partial(self._refuse, "write"))
        sockets = network.NetworkGuard(
            self._rules, self._files, functools.partial(self._refuse, "connect"), self._processes
        )
        self._checks: dict[str, Callable[[Syscall], None]] = {
            **dict.fromkeys(files.CALLS, self._files.check),
            **dict.fromkeys(network.CALLS, sockets.check),
            **dict.fromkeys(("kill", "pidfd_send_signal"), self._check_signal),
        }
        for listener in self._listeners:
            listener.forget_lost_calls()
        return {}

    def admit(self, pid: int) -> Message:
        """Count the sockets of the relay, which is not below the keeper, as the run's own."""
        self._helpers.append(pid)
        return {}

    def report(self, is_over: bool) -> Message:
        """Say which links were replaced, and whether a signal has interrupted a call that was waiting."""
        lost = self._has_lost_a_call or any(listener.has_lost_a_call for listener in self._listeners)
        links, self.links = self.links, None if is_over else self.links
        return {"links": links, "has_lost_a_call": lost}

    def enter(self, confined: Confined | None) -> None:
        """Put the calling process into the sandbox. Call this in a new child, before `execve`."""
        if confined:
            confinement.confine(*confined)
        seccomp.install_filter(self._outbox)

    def try_kernel(self) -> Message:
        """Find out what this kernel offers, by trying it in children.

        The answer names the `method` of confinement. `no_filter` and `no_method` say why seccomp or that
        method does not work, and are None if it does.
        """
        method = confinement.best_method()
        no_filter = self._trial(is_filtered=True, action=lambda: os.utime(os.devnull + "/none"))
        no_method = self._trial(is_filtered=False, action=lambda: confinement.confine(method, ["/dev"]))
        return {"method": method, "no_filter": no_filter, "no_method": no_method}

    def _trial(self, *, is_filtered: bool, action: Callable[[], object]) -> str | None:
        """Run `action` in a child, and return why it failed."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        pid = os.fork()
        if pid == 0:
            try:
                if is_filtered:
                    seccomp.install_filter(theirs)
                action()
            except NotADirectoryError:  # The kernel has carried out the filtered call.
                pass
            except OSError as error:
                os.write(theirs.fileno(), f"{error.filename or 'a call'}: {error.strerror}".encode())
            finally:
                os._exit(0)
        theirs.close()
        with ours:
            text, fds, _, _ = socket.recv_fds(ours, 1024, 1)
            problem = _try_listener(Listener(fds[0])) if fds else text.decode()
        os.waitpid(pid, 0)
        return problem or None

    def _add_listener(self) -> None:
        (fd,) = socket.recv_fds(self._inbox, 1, 1)[1]
        os.set_inheritable(fd, False)
        self._listeners.append(listener := Listener(fd))
        self._reaper.watch(fd, functools.partial(self._serve, listener))

    def _serve(self, listener: Listener, events: int) -> None:
        if events & select.POLLHUP:  # All its processes are gone.
            self._has_lost_a_call |= listener.has_lost_a_call
            self._reaper.unwatch(listener.fd)
            self._listeners.remove(listener)
            os.close(listener.fd)
        elif events & select.POLLIN:
            # The end of any child would interrupt the listener's ioctls, and the job's call would fail with
            # EINTR. A process that thus cannot open the virtual clock stays on real time for good.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
            try:
                if call := listener.receive():
                    listener.answer(call, self._error_for(call))
            finally:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])

    def _error_for(self, call: Syscall) -> int:
        try:
            self._checks[call.name](call)
        except Denied as denial:
            return denial.code
        except OSError as error:
            if isinstance(error, PermissionError) and str(error.filename).startswith(f"/proc/{call.thread}/"):
                self._refuse("write", call, "a path that faultlab could not read from the process")
            return error.errno or errno.EIO
        except (ValueError, struct.error):  # The caller gave an address that is too short.
            return errno.EINVAL
        return 0

    def _check_signal(self, call: Syscall) -> None:
        """Deny a signal to a process outside the run, so that `pkill python` spares the user's training."""
        if not (self._rules.method and call.integer(1)):
            return
        pid = call.integer(0)
        if call.name == "pidfd_send_signal":
            status = linux.read(f"/proc/{call.thread}/fdinfo/{pid}")
            if (pid := int(status.partition(b"\nPid:")[2].partition(b"\n")[0] or -1)) < 0:
                return  # The process has ended.
        if pid == 0 or linux.descends_from(abs(pid), os.getpid()):
            return
        if pid < -1 and _has_descendant_in_group(-pid):
            return  # The group is the run's own, though its leader has ended.
        # If there is no such process, or it is another user's, the call fails for that reason.
        os.kill(pid, 0)
        name = os.fsdecode(linux.read(f"/proc/{abs(pid)}/comm").strip())
        self._refuse("signal", call, "every process" if pid == -1 else f"{name} (pid {abs(pid)})")
        raise Denied(errno.EPERM)

    def _processes(self) -> list[int]:
        return [*self._helpers, *linux.descendants(os.getpid())]

    def _refuse(self, kind: RefusalKind, call: Syscall, target: str) -> None:
        if (kind, target) not in self._refused and len(self._refused) < _MOST_REFUSALS:
            self._refused.add((kind, target))
            program = os.fsdecode(linux.read(f"/proc/{call.thread}/comm").strip())
            self._on_refusal(Refused(kind=kind, target=target, program=program))


def _has_descendant_in_group(group: int) -> bool:
    return any(linux.stat(pid)[2:3] == [b"%d" % group] for pid in linux.descendants(os.getpid()))


def _try_listener(listener: Listener) -> str | None:
    """Answer the one call of a trial in each way that the sandbox needs. Return what did not work."""
    try:
        poller = select.poll()
        poller.register(listener.fd, select.POLLIN)
        call = listener.receive() if poller.poll(_TRIAL_TIMEOUT_MS) else None
        if not call:
            return "seccomp: no call was reported"
        call.text(1)
        call.return_file(os.open(os.devnull, os.O_RDONLY), 0)  # This needs Linux 5.9.
        call.result = None
        listener.answer(call)
    except OSError as error:
        return f"{error.filename or 'seccomp'}: {error.strerror}"
    finally:
        os.close(listener.fd)
    return None
