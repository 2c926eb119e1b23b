"""Follows look-ups: the tests for whether a path exists, and the listings of folders.

On a simulated node, what a process looks for in the job's folders and does not find is the evidence for why
ranks went different ways. On NFS, each look-up also asks the harness, which keeps each host's cache (see
`harness/cluster/nfs.py`), and may fail although the path exists.

In an existing test, a look-up is recorded as a call, because it may be one side of a race.
"""

from __future__ import annotations

import errno
import functools
import os
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

from faultlab.observe import sites, tap
from faultlab.observe.observer import ObservedCall
from faultlab.protocol import events
from faultlab.protocol.existing_tests import LOOK_UP
from faultlab.rank.points.files import arrivals
from faultlab.rank.points.files.arrivals import absolute
from faultlab.rank.points.files.standard_library import patch
from faultlab.rank.recording.recorder import Recorder
from faultlab.sandbox.paths import TEMPORARY_NAME, innermost

_MOST_RECORDED, _MOST_REPEATS = 500, 20  # A loader may look for any number of files, and a loop for ever.
_MOST_REMEMBERED = 10_000
# Python's audit events also show the calls that go through an alias which no tap has replaced.
_LISTINGS = ("os.listdir", "os.scandir")
_STARTS = ("subprocess.Popen", "os.system", "os.posix_spawn")
# An import may list the working folder, and faultlab reads each file that has been written.
_NOT_THE_JOBS = (("importlib._bootstrap", "_find_and_load"), (arrivals.__name__, "note_closed"))

_access = os.access  # This stays untapped.
_recorded: Counter[tuple[str, events.Site | None, bool]] = Counter()
_recorded_calls: Counter[str] = Counter()
_statuses: dict[str, os.stat_result] = {}


@functools.cache
def install() -> None:
    arrivals.on_node = _operate
    for name in ("stat", "lstat"):
        patch(os, name, _stat)
    patch(os, "access", _test_access)
    sys.addaudithook(_on_audit_event)


@functools.cache
def record_as_calls() -> None:
    for name in ("stat", "lstat", "access", "listdir", "scandir"):
        patch(os, name, functools.partial(_as_call, name in ("listdir", "scandir")))


