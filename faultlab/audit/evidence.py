"""What a job's history shows of its design, so that a question gives the right remedy and line.

A remedy never advises what the job already does. These functions find out what that is.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from math import prod
from pathlib import Path

from faultlab.audit import source, symptoms
from faultlab.audit.profile import Profile
from faultlab.audit.statements import Source
from faultlab.checks.analysis.blame import left_behind, stack_site
from faultlab.checks.analysis.order import failed_wait
from faultlab.checks.analysis.stray_calls import stack_of
from faultlab.grouping import grouped
from faultlab.history.model import Call, Launch, Process
from faultlab.history.origins import Origins
from faultlab.observe.sites import is_users
from faultlab.protocol.events import Site
from faultlab.protocol.points import OPERATIONS, path_of
from faultlab.runner.result import Run
from faultlab.search.experiments import Symptom
from faultlab.wording import describe_ranks, exit_text


def blaming(symptom: Symptom, site: Site | None, library: Site | None = None) -> Symptom:
    """Return the symptom with this line to change."""
    findings = [replace(finding, site=site, library=library) for finding in symptom.findings[:1]]
    return replace(symptom, site=site, library=library, findings=(*findings, *symptom.findings[1:]))


def flag_reduction(profile: Profile) -> Call | None:
    """Return an all_reduce that the job makes in every step, and that looks like a vote on a flag."""
    steps = len(profile.main_loop.highest) if profile.main_loop else 0
    votes = grouped(filter(_is_vote, profile.launch.calls), lambda call: (call.process, call.site))
    return next((calls[0] for calls in votes if len(calls) >= steps), None)


def _is_vote(call: Call) -> bool:
    detail = call.detail
    if call.op != "all_reduce" or detail.get("native") or sum(map(prod, detail.get("shapes", ()))) != 1:
        return False
    return "float" not in detail.get("dtype", "") or detail.get("reduce") in ("MAX", "MIN")


def dropped_status(launch: Launch) -> str | None:
    """Return the remedy for a command that exited 0 although one of its ranks did not."""
    for rank in launch.last_attempts if launch.commands else ():
        if rank.exit and rank.has_failed:
            return (
                f"The command exited 0 although {describe_ranks([rank])} {exit_text(rank.exit)}. Have the "
                "script or process that starts the ranks check their statuses, and pass a failure on."
            )
    return None


def never_ending(run: Run) -> Iterator[Symptom]:
    """Find a job that never ends. If a survivor lingers outside any wait, as in a loop, blame that line.

    If all survivors have ended, blame the line of the script that waits for the victim.
    """
    launch = symptoms.faulty_launch(run)
    victims = {target for firing in launch.firings for target in firing.targets}
    waiting = {wait.process for wait in launch.waits if wait.end is None}
    lingering = [p for p in launch.ranks if p not in victims and p not in waiting and p.stacks]
    site = next(filter(None, map(stack_site, lingering)), None)
    _, running = left_behind(launch)
    if running and victims.issuperset(running):
        site = line_that_starts_ranks(run, [word for words in run.scenario.command for word in words])
    for symptom in symptoms.never_ending(run):
        yield blaming(symptom, site) if site else symptom


def false_success(profile: Profile, run: Run, hint: str) -> Iterator[Symptom]:
    """Find a job that exits 0 after an error. Blame its launcher, or else the `except` that ended it."""
    dropped = dropped_status(symptoms.faulty_launch(run))
    for symptom in symptoms.false_success(profile, run, dropped or hint):
        site = None if dropped else _swallowing_handler(profile, run)
        yield blaming(symptom, site) if site else symptom


def _swallowing_handler(profile: Profile, run: Run) -> Site | None:
    launch = symptoms.faulty_launch(run)
    failed = [launch.firings[0].call, *filter(failed_wait, launch.calls)]
    call = next((c for c in failed if c and c.process.exit and c.process.exit.code == 0), None)
    if call is None:
        return None
    errors = (RuntimeError, OSError) if path_of(call.op) else (RuntimeError,)
    handlers = list(source.swallowing_handlers(_whole_stack(profile, call)[::-1], errors))
    later = (other for other in call.process.calls if other.t > call.t and not other.parent)
    went_on = any(other.op in (*OPERATIONS, "step") for other in later)
    # Of several handlers that only sometimes raise again, an inner one lets the rank carry on with its work.
    return handlers[0 if went_on else -1] if handlers else None


def skipping_branch(profile: Profile, run: Run) -> Site | None:
    """Return the `if` by which the faulty rank left out a collective or step that it makes with no fault."""
    process = symptoms.faulty_launch(run).firings[0].process
    usual = _twin(profile, process)
    previous: Call | None = None
    for made, expected in zip(_work(process), _work(usual) if usual else [], strict=False):
        if _place(made) != _place(expected):
            after = in_users_folder(profile.run, stack_of(previous)) if previous else []
            return source.skipping_branch(in_users_folder(profile.run, stack_of(expected)), after)
        previous = expected
    return _branch_around_step(profile, run)


def _branch_around_step(profile: Profile, run: Run) -> Site | None:
    """A rank that leaves out a whole step makes the usual calls. It only gets to the fault's point twice."""
    hit = symptoms.faulty_launch(run).firings[0].call
    if hit is None:
        return None
    work = set(_work(hit.process))
    calls = [call for call in hit.process.calls if call in work or call.op == hit.op]
    following = {call: after for call, after in pairwise(calls) if call.op == hit.op and call.t <= hit.t}
    then, before = following.pop(hit, None), list(following.values())
    if then is None or then in work or not before or not work.issuperset(before):
        return None
    return source.skipping_branch(_whole_stack(profile, before[-1]), in_users_folder(run, stack_of(hit)))


