"""Describes what the search of an existing test has found, and what it could not try."""

from __future__ import annotations

import math
import os
import shlex
from collections.abc import Iterator

from faultlab import codes
from faultlab.findings import Place
from faultlab.history.model import Call
from faultlab.protocol.existing_tests import LOOK_UP
from faultlab.protocol.points import path_of
from faultlab.report import diagnostics, github
from faultlab.report.diagnostics import Diagnostic
from faultlab.report.quotes import Quote, Sources
from faultlab.report.text import one_line, tag
from faultlab.search.experiments import Bug, Rate, describe_rate
from faultlab.search.flakes.memory import Progress
from faultlab.search.flakes.pauses import Pauses
from faultlab.search.flakes.ports import PortFinding
from faultlab.search.flakes.proofs import ScheduleProof, SeedProof
from faultlab.search.flakes.races import Race, race_in
from faultlab.search.flakes.runs import PytestRun, pytest_run
from faultlab.search.flakes.search import FlakeSearch
from faultlab.warm.python_command import HASH_SEED_VARIABLE
from faultlab.wording import at, counted, first_few, limit, listed, rank_numbers, source_text, was

_MOST_NOTES = 2


def command_for(search: FlakeSearch) -> str:
    """Return the command that runs the test alone, in the way in which the search ran it."""
    job, test = search.job, search.job.test
    words, name = (
        ["torchrun", f"--nproc-per-node={test.processes}", "-m"] if test.processes else [],
        test.name,
    )
    if job.survey and job.has_varying_id and job.suite.hash_seed:
        # The test has this id only under this seed.
        words.insert(0, f"{HASH_SEED_VARIABLE}={job.suite.hash_seed}")
        name = "::".join([name.removesuffix("::".join(["", *test.request.names])), *(job.survey.names or ())])
    workers = ["--dist=each", f"--tx={test.request.workers}*popen"] if test.request.workers else []
    return shlex.join([*words, "pytest", name, *workers])


def replay_of(search: FlakeSearch) -> str | None:
    """Return the command that makes a flaky test fail, if one is known."""
    if cause := search.planner.cause:
        return _with_faults(search, cause.suspect)
    if (proof := search.planner.seed_proof) and not proof.is_refuted:
        return _with_options(search, f"--fault-hash-seeds={','.join(map(str, proof.seeds))}")
    return None


def _with_faults(search: FlakeSearch, suspect: Bug) -> str:
    faults = suspect.experiment.faults
    return _with_options(search, *(word for fault in faults for word in ("--fault-inject", fault.describe())))


def _with_options(search: FlakeSearch, *words: str) -> str:
    return " ".join([command_for(search), *map(_quoted, [*words, *search.job.suite.sandbox.pytest_args()])])


def _quoted(word: str) -> str:
    """Quote a word for a shell. A fault with a glob has single quotes, and reads better in double ones."""
    return f'"{word}"' if "'" in word and set(word).isdisjoint('"$`\\!') else shlex.quote(word)


def describe_failure(search: FlakeSearch) -> list[str]:
    """Return the lines of a failure: the exception first, then the cause, and then what to type next."""
    source = [line.plain for quote in _quotes(search) for line in diagnostics.describe_quote(quote, ":::")]
    return [_title(search), *(f"  {line}" for line in source), *describe_cause(search)]


def annotate_failure(search: FlakeSearch) -> None:
    """Annotate a failing test under GitHub Actions. A race has two lines, and either may need the change."""
    evidence = tuple(line.strip() for line in describe_cause(search))
    github.annotate([Diagnostic("failure", "", _title(search), places=_quotes(search), evidence=evidence)])


def _title(search: FlakeSearch) -> str:
    assert search.shown
    return f"{'flaky' if search.verdict == 'flaky' else 'fails with no fault'}: {search.shown.exception}"


def _quotes(search: FlakeSearch) -> tuple[Quote, ...]:
    """Quote the two sides of a race, or else the line at which a rank failed."""
    cause = search.planner.cause
    run = pytest_run(cause.suspect.run) if cause else search.shown
    if not (run and run.history.launches):
        return ()
    race = race_in(run, search.planner.pauses) if cause else None
    sides = {"was paused here": race.firing.call, "got here meanwhile": race.early} if race else {}
    places = [
        Place(f"{call.process.name} {what}", call.site, call.library)
        for what, call in sides.items()
        if call and call.site
    ]
    for rank in run.launch.ranks:
        if not places and (error := rank.error) and error.site and error.origin != "communication":
            places.append(Place(f"{rank.name} raised {error.type} here", error.site, error.library))
    quotes = map(Sources(run.scenario, run.history, run.dir).quote, places)
    return tuple(quote for quote in quotes if quote.lines)