def _as_call(
    is_listing: bool, recorder: Recorder, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    given = tap.argument(args, kwargs, 0, "path")
    path = None if isinstance(given, int) else absolute(given or os.curdir, kwargs.get("dir_fd"))
    if path and not (_is_asked_by_a_tap() or arrivals.is_incidental(recorder, "read:", path)):
        name = recorder.settings.name_of(path)
        _recorded_calls[name] += 1
        if _recorded_calls[name] <= _MOST_REPEATS and len(_recorded_calls) <= _MOST_REMEMBERED:
            recorder.arrive(LOOK_UP, lambda: {"path": name, "is_listing": is_listing}, (name, is_listing))
    return original(*args, **kwargs)


def _is_the_jobs(recorder: Recorder, path: str | None) -> bool:
    """Return whether the program itself uses this path, and it lies in one of the run's own folders."""
    if not (path and innermost(path, recorder.settings.private)):
        return False
    return not (arrivals.is_incidental(recorder, "read:", path) or arrivals.is_within_call(*_NOT_THE_JOBS))


def _is_asked_by_a_tap() -> bool:
    """Return whether another of faultlab's taps wants to know of a path, as `os.path.realpath` does."""
    frame = sys._getframe(3)  # The frames before it are this one, the tap's hook, and its wrapper.
    while frame.f_back and sites.kind_of(frame.f_code.co_filename) is sites.Code.STANDARD:
        frame = frame.f_back
    return sites.kind_of(frame.f_code.co_filename) is sites.Code.OBSERVING


def _is_on_nfs(recorder: Recorder, path: str) -> bool:
    settings = recorder.settings
    return settings.caches_look_ups and not settings.name_of(path).startswith(TEMPORARY_NAME)


def _first_missing(path: str) -> str | None:
    missing = None
    while not _access(path, os.F_OK, follow_symlinks=False) and path != os.sep:
        missing, path = path, os.path.dirname(path)
    return missing


def _look_up(recorder: Recorder, path: str, given: object) -> bool:
    """Raise if the host's cache hides a path. Return whether the cache still has a path that is gone."""
    missing = _first_missing(path)
    is_on_nfs = _is_on_nfs(recorder, path)
    answer = recorder.ask("look_up", path=path, missing=missing) if is_on_nfs else {}
    if absent := answer.get("hidden") or missing:
        _record(recorder, absent, answer.get("age"))
    # What the cache now has as missing must be so for this call too, even if it has just been made.
    if absent and is_on_nfs and not answer.get("lingers") and _is_folder(os.path.dirname(absent)):
        name = os.fspath(given) if isinstance(given, os.PathLike) else given
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    return bool(answer.get("lingers"))


def _is_folder(path: str) -> bool:
    return _access(os.path.join(path, os.curdir), os.F_OK)


def _record(recorder: Recorder, path: str, stale_s: float | None, *, is_listing: bool = False) -> None:
    frame = sys._getframe()
    caller = sites.caller(frame)
    name, site = recorder.settings.name_of(path), sites.site_of(caller)
    key = name, site, stale_s is None
    if _recorded[key] < _MOST_REPEATS and (stale_s is not None or len(_recorded) < _MOST_RECORDED):
        _recorded[key] += 1
        library = sites.library_below(caller, frame)
        recorder.emit(
            events.Missed, path=name, site=site, library=library, stale_s=stale_s, is_listing=is_listing
        )


def _stat(recorder: Recorder, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = tap.argument(args, kwargs, 0, "path")
    path = None if isinstance(given, int) else absolute(given, kwargs.get("dir_fd"))
    if not (path and _is_the_jobs(recorder, path)) or _is_asked_by_a_tap():
        return original(*args, **kwargs)
    if _look_up(recorder, path, given) and path in _statuses:
        return _statuses[path]
    if len(_statuses) > _MOST_REMEMBERED:
        _statuses.clear()
    _statuses[path] = original(*args, **kwargs)
    return _statuses[path]


def _test_access(recorder: Recorder, original: Callable[..., bool], /, *args: Any, **kwargs: Any) -> bool:
    path = absolute(tap.argument(args, kwargs, 0, "path"), kwargs.get("dir_fd"))
    try:
        if path and _is_the_jobs(recorder, path):
            _look_up(recorder, path, path)
    except FileNotFoundError:
        return False
    return original(*args, **kwargs)


def _operate(recorder: Recorder, call: ObservedCall, work: Callable[[], Any]) -> Any:
    """Run a file operation. Any but a read asks the server, so only the folders above it can be hidden."""
    paths = [path for path in call.paths if _is_the_jobs(recorder, path)]
    kind = call.op.partition(":")[0]
    for path in paths:
        _look_up(recorder, path if kind == "read" else os.path.dirname(path), recorder.settings.name_of(path))
    if kind != "read":
        # The harness is told first, since another host may look as soon as the change is made.
        changed = [p for p in paths if _is_on_nfs(recorder, p) and (kind != "write" or _first_missing(p))]
        if changed:
            recorder.ask("change", paths=changed)
    return work()


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _LISTINGS or event in _STARTS or event == "open":
        _list(event, arguments[0])


def _note_listing(event: str, given: object) -> None:
    """Opening a folder makes an NFS client check it with the server. A child such as `ls` may open any."""
    recorder = tap.observer
    if not isinstance(recorder, Recorder):
        return
    if event in _STARTS:
        if recorder.settings.caches_look_ups:
            recorder.ask("refresh", folder=None)
        return
    path = absolute(os.curdir if given is None else given)
    if not (path and _is_the_jobs(recorder, path)):
        return
    if event in _LISTINGS:
        _look_up(recorder, path, given)
        if _is_folder(path) and not _is_on_nfs(recorder, path):
            _record(recorder, path, None, is_listing=True)
    if _is_on_nfs(recorder, path) and _is_folder(path):
        recorder.ask("refresh", folder=path)


_list = tap.guarded(_note_listing)
