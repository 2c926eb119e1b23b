"""Writes the record of a test as a run folder, which `faultlab report` opens as it does any other.

The launch may go on, so its files are copied. The copy's history ends with the exit of "pytest", which
stands for the test's failure, and the text of that failure is its stderr. The copy is masked in the private
folder, so no secret reaches the output folder, even if this process is killed halfway.
"""

from __future__ import annotations

import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path

from faultlab.history import folders, reader, records
from faultlab.history.model import Launch
from faultlab.protocol import events
from faultlab.protocol.points import CREATIONS, OPERATIONS
from faultlab.recording import endings
from faultlab.recording.launches import WatchedLaunch
from faultlab.recording.server import Failure, Session, Test
from faultlab.report.html.page import write_files
from faultlab.runner.case import judged, store_result, store_scenario
from faultlab.runner.redaction import mask_run
from faultlab.scenario import Scenario
from faultlab.scenario.placeholders import escape
from faultlab.scenario.secrets import Found, Secrets, in_arguments, in_text, is_secret_name
from faultlab.system import linux

Variables = Iterable[tuple[str, str]]

# A test may leave its groups and processes to a later one, and it has no fault-free run to compare with.
_EXPECT = {"ignore": ["cleanup", "leak"], "complete_on_success": False}


def keep(
    session: Session, watched: WatchedLaunch, test: Test, failure: Failure, variables: Variables
) -> Path | None:
    """Write the record and return its page, or return None if the launch has done nothing for the test."""
    assert test.name
    watched.sample_now()
    now_s, (launch,) = time.monotonic() - watched.origin_s, reader.read_launches(watched.files)
    if watched.test != test and not _was_active(launch, test.since_s - watched.origin_s):
        return None
    found = [*secrets_in([*os.environ.items(), *variables, *watched.variables]), *in_arguments(session.argv)]
    name = Secrets(found).mask(test.name)
    scenario = _scenario(name, session)
    with tempfile.TemporaryDirectory(dir=session.folder) as private:
        copy = Path(private)
        _copy_output(watched, launch, copy)
        _copy_history(watched, launch, copy, now_s, failure)
        text = failure.text
        if watched.test != test:
            since_s = test.since_s - watched.origin_s
            text = f"These ranks are older than this test, which began at {since_s:.3f} s.\n\n{text}"
        (copy / "pytest.stderr").write_text(text + "\n", "utf-8", "backslashreplace")
        store_scenario(scenario, copy, 0)
        mask_run(scenario, copy, found)
        folder = folders.new_run_folder(Path(session.out), records.folder_name(test.name))
        try:
            return _publish(copy, folder, scenario, name, now_s)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise


def secrets_in(variables: Variables) -> Iterator[Found]:
    for name, value in variables:
        yield from [Found(name, value)] if is_secret_name(name) else in_text(value)


def _was_active(launch: Launch, since_s: float) -> bool:
    """Return whether an earlier test's ranks have communicated or failed since a time.

    Other calls do not count, since ranks that an earlier test has left behind may still sleep and poll.
    """
    recent = takewhile(lambda call: call.t >= since_s, reversed(launch.calls))
    if any(call.op in OPERATIONS or call.op in CREATIONS for call in recent):
        return True
    return any(p.exit and p.has_failed and p.exit.t >= since_s for p in launch.ranks)


def _scenario(name: str, session: Session) -> Scenario:
    """Return a scenario that runs the test again."""
    return Scenario(
        name=folders.safe_name(name.partition("::")[2] or name),
        command=[[escape(sys.executable), "-m", "pytest", escape(name)]],
        cwd=escape(session.root),
        copy_cwd=True,
        sandbox=True,
        expect=_EXPECT,
    )


def _copy_output(watched: WatchedLaunch, launch: Launch, copy: Path) -> None:
    processes = {process.id: process for process in launch.processes}
    for child in watched.children:
        stem = os.path.basename(child.files)
        for suffix in (".stdout", ".stderr"):
            if os.path.exists(child.files + suffix):
                shutil.copyfile(child.files + suffix, copy / f"{stem}{suffix}")
        if stacks := endings.stacks_of(processes[child.id], watched.samples[child.id], watched.origin_s):
            (copy / f"{stem}.stacks").write_text(stacks, "utf-8")


def _copy_history(watched: WatchedLaunch, launch: Launch, copy: Path, now_s: float, failure: Failure) -> None:
    """Copy the history and add its end. The launch's time limit becomes the time at which it was ended."""
    origin_s, status = watched.origin_s, failure.status
    hang = endings.hang_in(launch, now_s, is_cut_short=failure.is_cut_short)
    signal = linux.signal_name(-status) if status < 0 else None
    with (
        (watched.files / reader.HISTORY_FILE).open("rb") as old,
        (copy / reader.HISTORY_FILE).open("wb") as new,
    ):
        new.write(old.readline())
        first = json.loads(old.readline()) | {"time_limit": round(hang.until_s if hang else now_s, 1)}
        new.write(json.dumps(first, separators=(",", ":")).encode() + b"\n")
        shutil.copyfileobj(old, new)
        if hang:  # This is just before the first event that the ending caused.
            stuck = {
                "early": False,
                "from_outside": True,
                "running": [process.id for process in hang.running],
            }
            new.write(events.line(events.Stuck, origin_s + hang.until_s - 1e-5, stuck))
        end_s = origin_s + max(now_s, launch.end)
        ending = {"p": watched.pytest.id, "code": None if signal else status, "signal": signal}
        new.write(events.line(events.Exit, end_s, ending) + events.line(events.End, end_s, {}))


def _publish(copy: Path, folder: Path, scenario: Scenario, name: str, seconds: float) -> Path:
    for path in copy.iterdir():
        shutil.copyfile(path, folder / path.name)
    run = judged(scenario, reader.read(folder), folder, 0, seconds)
    if not run.findings:  # By default, a command is not judged while its ranks live on, as a Pool's do.
        scenario = scenario.replace(expect=_EXPECT | {"command_exit": 0})
        store_scenario(scenario, folder, 0)
        run = judged(scenario, run.history, folder, 0, seconds)
    store_result(run)
    page = write_files(scenario, run.history, run.judgement, folder)
    records.finish(folder, name)
    return page
