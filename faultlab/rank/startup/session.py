"""Begins to observe this process, however it was started."""

from __future__ import annotations

import faulthandler
import functools
import importlib
import os
import threading
from collections.abc import Callable

from faultlab.observe import library, tap
from faultlab.observe.entropy import is_fixed
from faultlab.protocol.plan import OWNER_VARIABLE, STACKS_SIGNAL, FaultPlan, Plan
from faultlab.protocol.points import FILES, POINTS, point_of
from faultlab.rank import actions, endings, entropy, nodes, progress_bars
from faultlab.rank.control import moved_high, open_to_append
from faultlab.rank.control_thread import ControlThread
from faultlab.rank.passive import PassiveRecorder, SamplingThread
from faultlab.rank.recording import code_coverage, errors, handlers, options
from faultlab.rank.recording.recorder import Recorder
from faultlab.rank.startup import imports
from faultlab.sandbox import linked_folders
from faultlab.system import linux

_PR_SET_PTRACER = 0x59616D61

after_fork: list[Callable[[], None]] = []  # These run once, in a child that an observed process forks.


@functools.cache
def install_taps() -> None:
    """Install the taps that every process gets, without importing torch. They do nothing until `begin`."""
    endings.install()
    handlers.install()
    errors.tap_threads()
    progress_bars.install()
    linked_folders.install(imports.after)
    imports.after("torch", tap_torch)
    os.register_at_fork(after_in_child=_in_forked_child)


@functools.cache
def tap_torch() -> None:
    from faultlab.rank.torch_library import install

    install(imports.after)


def begin(plan: Plan) -> Recorder:
    install_taps()
    nodes.enter()
    stacks_fd = moved_high(open_to_append(plan.files + ".stacks"))
    faulthandler.register(STACKS_SIGNAL, stacks_fd)
    linux.libc.prctl(_PR_SET_PTRACER, plan.settings.harness, 0, 0, 0)  # This lets the harness run py-spy.
    recorder = (PassiveRecorder if plan.settings.passive else Recorder)(plan, actions.request_action)
    thread = SamplingThread(recorder, stacks_fd) if plan.settings.passive else ControlThread(recorder)
    endings.before_shutdown.append(thread.stop)
    code_coverage.start(plan.settings.coverage)
    imports.watch()
    if plan.rank is not None:
        os.environ[OWNER_VARIABLE] = str(plan.id)
    if plan.settings.state:
        imports.after("torch", lambda: library.current.tap_state())
    if plan.settings.entropy and not is_fixed():  # Below a command, it was fixed as the process started.
        entropy.fix_rank(plan.settings.entropy, plan.rank, plan.folder)
    if plan.settings.survey:
        options.report_to(recorder)
    tap_points(recorder, plan.faults)
    tap.observer = recorder
    handlers.note_earlier()
    return recorder


def tap_points(recorder: Recorder, faults: list[FaultPlan]) -> None:
    """Install the taps that cost time, for the points that a fault names or that a search needs."""
    named, settings = {fault.at for fault in faults if fault.at}, recorder.settings
    # The table's order puts the tap of `call:builtins.open` over that of `write:`.
    for point in POINTS.values():
        names = sorted(at for at in named if point_of(at) is point)
        is_needed = (point.surveyed and settings.survey) or (point.module == FILES and settings.files)
        if point.module and (names or is_needed):
            importlib.import_module(f"faultlab.rank.points.{point.module}").install(recorder, names)


def _in_forked_child() -> None:
    """Stop observing, and tell the harness whose child this is, in case it outlives its parent."""
    # Before Python 3.13, the main thread would keep the parent's id.
    threading.main_thread()._set_native_id()  # type: ignore[attr-defined]
    recorder, tap.observer = tap.observer, None
    endings.before_shutdown.clear()
    if isinstance(recorder, Recorder):
        recorder.ask("child", pid=os.getpid())
    while after_fork:
        after_fork.pop()()