def describe_cause(search: FlakeSearch) -> list[str]:
    """Return the lines that say what makes the test fail, and what to type next."""
    planner = search.planner
    lines: list[str] = []
    if cause := planner.cause:
        lines += _schedule(cause, planner.pauses, search.job.fault_free)
    elif planner.seed_proof:
        lines += _seeds(planner.seed_proof, search.job.fault_free)
    else:
        lines.append(f"  alone, with no fault: {_rate(search.job.fault_free)}")
    if replay := replay_of(search):
        lines.append(f"  replay: {replay}")
    elif (proof := planner.cut_short) and proof.suspect.rate.runs > 1:
        lines.append(f"  the time ended in the proof of a schedule with which {_rate(proof.suspect.rate)}")
        lines.append(f"  the next search begins there: {_with_faults(search, proof.suspect)}")
    elif search.verdict == "flaky":
        lines.append(f"  no schedule makes it certain; {coverage(planner.progress)}")
    return lines


def _schedule(proof: ScheduleProof, pauses: Pauses, without: Rate) -> Iterator[str]:
    suspect = proof.suspect
    if race := race_in(pytest_run(suspect.run), pauses):
        yield from _race(race)
    yield from _delay(proof.delay_s)
    cold = "it also failed with real spawn" if suspect.cold else "the time ended before real spawn was tried"
    unfired = f"; in {proof.unfired} more, a pause never fired" if proof.unfired else ""
    yield f"  with the schedule: {_rate(suspect.rate)}{unfired}; {cold}"
    yield f"  without it: {_rate(without)}"
    if not proof.is_to_blame:
        yield "  no effect beyond chance was shown in the time, but the run shows the call that failed"


def _seeds(proof: SeedProof, as_forks: Rate) -> Iterator[str]:
    run, rate = pytest_run(proof.suspect.run), proof.suspect.rate
    if proof.is_refuted:
        both = Rate(rate.failures + proof.control.failures, rate.runs + proof.control.runs)
        yield f"  with real spawn and no fault: {_rate(both)}, whatever the hash seeds"
        yield f"  with forks as ranks: {_rate(as_forks)}"
        return
    ranks = sorted(run.launch.ranks, key=lambda rank: (rank.attempt, rank.rank or 0))
    own = [f"{rank.name} had {run.hash_seeds[rank.pid]}" for rank in ranks if rank.pid in run.hash_seeds]
    first = "the first process" if own else "each process"
    yield f"  {HASH_SEED_VARIABLE}: {', '.join([f'{first} had {proof.seeds[0]}', *own])}"
    yield f"  with these seeds and no fault: {_rate(rate)}"
    if proof.control.runs:
        others = listed(list(map(str, proof.control_seeds)))
        where = " in all processes" if len(proof.control_seeds) == 1 else ""
        yield f"  with {others}{where}: {_rate(proof.control)}"
    if proof.is_to_blame:
        yield "  the order of a set of strings depends on the seed; iterate over `sorted(...)` instead"
    else:
        yield "  the time ended before the seeds were proved to be the cause; look for a loop over a set"


def coverage(progress: Progress) -> str:
    """Say what all searches of a test have tried since its code last changed, and what they have left out."""
    tried = [
        f"{len(progress.tried & progress.planned):,} of {counted(len(progress.planned), 'single pause')}"
    ]
    if progress.seeds_planned:
        tried.append(f"{len(progress.seeds_tried)} of {progress.seeds_planned} choices of hash seeds")
    if progress.ports_planned:
        tried.append(f"{len(progress.ports_tried)} of {counted(len(progress.ports_planned), 'port')}")
    if progress.further:
        tried.append(counted(progress.further, "further schedule"))
    parts = [f"tried {listed(tried)}"]
    if missed := len(progress.missed & progress.planned):
        parts.append(f"{missed:,} never fired or proved nothing, as the test's runs differ")
    for ranks, why in (
        (progress.ranks - progress.paused_ranks - progress.unseen_ranks, ""),
        (progress.unseen_ranks, ", as faultlab did not see such a process"),
    ):
        if ranks:
            parts.append(f"{rank_numbers(ranks)} of {len(progress.ranks)} {was(ranks)} never paused{why}")
    return "; ".join(parts)


def describe_total(searched: list[Progress], unknown: int) -> str:
    """Sum up the coverage of the tests that have ranks. `unknown` tests have never had a run."""
    if not searched:
        return f"coverage so far: none; {counted(unknown, 'test')} still to be run"
    tried = sum(len(progress.tried & progress.planned) for progress in searched)
    planned = counted(sum(len(progress.planned) for progress in searched), "single pause")
    whole = sum(progress.is_whole for progress in searched)
    text = f"coverage so far: {tried:,} of {planned} in {counted(len(searched), 'test')} with ranks"
    text += f", of which {whole:,} {'has' if whole == 1 else 'have'} been searched in full"
    return text + (f"; {counted(unknown, 'other test')} still to be run" if unknown else "")


