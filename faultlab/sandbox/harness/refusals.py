"""What the sandbox's refusals mean for a verdict, and how to tell the user of them.

A refusal is never the job's bug, and is never hidden. A run that fails after one is therefore invalid, unless
the job has also ended well in spite of that same refusal, as it does when only its telemetry is cut off.
"""

from __future__ import annotations

import errno
import os
import re
import shlex
from collections.abc import Iterable, Iterator

from faultlab.history.model import History, Launch
from faultlab.protocol.events import Error, Refused
from faultlab.sandbox.paths import innermost, nearest_folder
from faultlab.scenario import Scenario
from faultlab.training.model import has_succeeded
from faultlab.training.saves import pattern_of
from faultlab.wording import error_text, first_few

_OFFLINE_ERROR = re.compile(r"\b(OfflineModeIsEnabled|LocalEntryNotFoundError)\b")
_HUB = Refused("connect", "huggingface.co", "huggingface_hub")
_TEMPORARY_PART = re.compile(r"(?<=tmp)\w{6,8}")


class Refusals:
    """The refusals of one case. Any thread may use it. `roots` are the user's folders that its runs copy."""

    def __init__(self, roots: list[str]) -> None:
        self.has_seen_no_fault = False  # whether a run with no fault has shown which refusals are harmless
        self._roots = roots
        self._seen: dict[Refused, None] = {}
        self._survived: set[tuple[str, str]] = set()

    def explain(
        self, scenario: Scenario, history: History, verdict: str, *, is_hub_offline: bool
    ) -> str | None:
        """Learn from a run. If a refusal may be why it has not passed, return a sentence that says so."""
        self._learn(history, has_faults=any(launch.faults for launch in scenario.launches()))
        return self._explanation(history, verdict, is_hub_offline)

    def _learn(self, history: History, *, has_faults: bool) -> None:
        self.has_seen_no_fault |= not has_faults or bool(history.baselines)
        for launch in _launches(history):
            self._seen.update(dict.fromkeys(launch.refusals))
            last = launch.last_attempts
            if last and has_succeeded(launch) and not launch.firings and not any(one.error for one in last):
                self._survived.update(map(_kind_of, launch.refusals))

    def _explanation(self, history: History, verdict: str, is_hub_offline: bool) -> str | None:
        if verdict not in ("fail", "invalid"):
            return None
        launches = list(_launches(history))
        errors = [one.error for launch in launches for one in launch.processes if one.error]
        refusals = [refusal for launch in launches for refusal in launch.refusals]
        suspects = [one for one in refusals if _kind_of(one) not in self._survived or _caused(one, errors)]
        if is_hub_offline and any(_OFFLINE_ERROR.search(error.traceback + error.type) for error in errors):
            suspects.append(_HUB)
        if not suspects:
            return None
        then = f" with {error_text(errors[0])}" if errors else ""
        then = f"the job then failed{then}" if verdict == "fail" else "the run then proved nothing"
        return f"{'; '.join(self._sentences(suspects))}; {then}, which is not counted as its bug"

    def warnings(self) -> list[str]:
        return list(self._sentences(self._seen))

    def _sentences(self, refusals: Iterable[Refused]) -> Iterator[str]:
        """Say what was refused and how to allow it, once for each kind."""
        every = list(refusals)
        targets = {
            kind: {one.target for one in every if one.kind == kind} for kind in ("write", "connect", "signal")
        }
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
            flags = " ".join(
                f"--allow-{'write' if one[0] == os.sep else 'network'} {_as_flag(one)}"
                for one in sorted(addresses)[:3]
            )
            named = first_few(addresses)
            yield f"the sandbox refused to let the job connect to {named} ({flags} allows that)"
        if targets["signal"]:
            yield (
                f"the sandbox refused to let the job signal {first_few(targets['signal'])}, outside the run "
                "(only --no-sandbox allows that)"
            )


def _launches(history: History) -> Iterator[Launch]:
    for one in (history, *history.baselines):
        yield from one.launches


def _kind_of(refusal: Refused) -> tuple[str, str]:
    """Return what is equal for two refusals that differ only in a step, a pid or a temporary name."""
    if refusal.kind == "connect":
        return refusal.kind, refusal.target
    return refusal.kind, pattern_of(_TEMPORARY_PART.sub("", refusal.target))


def _caused(refusal: Refused, errors: list[Error]) -> bool:
    """Whether an uncaught exception is the one that the refusal raised."""
    signs = {
        "write": [refusal.target],
        "connect": [refusal.target, os.strerror(errno.ENETUNREACH), "in name resolution"],
        "signal": [os.strerror(errno.EPERM)],
    }
    return any(sign in error.message + error.traceback for error in errors for sign in signs[refusal.kind])


def _allowing_writes(paths: set[str]) -> str:
    """Name the flags for these paths. A file mostly needs its folder, for a temporary file or a journal."""
    folders = {
        path if os.path.isdir(path) else nearest_folder(os.path.dirname(path))
        for path in paths
        if os.path.isabs(path)
    }
    outermost = sorted(one for one in folders if not innermost(one, folders - {one}))
    flags = " ".join(f"--allow-write {shlex.quote(folder)}" for folder in outermost[:3]) or "--no-sandbox"
    return f"{flags} lets each run change the real files"


def _as_flag(address: str) -> str:
    return "all" if address.startswith("@") else shlex.quote(address)


def _without_search_domains(names: set[str]) -> set[str]:
    return {name for name in names if not any(name.startswith(f"{other}.") for other in names)}
