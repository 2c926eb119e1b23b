"""One audit: profiles the job, runs the plan, and confirms what it found."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from faultlab.audit.probes import Probe, Stage, Symptom
from faultlab.audit.profile import Profile
from faultlab.audit.questions import CLEAN, QUESTIONS, WITH_FAULTS, clean, race
from faultlab.audit.results import Answer, Bug, Result, answer
from faultlab.audit.subject import Subject, judged_as_sound, reproducer, why_unproved
from faultlab.grouping import grouped
from faultlab.history.folders import new_run_folder
from faultlab.runner.case import drop_workdir
from faultlab.runner.redaction import trim_output
from faultlab.runner.result import Run
from faultlab.scenario.masking import dump_masked
from faultlab.search.engine import as_finished
from faultlab.search.outcomes import Outcome

_DEPTH_UNTIL_S = 45.0  # with no budget given, so that the whole takes about a minute
_LONGEST_S = 900.0
_REPEATS = 2  # of a failure: one warm, and one cold
_MOST_CONFIRMED = 10
_SAVES_BEFORE_ALL = 3  # of each question; a checkpoint of many files would keep the others waiting


class Audit:
    """All that it has found can be read at any moment, as after an interruption.

    With no `budget_s`, every distinct point is tried once, unless that takes over 15 minutes.
    """

    def __init__(
        self,
        subject: Subject,
        *,
        only: Sequence[str] = QUESTIONS,
        jobs: int = 1,
        budget_s: float | None = None,
        strict: bool = False,
    ) -> None:
        self.subject, self.name = subject, subject.runner.scenario.name
        self.questions = [question for question in QUESTIONS if question in only]
        self.folder = new_run_folder(subject.out, f"audit-{self.name}")
        self.progress: Callable[[str, float | None], object] = lambda *_: None  # once a run
        self.on_bug: Callable[[Bug], object] = lambda _: None  # as each distinct one is found
        self.on_run: Callable[[Run], object] = lambda _: None  # for each run that is kept
        self.results: list[Result] = []
        self.errors: list[str] = []  # where faultlab itself broke
        self.runs, self.seconds, self.interrupted = 0, 0.0, False
        self._jobs, self._budget_s, self._strict = jobs, budget_s, strict
        self._bugs: dict[str, Bug] = {}
        self._planned: list[Probe] = []
        self._is_planned = False
        self._started_s = 0.0

    @property
    def bugs(self) -> list[Bug]:
        """Failures first, and then in the order of the questions."""
        return sorted(self._bugs.values(), key=lambda bug: _rank(bug.symptom, bug.question))

    @property
    def is_complete(self) -> bool:
        """Whether something was tested, and every distinct point was tried."""
        tried = {result.probe for result in self.results}
        has_all = all(probe in tried for probe in self._planned if probe.stage < Stage.DEPTH)
        tested = any(one.status != "not tested" for one in self.answers())
        return self._is_planned and has_all and tested and not self.subject.obstacle

    @property
    def outcome(self) -> Outcome:
        if any(bug.is_failure or self._strict for bug in self.bugs):
            return "fail"
        return "error" if self.errors else "pass" if self.is_complete else "invalid"

    def answers(self) -> list[Answer]:
        return [self._answer(question) for question in self.questions]

    def run(self, *, confirm: bool = True) -> None:
        """Raises only KeyboardInterrupt, or OSError if its folder cannot be written."""
        self._started_s, runs_before = time.monotonic(), self.subject.runner.runs
        try:
            self.progress("the fault-free runs", None)
            if profile := self.subject.profile(self.folder, self._jobs):
                self._ask_clean(profile)
                self._ask_with_faults(profile)
                if confirm and not self.subject.obstacle:
                    self._confirm(profile)
        except KeyboardInterrupt:
            self.interrupted = True
            raise
        finally:
            if self.subject.learned:
                self._note_occasional_failure(self.subject.learned)
            self.errors += self.subject.profiler.errors
            self.runs, self.seconds = (
                self.subject.runner.runs - runs_before,
                time.monotonic() - self._started_s,
            )

    def _answer(self, question: str) -> Answer:
        results = [result for result in self.results if result.probe.question == question]
        seen = (bug for bug in self.bugs if any(probe.question == question for probe in bug.seen_in))
        own = (
            bug for bug in self.bugs if bug.question == question or (question == CLEAN and bug.needs_no_fault)
        )
        bugs = list(dict.fromkeys([*own, *seen]))
        if not bugs and (why := self._why_not(question)):
            return Answer(question, "not tested", why)
        planned, profile = [p for p in self._planned if p.question == question], self.subject.learned
        if not (bugs or planned or question == CLEAN):
            return Answer(question, "not tested", "the job has no point at which such a fault could be put")
        found = answer(question, planned, results, bugs)
        if (
            found.status == "pass"
            and question == "resume"
            and profile
            and (why := profile.why_resume_is_unproved())
        ):
            return Answer(question, "not tested", why)
        return found

    def _why_not(self, question: str) -> str | None:
        profile, obstacle = self.subject.learned, self.subject.obstacle
        if profile is None or (not self._is_planned and not obstacle):
            return obstacle or "the audit was interrupted"
        if question == CLEAN:
            return None if profile.again else obstacle
        return obstacle or WITH_FAULTS[question].why_not(profile)

    def _ask_clean(self, profile: Profile) -> None:
        """A job that fails with no fault is reported whichever questions were asked."""
        if CLEAN not in self.questions and not (self.subject.obstacle and profile.run.findings):
            return
        self.questions = [question for question in QUESTIONS if question in (CLEAN, *self.questions)]
        for run in filter(None, (profile.run, profile.again)):
            for symptom in _clean_symptoms(profile, run):
                self._note(CLEAN, symptom, run, None)
            self.on_run(run)

    def _note_occasional_failure(self, profile: Profile) -> None:
        """It is a race, so `race` may have found the timing that makes it certain."""
        if run := profile.failed:
            self.questions = [question for question in QUESTIONS if question in (CLEAN, *self.questions)]
            for symptom in race.symptoms(profile, run):
                if not (bug := self._bugs.get(symptom.signature)):
                    bug = self._note(CLEAN, symptom, run, None)
                    bug.reproduced = 1, 3
                    _write_reproducer(bug)
                    self.on_run(run)
                bug.needs_no_fault = True

    def _ask_with_faults(self, profile: Profile) -> None:
        asked = [WITH_FAULTS[name] for name in self.questions if name != CLEAN and not self.subject.obstacle]
        self._planned = _in_order(p for one in asked if not one.why_not(profile) for p in one.probes(profile))
        self._is_planned = True
        if profile.first_resume:
            self._take_over(profile, *profile.first_resume)
        due = itertools.takewhile(self._has_time_for, self._planned[len(self.results) :])
        tasks = (functools.partial(self._try, probe) for probe in due)
        with contextlib.closing(as_finished(tasks, profile.runs_at_once(self._jobs))) as finished:
            for probe, run, same_as in finished:
                self._record(profile, probe, run, same_as)
                self.progress(*self._stage())

    def _take_over(self, profile: Profile, probe: Probe, run: Run) -> None:
        """Counts a run that was made to profile the job, if its question is asked."""
        if any(one.question == probe.question for one in self._planned):
            others = (
                one for one in self._planned if (one.question, one.faults) != (probe.question, probe.faults)
            )
            self._planned = [probe, *others]
            self._record(profile, probe, run, None)

    def _stage(self) -> tuple[str, float]:
        """Its name, and the share of it that is done."""
        first_round = sum(probe.stage < Stage.DEPTH for probe in self._planned)
        if len(self.results) <= first_round:
            return "trying each point", len(self.results) / first_round
        by_count = (len(self.results) - first_round) / (len(self._planned) - first_round)
        by_time = (time.monotonic() - self._started_s) / (self._budget_s or _DEPTH_UNTIL_S)
        return "trying other ranks and steps", min(1.0, max(by_count, by_time))

    def _try(self, probe: Probe) -> tuple[Probe, Run, Probe | None]:
        return probe, *self.subject.run_probe(probe)

    def _has_time_for(self, probe: Probe) -> bool:
        usual_s = _DEPTH_UNTIL_S if probe.stage == Stage.DEPTH else _LONGEST_S
        return time.monotonic() - self._started_s < (self._budget_s or usual_s)

    def _record(self, profile: Profile, probe: Probe, run: Run, same_as: Probe | None) -> None:
        if run.verdict == "error":
            self.errors.append(f"{run.reasons[0]} ({run.dir})")
        symptoms = {symptom.signature: symptom for symptom in _symptoms(profile, probe, run)}
        bugs = [self._note(probe.question, symptom, run, probe) for symptom in symptoms.values()]
        self.results.append(Result(probe, run.dir, bugs, why_unproved(run), same_as))
        self._share_relaunches()
        if not any(bug.run is run for bug in bugs):
            drop_workdir(run)
            trim_output(run.scenario, run.history)
        self.on_run(run if bugs else judged_as_sound(run, self.subject.runner.case))

    def _share_relaunches(self) -> None:
        """A probe that was not relaunched has the result of the one that left the same folder."""
        by_probe = {result.probe: result for result in self.results}
        for result in self.results:
            if result.same_as and (other := by_probe.get(result.same_as)):
                result.same_as, result.reason = None, result.reason or other.reason
                for bug in other.bugs:
                    if any(finding.check == "resume" for finding in bug.symptom.findings):
                        result.bugs.append(bug)
                        bug.seen_in.append(result.probe)

    def _note(self, question: str, symptom: Symptom, run: Run, probe: Probe | None) -> Bug:
        """A bug belongs to the first question that it fails, whichever run happened to end first."""
        bug = self._bugs.get(symptom.signature)
        is_news = bug is None or (symptom.severity == "failure" and not bug.is_failure)
        if bug is None:
            bug = Bug(question, symptom, run, reproducer(run, symptom), self._new_path(symptom), probe)
            self._bugs[symptom.signature] = bug
            _write_reproducer(bug)
        elif _rank(symptom, question) < _rank(bug.symptom, bug.question):
            bug.reproducer = bug.reproducer.rename(self._new_path(symptom)) if is_news else bug.reproducer
            bug.question, bug.probe = question, probe
            bug.symptom, bug.run, bug.scenario = symptom, run, reproducer(run, symptom)
            _write_reproducer(bug)
        if is_news:
            self.on_bug(bug)
        bug.seen_in += filter(None, [probe])
        return bug

    def _new_path(self, symptom: Symptom) -> Path:
        paths = (self.folder / f"{symptom.severity}-{number}.yaml" for number in itertools.count(1))
        return next(path for path in paths if not path.exists())

    def _confirm(self, profile: Profile) -> None:
        def repeat(bug: Bug, *, cold: bool) -> tuple[Bug, bool, Run]:
            return bug, cold, self.subject.runner.run(bug.run.scenario, cold=cold)

        failures = [bug for bug in self.bugs if bug.is_failure][:_MOST_CONFIRMED]
        tasks = [functools.partial(repeat, bug, cold=cold) for cold in (True, False) for bug in failures]
        with contextlib.closing(as_finished(tasks, profile.runs_at_once(self._jobs))) as finished:
            for done, (bug, cold, run) in enumerate(finished, 1):
                found = _symptoms(profile, bug.probe, run) if bug.probe else _clean_symptoms(profile, run)
                shows = any(symptom.signature == bug.symptom.signature for symptom in found)
                bug.reproduced = bug.reproduced[0] + shows, bug.reproduced[1] + 1
                bug.cold = shows if cold else bug.cold
                self.subject.runner.case.discard(run)
                _write_reproducer(bug)
                self.progress("confirming", done / (_REPEATS * len(failures)))


def _rank(symptom: Symptom, question: str) -> tuple[bool, int, bool]:
    return symptom.severity != "failure", QUESTIONS.index(question), symptom.remedy is None


def _clean_symptoms(profile: Profile, run: Run) -> Iterator[Symptom]:
    if run.refusal:
        return iter(())
    return clean.symptoms_of_repeating(profile, run) if run is profile.again else clean.symptoms(run)


def _symptoms(profile: Profile, probe: Probe, run: Run) -> Iterator[Symptom]:
    """A run shows nothing about the question if its fault never fired, or if it failed after a refusal."""
    launches = run.history.launches
    if run.refusal or not (launches and launches[0].firings):
        return iter(())
    return WITH_FAULTS[probe.question].symptoms(profile, run)


def _in_order(probes: Iterable[Probe]) -> list[Probe]:
    """By stage, and within one the questions take turns, so that each shows its first failure early."""
    distinct = {(probe.question, probe.faults): probe for probe in sorted(probes, key=lambda p: -p.stage)}
    ordered = sorted(distinct.values(), key=lambda probe: probe.stage)
    queues = grouped(ordered, lambda probe: (probe.stage == Stage.DEPTH, probe.question))
    turns = {probe: turn for queue in queues for turn, probe in enumerate(queue)}

    def priority(probe: Probe) -> tuple[Stage, int, int]:
        is_overtaken = probe.stage == Stage.SAVES and turns[probe] >= _SAVES_BEFORE_ALL
        return (
            Stage.EVERY_POINT if is_overtaken else probe.stage,
            turns[probe],
            QUESTIONS.index(probe.question),
        )

    return sorted(turns, key=priority)


def _write_reproducer(bug: Bug) -> None:
    """One that failed only sometimes is repeated."""
    hits, runs = bug.reproduced
    scenario = bug.scenario if hits == runs else bug.scenario.replace(repeat=10)
    lines = (f"{bug.question}: {bug.symptom.message}", bug.confirmation())
    Path(bug.reproducer).write_text(dump_masked(scenario, lines), "utf-8")
