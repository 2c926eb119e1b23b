"""Decides what the sandbox's refusals mean for a verdict, and words them for the user.

A refusal is never the job's bug, and is never hidden. A run that fails after one is therefore invalid, unless
the job has also ended well in spite of that same refusal, as it does when only its telemetry is cut off.
"""

from __future__ import annotations

import errno
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator

from faultlab.history.model import History, Launch
from faultlab.protocol.events import Error, Refused
from faultlab.sandbox.paths import innermost, nearest_folder, outermost
from faultlab.scenario import Scenario
from faultlab.training.model import has_succeeded
from faultlab.training.saves import pattern_of
from faultlab.wording import error_text, first_few

_OFFLINE_ERROR = re.compile(r"\b(OfflineModeIsEnabled|LocalEntryNotFoundError)\b")
_HUB = Refused("connect", "huggingface.co", "huggingface_hub")
_MOST_FLAGS = 3  # A warning with more flags would be too long to read.
_TEMPORARY_PART = re.compile(r"(?<=tmp)\w{6,8}")


class Refusals:
    """The refusals of one case. It is thread-safe. `roots` are the user's folders that its runs copy."""

    def __init__(self, roots: list[str]) -> None:
        self.has_seen_no_fault = False  # whether a run with no fault has shown which refusals are harmless
        self._roots = roots
        self._seen: dict[Refused, None] = {}
        self._survived: set[tuple[str, str]] = set()

    def explain(
        self, scenario: Scenario, history: History, verdict: str, *, is_hub_offline: bool
    ) -> str | None:
        """Learn from a run. If a refusal may be why it has not passed, return a sentence that says so."""
        has_faults = any(launch.faults for launch in scenario.launches())
        self.has_seen_no_fault |= not has_faults or bool(history.baselines)
        launches = [launch for run in (history, *history.baselines) for launch in run.launches]
        self._learn(launches)
        if verdict not in ("fail", "invalid"):
            return None
        errors = [process.error for launch in launches for process in launch.processes if process.error]
        refusals = [refusal for launch in launches for refusal in launch.refusals]
        suspects = [refusal for refusal in refusals if self._is_suspect(refusal, errors)]
        if is_hub_offline and any(_OFFLINE_ERROR.search(error.traceback + error.type) for error in errors):
            suspects.append(_HUB)
        if not suspects:
            return None
        how = f" with {error_text(errors[0])}" if errors else ""
        then = f"the job then failed{how}" if verdict == "fail" else "the run then proved nothing"
        return f"{'; '.join(self._sentences(suspects))}; {then}, which is not counted as its bug"

    def _learn(self, launches: list[Launch]) -> None:
        for launch in launches:
            self._seen.update(dict.fromkeys(launch.refusals))
            ranks = launch.last_attempts
            has_error = any(rank.error for rank in ranks)
            if ranks and has_succeeded(launch) and not launch.firings and not has_error:
                self._survived.update(map(_kind_of, launch.refusals))

    def _is_suspect(self, refusal: Refused, errors: list[Error]) -> bool:
        return _kind_of(refusal) not in self._survived or _caused(refusal, errors)

    def warnings(self) -> list[str]:
        return list(self._sentences(self._seen))

    def _sentences(self, refusals: Iterable[Refused]) -> Iterator[str]:
        """Say what was refused and how to allow it, once for each kind."""
        targets: dict[str, set[str]] = defaultdict(set)
        for refusal in list(refusals):  # Another thread may be adding to them.
            targets[refusal.kind].add(refusal.target)
        if inside := {path for path in targets["write"] if innermost(path, self._roots)}:
            yield (
                f"faultlab refused to let the job change {first_few(inside)}, and not its private copy "
                f"(give it a relative path, or pass the path as an argument; {_allowing_writes(inside)})"
            )
        if outside := targets["write"] - inside:
            yield (
                f"the sandbox refused to let the job change {first_few(outside)} "
                f"(a folder that is passed as an argument gets a private copy; {_allowing_writes(outside)})"
            )
        if addresses := _without_search_domains(targets["connect"]):
            flags = " ".join(map(_allowing_connection, sorted(addresses)[:_MOST_FLAGS]))
            named = first_few(addresses)
            yield f"the sandbox refused to let the job connect to {named} ({flags} allows that)"
        if targets["signal"]:
            yield (
                f"the sandbox refused to let the job signal {first_few(targets['signal'])}, outside the run "
                "(only --no-sandbox allows that)"
            )


def _kind_of(refusal: Refused) -> tuple[str, str]:
    """Return what is equal for two refusals that differ only in a step, a pid or a temporary name."""
    if refusal.kind == "connect":
        return refusal.kind, refusal.target
    return refusal.kind, pattern_of(_TEMPORARY_PART.sub("", refusal.target))


def _caused(refusal: Refused, errors: list[Error]) -> bool:
    """Return whether an uncaught exception is the one that the refusal raised."""
    signs = {
        "write": [refusal.target],
        "connect": [refusal.target, os.strerror(errno.ENETUNREACH), "in name resolution"],
        "signal": [os.strerror(errno.EPERM)],
    }
    return any(sign in error.message + error.traceback for error in errors for sign in signs[refusal.kind])


def _allowing_writes(paths: set[str]) -> str:
    """Name the flags for these paths. A file usually needs its folder, for a temporary file or a journal."""
    folders = {
        path if os.path.isdir(path) else nearest_folder(os.path.dirname(path))
        for path in paths
        if os.path.isabs(path)
    }
    flags = " ".join(f"--allow-write {shlex.quote(folder)}" for folder in outermost(folders)[:_MOST_FLAGS])
    return f"{flags or '--no-sandbox'} lets each run change the real files"


def _allowing_connection(address: str) -> str:
    """Return the flag for an address. A Unix socket counts as a file, and an abstract one needs `all`."""
    if address.startswith(os.sep):
        return f"--allow-write {shlex.quote(address)}"
    return f"--allow-network {'all' if address.startswith('@') else shlex.quote(address)}"


def _without_search_domains(names: set[str]) -> set[str]:
    return {name for name in names if not any(name.startswith(f"{other}.") for other in names)}