def _work(process: Process) -> list[Call]:
    return [call for call in process.calls if call.op in (*OPERATIONS, "step") and not call.parent]


def _place(call: Call) -> tuple[str, str]:
    return call.op, str(call.site)


def _twin(profile: Profile, process: Process) -> Process | None:
    """Return the same rank in the fault-free run, which has recorded whole stacks."""
    return next((p for p in profile.launch.ranks if p.name == process.name), None)


def _whole_stack(profile: Profile, call: Call) -> list[Site]:
    usual = _twin(profile, call.process)
    same = (c for c in (usual.calls if usual else ()) if c.nth == call.nth and _place(c) == _place(call))
    return in_users_folder(profile.run, stack_of(next(same, call)))


def in_users_folder(run: Run, stack: Sequence[Site]) -> list[Site]:
    """Point a run's lines at the user's files, since its private copy is gone once it ends."""
    origins = Origins.read(run.dir)
    return [Site(origins.original(file), line) for file, line in stack]


def scripts_in(run: Run, words: Sequence[str]) -> dict[str, str]:
    """Return the path and the text of each of the user's text files that the words of a command name."""
    named = [Site(os.path.join(run.scenario.cwd or "", word), 0) for word in words]
    files = (site.file for site in in_users_folder(run, named))
    texts = {file: _beginning_of(file) for file in files if os.path.isfile(file) and is_users(file)}
    return {file: text for file, text in texts.items() if "\0" not in text}


def _beginning_of(file: str) -> str:
    with Path(file).open(errors="replace") as stream:
        return stream.read(1 << 20)


def line_that_starts_ranks(run: Run, words: Sequence[str]) -> Site | None:
    """Return the line at which a command's script starts the ranks."""
    script, text = next(iter(scripts_in(run, words).items()), ("", ""))
    if script.endswith(".py"):
        parsed = Source([script])
        return parsed.only(parsed.calls_of("spawn", "start_processes", "Process", "Popen"))
    ranks = symptoms.faulty_launch(run).ranks
    programs = {os.path.basename(word) for rank in ranks for word in rank.argv if word.endswith(".py")}
    lines = [
        Site(script, number)
        for number, line in enumerate(text.splitlines(), 1)
        if any(name in line.partition("#")[0] for name in programs or ["python", "torchrun"])
    ]
    return lines[-1] if lines else None
