"""An audit is a search whose planners are questions. This module runs one, and answers each question."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from faultlab.audit import accepting, lines, symptoms
from faultlab.audit.job import AuditedJob
from faultlab.audit.planner import NOTHING_TO_ACT_ON, Question
from faultlab.audit.profile import FAULT_FREE
from faultlab.audit.questions import CLEAN, QUESTIONS, race
from faultlab.history.folders import new_run_folder
from faultlab.runner.result import Run
from faultlab.scenario import Acceptance, Problem
from faultlab.search.engine import Budget, Planner, Search
from faultlab.search.experiments import Bug, Experiment, Outcome, Rate, Symptom, Target, Trial
from faultlab.wording import counted

Status = Literal["pass", "warning", "fail", "not tested"]
STATUSES: tuple[Status, ...] = ("fail", "warning", "not tested", "pass")  # The worst comes first.

_LONGEST_S = 900.0  # This applies if the user gives no budget.
_RUNS_TO_CONFIRM = 2  # A job's runs are slow, so a failure gets one more warm run, and a cold one.
# A cold start costs as much as several warm ones, and a failure stays one whatever that shows.
_COLD_LAUNCHES_TO_CONFIRM = 2
# With one of these reasons, a question does not apply to the job. Any other leaves the audit incomplete.
_NOTHING_TO_ASK = {
    *("no-saves", "one-rank", "no-collective", "nothing-to-corrupt"),
    *("no-optimizer", "cannot-spread", "fixed-size"),
}


@dataclass(frozen=True)
class Answer:
    question: str
    status: Status
    detail: str = ""
    bugs: tuple[Bug, ...] = ()
    untested: tuple[str, ...] = ()  # If there are bugs, this says what was not tested beside them.
    is_open: bool = False  # The question applies to the job, and some of it was not tested.


def status_of(trial: Trial) -> Status:
    if any(bug.is_failure for bug in trial.bugs):
        return "fail"
    return "not tested" if trial.untested else "warning" if trial.bugs else "pass"


class Audit(Search):
    """One audit of a job. Several audits may share a job, which is then profiled only once.

    With no `budget_s`, every distinct point is tried once, unless that takes over 15 minutes. A budget counts
    from the end of profiling, and what is left goes to points that are alike, and to other ranks and steps.
    If several audits share a budget, each takes only its `share` of that for such further points.
    """

    job: AuditedJob

    def __init__(
        self,
        job: AuditedJob,
        *,
        only: Sequence[str] = QUESTIONS,
        jobs: int = 1,
        budget_s: float | None = None,
        share: float = 1.0,
        strict: bool = False,
    ) -> None:
        folder = new_run_folder(job.out, f"audit-{job.scenario.name}")
        job.begin_audit(folder, only)
        self._questions = {name: Question(job, name, is_asked=name in only) for name in QUESTIONS}
        budget = Budget(
            seconds=budget_s or _LONGEST_S,
            depth_seconds=(budget_s or 0) * share,
            includes_profiling=budget_s is None,
            runs_to_confirm=_RUNS_TO_CONFIRM,
            cold_launches_to_confirm=math.inf if budget_s else _COLD_LAUNCHES_TO_CONFIRM,
            hits_to_shrink=1,
        )
        super().__init__(job, list(self._questions.values()), budget, jobs=jobs, folder=folder)
        self._strict = strict
        self._intermittent: list[Bug] = []  # These bugs also showed in some runs with no fault.
        # These runs had a bad relaunch that their own question did not report. Other trials may share it.
        self._bad_relaunches: dict[Experiment, Run] = {}

    @property
    def questions(self) -> list[str]:
        return [name for name, question in self._questions.items() if question.is_asked]

    @property
    def outcome(self) -> Outcome:
        if any(bug.is_failure or self._strict for bug in self.unaccepted_bugs):
            return "fail"
        if self.errors:
            return "error"
        answers = self.answers()
        is_incomplete = (
            self.job.untested() or self.job.cold_run_left or any(answer.is_open for answer in answers)
        )
        return "invalid" if is_incomplete or all(a.status == "not tested" for a in answers) else "pass"

    @property
    def unaccepted_bugs(self) -> list[Bug]:
        return [bug for bug in self.bugs if not self._kinds[bug]]

    def reason_to_accept(self, bug: Bug) -> str | None:
        """Return the reason that the scenario gives for accepting a bug, or None if it does not accept it."""
        entry = self._kinds[bug]
        return entry.reason if isinstance(entry, Acceptance) else None

    def idle_acceptances(self) -> dict[int, Problem]:
        """Return a warning for each entry of `audit.accept` that has matched nothing, by its position."""
        scenario = self.job.as_written
        if self.interrupted or self.job.blocker:
            return {}
        return {
            index: scenario.problem_with_audit_entry("accept", index, accepting.describe_idle(entry))
            for index, entry in enumerate(scenario.audit.accept)
            if not any(self._kinds[b] == entry or accepting.accepts(entry, b.symptom) for b in self.bugs)
        }

    def _kind_of(self, symptom: Symptom) -> Acceptance | None:
        """An accepted bug takes in only symptoms that the same entry accepts, so that it hides no other."""
        return self.job.entry_accepting(symptom)

    def _bugs_to_confirm(self) -> list[Bug]:
        return [bug for bug in self.unaccepted_bugs if bug.is_failure]

    def answers(self) -> list[Answer]:
        return [self._answer(self._questions[name]) for name in self.questions]

    def window(self, bug: Bug) -> str:
        """Say where in the job the faults of the bug's own question bring it out."""
        trials = (trial for trial in self._questions[bug.planner].trials if bug in trial.bugs)
        # Of several holds in one run, those to which the bug has been shrunk bring it out.
        tried = (bug.experiment if trial.experiment.parts else trial.experiment for trial in trials)
        targets = list(dict.fromkeys(experiment.target for experiment in tried if experiment.target))
        targets.sort(key=lambda target: target.position)
        places = list(map(_describe, targets))
        if len(places) < 2:
            return "".join(places)
        return f"at {len(places)} points, the first {places[0]}, the last {places[-1]}"

    def run(self, *, confirm: bool = True) -> None:
        try:
            super().run(confirm=confirm)
        finally:
            self._add_intermittent_failure()

    def experiments(self) -> Iterator[tuple[Planner, Experiment]]:
        """The runs that profiling has put off are made even if time is up, since a pass needs them."""
        clean, begun = self._questions[CLEAN], set()
        for planner, experiment in super().experiments():
            begun.add(experiment)
            is_settled = self._questions[planner.name].is_settled(experiment)
            if not is_settled or self._elapsed_s() < self._budget.depth_seconds:
                yield planner, experiment
        if clean.is_asked:
            yield from ((clean, left) for left in clean.experiments or () if left not in begun)
        elif self.job.cold_run_left and not any(bug.is_failure for bug in self.unaccepted_bugs):
            yield clean, self.job.cold_run_left

    def record(self, planner: Planner, experiment: Experiment, run: Run) -> Trial:
        clean = self._questions[CLEAN]
        if planner is clean and experiment in self.job.runs_left():
            self.job.learn(experiment, run)
            clean.is_asked |= experiment.own_hash_seeds and symptoms.is_fatal(run)
        trial = super().record(planner, experiment, run)
        has_bad_relaunch = any(f.check == "resume" for f in (*run.findings, *run.judgement.warnings))
        if has_bad_relaunch and experiment.may_share_relaunch and not any(map(_is_of_a_relaunch, trial.bugs)):
            self._bad_relaunches[experiment] = run
        self._share_relaunches()
        return trial

    def _share_relaunches(self) -> None:
        """Give each trial whose relaunch was skipped the result of the one that left the same files."""
        trials = {trial.experiment: trial for trial in self.trials}
        for skipped, relaunched in self.job.relaunched_by.copy().items():  # Other threads add to it.
            trial, other = trials.get(skipped), trials.get(relaunched)
            if trial and other:
                del self.job.relaunched_by[skipped]
                trial.untested = trial.untested or other.untested
                bugs = list(filter(_is_of_a_relaunch, other.bugs))
                if (run := self._bad_relaunches.get(relaunched)) and self.job.learned:
                    profile = self.job.learned
                    found = [lines.with_line(profile, run, s) for s in symptoms.bad_resume(profile, run)]
                    bugs = self._add_bugs(self._questions[trial.planner], found, relaunched, run)
                trial.bugs += [bug for bug in bugs if bug not in trial.bugs]

    def _add_intermittent_failure(self) -> None:
        """Report a fault-free run that failed although others passed.

        That is a race, so this comes last: `race` may have found the timing that makes it certain.
        """
        profile, clean = self.job.learned, self._questions[CLEAN]
        if not (profile and profile.intermittent):
            return
        clean.is_asked = True
        for symptom in race.judge(profile, profile.intermittent):
            bug = self._by_signature.get(self._key(symptom))
            if not (bug and bug.is_failure):
                bug = self._add_bug(bug, clean, symptom, FAULT_FREE, profile.intermittent)
                bug.rate = Rate(1, 3)  # Profiling makes at least three runs with no fault.
                self._publish(bug)
            self._intermittent.append(bug)

    def _answer(self, question: Question) -> Answer:
        """A question passes only if each of its distinct points was tried, and each run proved something."""
        name, trials = question.name, question.trials
        own = [b for b in self.bugs if b.planner == name or (name == CLEAN and b in self._intermittent)]
        seen = [bug for bug in self.bugs if any(bug in trial.bugs for trial in trials)]
        bugs, gaps = tuple(dict.fromkeys(own + seen)), self._gaps(question)
        if unaccepted := [bug for bug in bugs if not self._kinds[bug]]:
            worst = max(unaccepted, key=lambda bug: bug.is_failure)
            detail = worst.symptom.title if worst.planner == name else f"the same as under {worst.planner}"
            if hits := sum(worst in trial.bugs for trial in trials):
                detail = f"{hits} of {counted(_points_in(trials), 'point')}: {detail}"
            return Answer(name, "fail" if worst.is_failure else "warning", detail, bugs, gaps, bool(gaps))
        if reason := self._why_not_asked(question) or "; ".join(gaps):
            return Answer(name, "not tested", reason, bugs, is_open=True)
        if bugs:
            codes = dict.fromkeys(bug.symptom.public_code for bug in bugs)
            tried = [counted(_points_in(trials), "point")] if trials else []
            return Answer(name, "pass", "; ".join([*tried, f"accepted: {', '.join(codes)}"]), bugs)
        if question.cannot_pass:
            return Answer(name, "not tested", question.cannot_pass.message)
        idle = {t: t.untested.message for t in trials if t.untested and t.untested.code in _NOTHING_TO_ASK}
        if not (trials := [trial for trial in trials if trial not in idle]) and idle:
            return Answer(name, "not tested", "; ".join(dict.fromkeys(idle.values())))
        if trials and all(trial.untested for trial in trials):
            return Answer(name, "not tested", _proved_nothing(trials, trials))
        if name != CLEAN and not trials:
            return Answer(name, "not tested", "the job has no point at which such a fault could be injected")
        return Answer(name, "pass", counted(_points_in(trials), "point") if trials else "")

    def _gaps(self, question: Question) -> tuple[str, ...]:
        """Say which parts of a question apply to the job, and were not tested."""
        trials, reasons = question.trials, []
        if untried := question.untried():
            reasons.append(f"{counted(untried, 'point')} not reached in time: give it longer with --for")
        if unproved := [trial for trial in trials if _leaves_a_gap(trial) and not self._has_failed(trial)]:
            reasons.append(_proved_nothing(unproved, trials))
        if question.cannot_pass and question.cannot_pass.code not in _NOTHING_TO_ASK:
            reasons.append(question.cannot_pass.message)
        last = trials[-1].untested if trials else question.cannot_pass
        if self.job.storage and last and last.code == "cannot-spread":  # The user has asked about nodes.
            reasons.append(last.message)
        if question.name == CLEAN and not self.job.blocker:
            reasons += [reason.message for reason in self.job.untested()]
        if self.job.learned and not self.job.blocker and not any(map(self._has_failed, trials)):
            reasons += accepting.gaps(self.job.learned, question.name, trials, self.job.entry_accepting)
        return tuple(reasons)

    def _has_failed(self, trial: Trial) -> bool:
        return any(bug.is_failure and not self._kinds[bug] for bug in trial.bugs)

    def _why_not_asked(self, question: Question) -> str | None:
        profile, blocker = self.job.learned, self.job.blocker
        if blocker and not (question.name == CLEAN and profile and profile.again):
            return blocker.message
        return "the audit was interrupted" if question.experiments is None else None


def _describe(target: Target) -> str:
    rank = {"all": " on all ranks", "": ""}.get(target.rank, f" on rank {target.rank}")
    return ", ".join((target.point + rank, *target.setting))


def _points_in(trials: list[Trial]) -> int:
    return len({part.identity for t in trials for part in t.experiment.parts or (t.experiment,)})


def _is_of_a_relaunch(bug: Bug) -> bool:
    return any(finding.check == "resume" for finding in bug.symptom.findings)


def _leaves_a_gap(trial: Trial) -> bool:
    if not (trial.untested and trial.experiment.is_required):
        return False
    is_idle = trial.experiment.may_not_fire and trial.untested.code in NOTHING_TO_ACT_ON
    return not (is_idle or trial.untested.code in _NOTHING_TO_ASK)


def _proved_nothing(unproved: list[Trial], trials: list[Trial]) -> str:
    assert unproved[0].untested
    return (
        f"{len(unproved)} of {counted(len(trials), 'point')} proved nothing: {unproved[0].untested.message}"
    )
