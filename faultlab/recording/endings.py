"""Works out from a failed test's history whether its ranks hung, and which samples of their stacks show it.

faultlab does not end such a test. Its own timeout, pytest-timeout, Ctrl-C or CI does, and the ranks then go
on to fail, clean up and exit. All of that comes after the hang, and must not be mistaken for it. Times here
are those of the history, which count from the start of the launch.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from faultlab.c10d.errors import is_timeout
from faultlab.checks.analysis.endings import chain
from faultlab.history.model import Launch, Process, Wait
from faultlab.recording.launches import SAMPLE_S, Sample

_ENDING_SIGNALS = ("SIGTERM", "SIGKILL", "SIGINT", "SIGHUP")
# A fork still has the frames of the pytest that made it, which would crowd out its own.
_BEFORE_FORK = re.compile(r'^  File ".*/popen_fork\.py", line \d+ in _launch\n(?:  .*\n)*', re.MULTILINE)


class Hang(NamedTuple):
    until_s: float
    running: list[Process]


def hang_in(launch: Launch, now_s: float, *, is_cut_short: bool) -> Hang | None:
    """Return the hang that has ended a test, or None if a rank failed by itself, or none was held up."""
    ranks = launch.last_attempts or launch.processes[1:]
    if any(map(_has_failed_by_itself, ranks)):
        return None
    until_s = min([now_s, *map(_disturbed_s, ranks)])
    running = [rank for rank in ranks if not (rank.exit and rank.exit.t < until_s)]
    since_s = until_s - SAMPLE_S
    waits = (wait for wait in launch.waits if wait.process in running)
    is_blocked = any(wait.start <= since_s and (wait.end or inf) >= until_s for wait in waits)
    is_quiet = not any(since_s < call.t < until_s for rank in running for call in rank.calls)
    return Hang(until_s, running) if running and (is_blocked or (is_cut_short and is_quiet)) else None


def stacks_of(process: Process, samples: Sequence[Sample], origin_s: float) -> str:
    """Return the stacks that show where a process was held up, or nothing if it was not.

    If the process lives on after a wait that has failed, the stacks in that wait come before its latest.
    """
    if process.exit and not process.has_failed and not _signalled_s(process) < inf:
        return ""
    failed = _failed_wait(process)
    if _has_failed_by_itself(process) and not failed:
        return ""
    times_s = sorted({_disturbed_s(process), (failed and failed.end) or _disturbed_s(process)})
    texts = (_sample_before(t_s, process, samples, origin_s) for t_s in times_s)
    return _BEFORE_FORK.sub("", "\n".join(dict.fromkeys(filter(None, texts))))


def _sample_before(t_s: float, process: Process, samples: Sequence[Sample], origin_s: float) -> str:
    """Return the last sample before a time, unless the process has got to a new line since that sample."""
    sample = next((sample for sample in reversed(samples) if sample.first_s - origin_s < t_s), None)
    if sample is None:
        return ""
    taken_s = sample.last_s - origin_s
    reached = {call.site for call in process.calls if call.t <= taken_s}
    return (
        ""
        if any(taken_s < call.t < t_s and call.site not in reached for call in process.calls)
        else sample.text
    )


def _failed_wait(process: Process) -> Wait | None:
    """Return the wait whose failure has ended a process's communication. Only a clean-up may follow it."""
    calls = (call for call in reversed(process.calls) if call.waits and (call.parent or call).op != "destroy")
    last = next(calls, None)
    return last.waits[-1] if last and last.waits[-1].ended == "raised" else None


def _signalled_s(process: Process) -> float:
    return min((t for t, signal in process.handled if signal in _ENDING_SIGNALS), default=inf)


def _disturbed_s(process: Process) -> float:
    """Return when a process was told to end, or ran into the failure that ended it, or else infinity."""
    times_s = [_signalled_s(process)]
    if process.exit and process.has_failed:
        times_s.append(process.exit.t)
    if (process.has_failed or process.error) and (wait := _failed_wait(process)):
        times_s.append(wait.end or inf)
    return min(times_s)


def _has_failed_by_itself(process: Process) -> bool:
    """Return whether a process has failed, and neither a signal nor the loss of a peer made it fail."""
    if _signalled_s(process) < inf or not (process.error or process.has_failed):
        return False
    if wait := _failed_wait(process):
        is_of_wait = not process.error or any(link.origin == "communication" for link in chain(process.error))
        return is_timeout(wait.error or "") or not is_of_wait
    return bool(process.error) or not (process.exit and process.exit.signal in _ENDING_SIGNALS)