def describe_port(port: PortFinding, tests: list[str], command: str) -> Iterator[str]:
    if port.port:
        risk = f"{port.line} always uses port {port.port}, and another process may have it"
    else:
        risk = f"another process may take the port that {port.line} chooses, before it is used"
    failed = f"{counted(len(tests), 'test')} failed when faultlab took the port: {first_few(tests)}"
    diagnostic = Diagnostic(
        "warning",
        port.code,
        codes.title(port.code),
        to_change=Quote(one_line(port.line), "", 0),
        evidence=(risk, failed),
        help="Use `init_method='file://...'`, or open the TCPStore on port 0 and pass `store.port` on.",
        replay=f"{command} --fault-take-port={port.nth}",
    )
    yield from diagnostics.describe(diagnostic).plain.split("\n")


def notes(search: FlakeSearch) -> Iterator[str]:
    if search.verdict not in ("searched", "unexplained", "unproved") or not search.job.survey:
        return
    for proof in search.planner.proofs[:_MOST_NOTES]:
        suspect = proof.suspect
        how = "but not with real spawn" if suspect.cold is False else "too few to tell"
        yield (
            f"failed in {suspect.rate.failures} of {counted(suspect.rate.runs, 'run')}, {how} "
            f"({suspect.symptom.message}): {_with_faults(search, suspect)}"
        )
    if refusals := search.job.refusals:
        yield f"{counted(len(refusals), 'run')} proved nothing: {refusals[0]}"
    if search.planner.timed_out:
        pauses = counted(search.planner.timed_out, "pause")
        yield f"{pauses} made a wait time out, which does not count as flaky"
    if not (mode := search.job.mode).virtual_clock:
        yield f"it fails {'on the virtual clock' if mode.warm else 'as a fork'}, so its runs were slow"
    yield from findings(search.job.survey)
    yield from search.planner.examples.warnings
    if search.errors:
        yield f"faultlab broke in a run: {one_line(search.errors[0])}"


def findings(run: PytestRun) -> list[str]:
    """Return what faultlab's own checks say, apart from the exit status of pytest itself."""
    causes = [finding for finding in run.findings if not finding.consequence]
    of_ranks = [f for f in causes if f.check != "outcome" or any(p.role == "rank" for p in f.processes)]
    return [f"{tag(finding.severity, finding.code)}: {finding.message}" for finding in of_ranks[:_MOST_NOTES]]


def _rate(rate: Rate) -> str:
    if rate.failures in (0, rate.runs):
        return f"{rate.failures} of {counted(rate.runs, 'run')} failed"
    return describe_rate(rate.failures, rate.runs)


def _delay(delay_s: tuple[float, float] | None) -> list[str]:
    if not delay_s:
        return []
    passing, failing = (limit(float(f"{seconds:.2g}")) for seconds in delay_s)
    return [
        f"  a delay of {failing} there is enough" + (f", and one of {passing} is not" if delay_s[0] else "")
    ]


def _race(race: Race) -> Iterator[str]:
    firing = race.firing
    assert firing.call
    line = f"  {firing.process.name} was paused {race.when} {_action(firing.call)}"
    yield line + (f", which delayed {_action(race.late)}" if race.late else "")
    if race.check:
        yield f"  it was going by {_action(race.check)}, which the other side makes too"
    if race.early:
        other = race.early.process
        who = other.name if other.role == "rank" else "the launcher"
        if other is firing.process:
            who = "another thread"
        if race.early.t > (firing.until or math.inf):
            verb = "went ahead to"
        elif race.early.failure:
            verb = "meanwhile failed in"
        else:
            verb = "meanwhile got past" if race.early.done else "meanwhile got to"
        yield f"  {who} {verb} {_action(race.early)}"
    elif race.failed and (error := race.failed.error):
        yield f"  {race.failed.name} meanwhile failed at {source_text(error.site, error.library)}"


def _action(call: Call) -> str:
    if path := path_of(call.op):
        what = f"its {call.op.partition(':')[0]} of {one_line(os.path.basename(path), 60)}"
    elif call.op == LOOK_UP:
        kind = "listing" if call.detail["is_listing"] else "look-up"
        what = f"its {kind} of {one_line(os.path.basename(call.detail['path']), 60)}"
    else:
        what = call.op.rpartition(".")[2] if call.op.startswith("call:") else call.op
        what += f" #{call.nth}" if call.nth > 1 else ""
    return what if call.op == "exit" else what + at(call.site, call.library)
