"""Writes the calls and waits of a process to its spool, and shows each call to the triggers.

Every collective passes through here, so the usual path is kept short. What repeated calls share, such as the
operation, the source line, the group and the shapes, is recorded once as a form. Each call, wait and return
then fills a few numbers into a prepared line of JSON.

The spool is a file that is mapped into memory, one window at a time. A write costs no system call, needs no
descriptor, and survives a SIGKILL in the next moment. The harness reads up to the first zero byte, so a full
window is padded with newlines.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import math
import mmap
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

from faultlab.c10d.errors import ABORT_MARK
from faultlab.observe import sites, tap
from faultlab.observe.observer import Detail, GroupView, ObservedCall, Timeout
from faultlab.protocol import events
from faultlab.protocol.plan import FaultPlan, Plan
from faultlab.protocol.points import LIFE_CYCLE
from faultlab.rank import control
from faultlab.rank.gate import Gate
from faultlab.rank.recording import errors
from faultlab.rank.triggers import Triggers, Watcher

P = ParamSpec("P")
T = TypeVar("T")
Marks = tuple[tuple[str, Hashable], ...]  # These items are added to the detail of a thread's calls.

_MOST_FORMS = 4096  # This bounds the memory of a program whose shapes or keys keep changing.
_LONGEST_ERROR = 2000  # A program that retries may record an error for each of thousands of waits.
# Each template is filled in twice: once with what repeats, and at each event with the rest.
_CALL = b'{"e":"call","t":%%de-9,"p":%d,"n":%%d,"form":%d}\n'
_WAIT = b'{"e":"wait","t":%%de-9,"p":%d,"n":%%d,"call":%%d,"thread":%%d%%b}\n'
_RETURN = b'{"e":"return","t":%%de-9,"p":%d,"n":%%d,"wait":%%d,"ended":"%b"}\n'
_ENDINGS = ("completed", "aborted", "raised", "passed")

_now, _now_ns = time.monotonic, time.monotonic_ns  # These stay real if the program mocks `time`.
_WINDOW_BYTES = 64 << 10
_MAP_FIXED = 0x10
_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.restype = ctypes.c_void_p
_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)


@dataclass(slots=True)
class _Thread:
    id: int = field(default_factory=threading.get_native_id)
    enclosing: ObservedCall | None = None
    marks: Marks = ()


class _Local(threading.local):
    def __init__(self) -> None:
        self.thread = _Thread()


@dataclass(eq=False, slots=True)
class OpenWait:
    """A wait that has begun. It implements `faultlab.observe.observer.RecordedWait`."""

    recorder: Recorder
    n: int
    call: ObservedCall
    thread: int
    start_ns: int
    timeout: Timeout | None
    watcher: Watcher | None = None

    def end(self, ended: str, error: BaseException | None = None) -> None:
        recorder = self.recorder
        if self.watcher:
            self.watcher.stop()
        del recorder.open_waits[self.n]
        if error is None:
            recorder.spool.write(recorder._returns[ended] % (_now_ns(), recorder.next_number(), self.n))
        else:
            recorder._end_in_error(self.n, error)
        if self.watcher and ended != "passed":
            self.watcher.fire_left()
        if self.call.faults and ended != "passed":
            recorder.triggers.fire_due(self.call, "after")

    def end_at(self, ended: str, t_s: float) -> None:
        recorder = self.recorder
        del recorder.open_waits[self.n]
        recorder.spool.write(recorder._returns[ended] % (t_s * 1e9, recorder.next_number(), self.n))

    def has_faults_to_fire(self) -> bool:
        return bool(self.call.faults) or (self.watcher is not None and not self.watcher.has_fired_all)


class Recorder:
    """Implements `faultlab.observe.observer.Observer`, which documents the methods that the taps call."""

    def __init__(
        self,
        plan: Plan,
        request_action: Callable[[Recorder, FaultPlan, ObservedCall | None], Callable[[], None] | None],
    ) -> None:
        self.plan, self.settings = plan, plan.settings
        self.triggers = Triggers(self, plan, functools.partial(request_action, self))
        self.gate = Gate(plan.settings.gated, self.ask) if plan.settings.gated else None
        self.open_waits: dict[int, OpenWait] = {}
        self.interruption = -1  # the event of a signal handler that is running, or has raised
        self.spool = Spool(plan.spool, self._on_full_disk)
        self.next_number = itertools.count(plan.first_number).__next__
        self._forms: dict[Hashable, bytes] = {}
        self._local = _Local()
        self._wait_line = _WAIT % plan.id
        self._returns = {how: _RETURN % (plan.id, how.encode()) for how in _ENDINGS}
        self.began_s = _now()
        if tap.unreported:
            self.ask("broken", error=tap.unreported[0])

    def _on_full_disk(self, error: OSError) -> None:
        self.ask(
            "broken", error=f"the disk is full ({error.strerror}); free some space for {self.plan.folder}"
        )

    def ask(self, request: str, /, **fields: Any) -> dict[str, Any]:
        return control.ask(self.plan.folder, request, p=self.plan.id, **fields)

    def emit(self, kind: Callable[P, object], /, *_: P.args, **fields: P.kwargs) -> int:
        n = self.next_number()
        self.spool.write(events.line(kind, _now(), {"p": self.plan.id, "n": n} | fields))
        return n

    def capped(self, asked_s: float) -> Timeout:
        return Timeout(min(asked_s, self.settings.timeout_cap_s or asked_s), asked_s)

    def blocking_waits(self) -> list[OpenWait]:
        """Return the open waits, except those that a signal handler has taken the main thread out of."""
        waits = list(self.open_waits.values())
        return [wait for wait in waits if wait.n > self.interruption or wait.thread != os.getpid()]

    def enclosing(self) -> ObservedCall | None:
        return self._local.thread.enclosing

    def mark_calls(self, marks: Marks) -> Marks:
        """Mark this thread's calls from now on, and return the marks that they had so far."""
        thread = self._local.thread
        earlier, thread.marks = thread.marks, marks
        return earlier

    def arrive(
        self,
        op: str,
        detail: Callable[[], Detail] = dict,
        key: Hashable = None,
        group: GroupView | None = None,
        keys: Sequence[str] = (),
        to: str | None = None,
    ) -> ObservedCall | None:
        frame = sites.caller(sys._getframe(1), or_own=op[:14] != "call:faultlab.")
        thread = self._local.thread
        where = frame and (frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lasti)
        callers = sites.callers(frame) if self.settings.survey or thread.marks else None
        libraries = sites.library_callers(sys._getframe(1)) if self.settings.survey else None
        identity = (op, key, where, callers, libraries, group, thread.id, thread.enclosing, thread.marks)
        if (line := self._forms.get(identity)) is None:
            if sites.is_own(frame):
                return None
            # One line of user code can lead to many lines of a library, each with a form of its own. Those
            # are kept under a longer key, so that a direct call need not look for a library's line.
            library = sites.library_below(frame, sys._getframe(1))
            exact = (identity, library) if library else identity
            if (line := self._forms.get(exact)) is None:
                if len(self._forms) >= _MOST_FORMS:
                    self._forms.clear()
                form = self.emit(
                    events.Form,
                    op=op,
                    site=sites.site_of(frame),
                    thread=thread.id,
                    group=group.n if group and group.n >= 0 else None,
                    parent=thread.enclosing.n if thread.enclosing else None,
                    detail=detail() | dict(thread.marks),
                    callers=callers,
                    library=library,
                    library_callers=libraries,
                )
                line = self._forms[exact] = _CALL % (self.plan.id, form)
        if self.gate and op in self.gate.ops:
            self.gate.pass_through(op)
        call = ObservedCall(self.next_number(), op, group)
        self.spool.write(line % (_now_ns(), call.n))
        if counters := self.triggers.counters_at(op, to) if to else self.triggers.counters_at(op):
            self.triggers.arrive(call, counters, keys)
        return call

    def reach(self, op: str) -> None:
        if (call := self.arrive(op)) and call.faults:
            self.triggers.fire_due(call, "during")
            self.triggers.fire_due(call, "after")

    def issued(self, call: ObservedCall) -> None:
        if call.faults:
            self.triggers.fire_due(call, "during")

    def wait(self, call: ObservedCall, timeout: Timeout | None) -> OpenWait:
        wait = self.quiet_wait(call, timeout, self._local.thread.id)
        if call.faults:
            wait.watcher = self.triggers.watch(call, wait.thread, "blocked")
        return wait

    def quiet_wait(self, call: ObservedCall, timeout: Timeout | None, thread: int) -> OpenWait:
        now_ns, n = _now_ns(), self.next_number()
        self.spool.write(self._wait_line % (now_ns, n, call.n, thread, timeout.members if timeout else b""))
        wait = self.open_waits[n] = OpenWait(self, n, call, thread, now_ns, timeout)
        return wait

    def watch(self, how: str, call: ObservedCall | None = None) -> int | None:
        frame = sites.caller(sys._getframe(1), or_own=True)
        if sites.is_own(frame):
            return None
        thread = self._local.thread.id
        return self.emit(
            events.Watch, how=how, call=call.n if call else None, thread=thread, site=sites.site_of(frame)
        )

    def end_watch(self, watch: int | None) -> None:
        if watch is not None:
            self.emit(events.WatchOver, watch=watch)

    def _end_in_error(self, wait: int, error: BaseException) -> None:
        message = str(error)
        errors.note_failed_wait(error)
        ended: events.Ended = "aborted" if ABORT_MARK in message else "raised"
        self.emit(
            events.Return, wait=wait, ended=ended, error=message[:_LONGEST_ERROR] or type(error).__name__
        )

    def done(self, call: ObservedCall) -> None:
        self.emit(events.Done, call=call.n)
        if call.faults:
            self.triggers.fire_due(call, "after")

    def perform(self, call: ObservedCall, work: Callable[[], T], *, waits: bool = True) -> T:
        wait = self.wait(call, call.timeout) if waits else None
        outer = self._local.thread.enclosing
        if call.op in LIFE_CYCLE:
            self._local.thread.enclosing = call
        failure = None
        try:
            return self.triggers.run_during(call, work) if call.faults else work()
        except BaseException as error:
            failure = error
            raise
        finally:
            self._local.thread.enclosing = outer
            try:
                if wait:
                    wait.end("raised" if failure else "completed", failure)
                elif not failure:
                    self.done(call)
            finally:
                del failure  # Otherwise the error and this frame would keep each other alive.

    def aborting(
        self, via: str, group: GroupView | None, call: ObservedCall | None, fault: int | None = None
    ) -> None:
        acting = self.triggers.acting.get(self._local.thread.id)
        if fault is None and acting and acting.effect.aborts:  # The `abort` action has recorded this abort.
            return
        frame = sites.caller(sys._getframe())
        aborted = [
            wait.n
            for wait in self.blocking_waits()
            if wait.call is call or (group and wait.call.group is group and wait.call.op != "destroy")
        ]
        self.emit(
            events.Abort,
            via=via,
            group=group.n if group else None,
            waits=aborted,
            fault=fault,
            site=sites.site_of(frame),
        )


