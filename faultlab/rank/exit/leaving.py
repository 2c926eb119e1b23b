"""The last look inside a process, however it ends."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, NoReturn

from faultlab.observe import sites, tap
from faultlab.rank.recording import code_coverage
from faultlab.rank.startup import imports

if TYPE_CHECKING:
    from faultlab.rank.recording.recorder import Recorder

_torn_down: list[list[str]] = []  # what a teardown has left, once there was one


def watch_teardowns() -> None:
    from faultlab.c10d import teardown

    teardown.listeners.append(_torn_down.append)


def leave(recorder: Recorder, how: str, via: str | None = None) -> None:
    """Records what is alive. Nothing is observed afterwards, so the first way out is the one recorded."""
    if tap.observer is not recorder:
        return
    tap.observer = None
    alive = _census(name_holders=how == "forced" or recorder.settings.judges_every_exit)
    site = sites.site_of(sites.caller(sys._getframe()))
    recorder.emit("leaving", how=how, via=via, site=site, **alive)
    for module, seconds in imports.slow().items():
        recorder.emit("slow_import", module=module, seconds=round(seconds, 2))
    code_coverage.save()


def tear_down_and_exit(recorder: Recorder, how: str, code: int, grace_s: float) -> NoReturn:
    from faultlab.c10d import teardown

    tap.observer = None  # the aborts and errors that follow are not the program's
    code_coverage.save()
    # Said first, since a teardown that is stuck for good ends the process with no chance to report.
    recorder.emit("leaving", how=how, remained=["the teardown did not come back"], **_census())

    def report(remained: list[str]) -> None:
        recorder.emit("leaving", how=how, remained=remained, **(_census() if remained else {}))

    teardown.exit_after_teardown(code, grace_s, report)


def _census(*, name_holders: bool = False) -> dict[str, Any]:
    """After a teardown that was verified, Python objects are left whose native parts are gone."""
    if "faultlab.c10d.taps" not in sys.modules or _torn_down == [[]]:
        return {}
    from faultlab.c10d.taps import alive

    return alive.take_census(name_holders=name_holders)
