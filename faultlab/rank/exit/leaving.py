"""Records a process's final state, however it ends."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, NoReturn

from faultlab.observe import library, sites, tap
from faultlab.protocol import events
from faultlab.rank.recording import code_coverage
from faultlab.rank.startup import imports
from faultlab.system import linux

if TYPE_CHECKING:
    from faultlab.rank.recording.recorder import Recorder


def leave(recorder: Recorder, how: events.How, via: str | None = None) -> None:
    """Records what is alive. Nothing is observed afterwards, so the first way out is the one recorded."""
    if tap.observer is not recorder:
        return
    tap.observer = None
    library.current.leaving(shuts_down=how == "ordinary")
    alive = library.current.census(name_holders=how == "forced" or recorder.settings.judges_every_exit)
    site = sites.site_of(sites.caller(sys._getframe()))
    recorder.emit(events.Leaving, how=how, via=via, site=site, **alive)
    if caught := linux.caught_signals(os.getpid()):
        recorder.emit(events.Caught, signals=caught)
    for module, seconds in imports.slow().items():
        recorder.emit(events.SlowImport, module=module, seconds=round(seconds, 2))
    code_coverage.save()


def tear_down_and_exit(recorder: Recorder, how: events.How, code: int, grace_s: float) -> NoReturn:
    tap.observer = None  # the aborts and errors that follow are not the program's
    code_coverage.save()
    # Recorded first, since a teardown that stays stuck ends the process with no chance to report.
    recorder.emit(
        events.Leaving, how=how, remained=["the teardown did not finish"], **library.current.census()
    )

    def report(remained: list[str]) -> None:
        alive: events.Census = library.current.census() if remained else {}
        recorder.emit(events.Leaving, how=how, remained=remained, **alive)

    library.current.exit_after_teardown(code, grace_s, report)