def map_file(path: str, offset: int, size: int, address: int | None = None) -> int:
    """Map part of a file, over the memory at `address` if that is given, and return the address."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_CLOEXEC, 0o600)
    try:
        os.posix_fallocate(fd, offset, size)  # Otherwise a full disk would show as SIGBUS.
        flags = mmap.MAP_SHARED | (_MAP_FIXED if address else 0)
        mapped: int = _mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset)
    finally:
        os.close(fd)
    if mapped == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
    return mapped


class Spool:
    """Any thread or signal handler may write, because `mmap.write` never releases the GIL."""

    def __init__(self, path: str, on_failure: Callable[[OSError], object]) -> None:
        self._path, self._on_failure = path, on_failure
        self._lock = threading.RLock()
        self._window, self._end = self._window_at(0, _WINDOW_BYTES), _WINDOW_BYTES

    def write(self, line: bytes) -> None:
        window = self._window
        try:
            window.write(line)
        except ValueError:
            self._next_window(window, math.ceil(len(line) / _WINDOW_BYTES) * _WINDOW_BYTES)
            self.write(line)

    def _next_window(self, full: mmap.mmap, size: int) -> None:
        # A signal handler may write or raise after any call here, so the state changes in one assignment.
        with self._lock:
            while full.tell() < len(full):
                with contextlib.suppress(ValueError):  # Another thread's shorter line has just fitted.
                    full.write(b"\n" * (len(full) - full.tell()))
            if self._window is full:
                window = self._window_at(self._end, size)
                if self._window is full:
                    self._window, self._end = window, self._end + size

    def _window_at(self, offset: int, size: int) -> mmap.mmap:
        # Python's own file mapping keeps a descriptor, so the file is laid over an anonymous one.
        window = mmap.mmap(-1, size)
        try:
            map_file(self._path, offset, size, ctypes.addressof(ctypes.c_char.from_buffer(window)))
        except OSError as error:
            self._on_failure(error)
        return window
