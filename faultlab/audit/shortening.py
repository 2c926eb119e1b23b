"""Finds values for the job's own options with which it saves soon enough to be audited.

1. The first run is watched, and is cut short once its pace shows that it will train for too long.
2. Trials follow, each watched in the same way. If the job saved too rarely, the next trial has another guess
   at its interval. If its steps were too slow or too large, it has smaller batches. If the job failed, it has
   another variant of whichever is to blame.
3. The first trial that saves repeatedly and ends well is adopted, and becomes the audit's fault-free run.
4. If there is none, but a trial had saved repeatedly before it was cut short, the job is stopped there.
5. Otherwise the forecast that cut the first run short may have been wrong. So the job gets its whole time
   limit before it is refused.

A job that ends in time, but before it has saved repeatedly, gets the same guesses at its interval.

A shortened job saves and deletes checkpoints at other steps than its owner has allowed for. So trials are
made only in a sandbox with no exceptions. Elsewhere the refusal names the guess, and the user decides.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from faultlab.audit import shortening_report as report
from faultlab.audit import shorter_values
from faultlab.audit.option_roles import Role
from faultlab.audit.options import with_values
from faultlab.audit.pace import FEW_STEPS, Pace, is_complete, pace_of, run_so_far
from faultlab.audit.shorter_values import Schedule, Values
from faultlab.audit.symptoms import is_fatal
from faultlab.audit.trials import Trials
from faultlab.findings import Untested
from faultlab.history.model import Launch
from faultlab.runner.result import Run
from faultlab.runner.specs import Until
from faultlab.scenario import Sandbox

_BUDGET_SHARE = 1 / 6  # of the time limit. An audit trains the job dozens of times, each for up to so long.
_LEAST_SHARE = 0.2  # of that budget. A run that has trained for less has not shown its pace.
_MOST_TRIALS = 8
_LEAST_SAVES = 2  # One save may be only the job's result, and not the checkpoint that it makes as it trains.
_USUAL_SAVES = 3
_WORTHWHILE = 0.7  # A job that does finish is changed only if that leaves at most this share of its time.


class _Trial(NamedTuple):
    values: Values
    keys: dict[str, Any]
    run: Run
    pace: Pace


def until_too_slow(job: Trials) -> Until:
    """Return the test by which a first run is cut short, if there is a guess to try in its place."""

    def is_too_slow(launch: Launch, real_s: float) -> bool:
        if not _is_protected(job):
            return False
        pace = pace_of(run_so_far(job.scenario, launch, real_s))
        return _is_over_budget(job, pace, _saves_wanted(job)) and bool(_Search(job, pace).next_guess())

    return is_too_slow


def shortened(job: Trials, first: Run) -> Run | Untested:
    """Return a run that can be profiled, having made the job adopt its options, or else the refusal."""
    if not first.history.launches or (is_complete(first) and (is_fatal(first) or first.verdict != "pass")):
        return first
    pace = pace_of(first)
    if is_complete(first) and not _is_protected(job):
        return first
    if is_complete(first) and pace.training_s <= 2 * _budget_s(job):
        return _Search(job, pace).with_more_saves(first) if _ends_before_its_interval(pace) else first
    return _Search(job, pace, is_too_large=bool(first.history.launches[0].out_of_memory)).result(first)


def _ends_before_its_interval(pace: Pace) -> bool:
    """Return whether a job has ended with too few saves, and has an option that may give it more."""
    intervals = pace.options[Role.SAVE_INTERVAL] or (not pace.saves and pace.options[Role.EVAL_INTERVAL])
    return bool(intervals) and len(pace.saves) < _LEAST_SAVES < pace.steps


def _budget_s(job: Trials) -> float:
    return job.time_limit_s * _BUDGET_SHARE


def _saves_wanted(job: Trials) -> int:
    stop = job.scenario.stop_after
    return (stop and stop.saves) or _USUAL_SAVES


def _is_protected(job: Trials) -> bool:
    return job.scenario.confinement == Sandbox()


def _is_over_budget(job: Trials, pace: Pace, saves: int) -> bool:
    budget_s = _budget_s(job)
    has_shown_pace = pace.training_s >= _LEAST_SHARE * budget_s
    return has_shown_pace and len(pace.saves) < saves and pace.seconds_needed(saves) > budget_s


class _Search:
    """Holds the two parts of the next trial: the values for lighter steps, and the schedule of saves."""

    def __init__(self, job: Trials, first: Pace, *, is_too_large: bool = False) -> None:
        self._job, self._first, self._saves = job, first, _saves_wanted(job)
        self._pace = first  # With `_light`, this is what schedules are chosen for.
        self._sizes = shorter_values.batch_sizes(first.ranks)  # those that are left to try
        self._light: Values = {}
        self._accepted: Values = {}  # the lightest values with which the job has taken steps
        self._needs_schedule = first.saves_rarely(self._saves)
        self._guess = self._variant = 0  # These count the schedules that have failed.
        self._tried: list[tuple[Values, str]] = []
        self._saved_too_little: _Trial | None = None  # It has ended well, and in time.
        self._saved_slowly: _Trial | None = None  # Of those that were cut short, it has saved most often.
        if is_too_large or self._is_heavy(first) or first.steps < 2 or not self._needs_schedule:
            self._lighten()

    def next_guess(self) -> Values:
        schedule = self._schedule()
        return self._light | (schedule.values if schedule else {})

    def with_more_saves(self, first: Run) -> Run:
        """Return a run with a shorter interval, or else the first run, which has ended in time."""
        self._light, self._sizes, self._needs_schedule = {}, [], True
        found = self._find()
        if self._saved_too_little:
            self._job.discard(self._saved_too_little.run)
        if not found:
            return first
        scenario = self._job.scenario.replace(**found.keys)
        self._job.adopt(report.saves_more(self._first, found.values, found.pace, scenario), **found.keys)
        self._job.discard(first)
        return found.run

    def result(self, first: Run) -> Run | Untested:
        job, guess = self._job, self.next_guess()
        if not _is_protected(job):
            return report.untried(first, self._first, guess, job.scenario.replace(**self._keys(guess)))
        has_started = first.history.launches[0].groups or first.history.launches[0].out_of_memory
        found = (self._find() or self._stopped_sooner(_LEAST_SAVES)) if has_started else None
        if not found and not is_complete(first) and self._may_need_only_time(first):
            found = self._run(Schedule({}), self._accepted, watched=False)
            if not is_complete(found.run) or (found.values and self._has_failed(found.run)):
                self._reject(found, report.outcome(found.run, found.pace))
                found = None
        kept = [trial for trial in (found, self._saved_too_little) if trial]
        # Fewer saves will do if the whole job makes no more, or is not seen to make any.
        short, whole = self._saved_too_little, found.pace if found else self._first
        least = len(whole.saves) if found or is_complete(first) else max(len(whole.saves), 1)
        if short and len(short.pace.saves) >= least and not (found and self._is_as_good(found, short)):
            found = short
        if found and is_complete(first) and not self._is_worth_the_change(found):
            found = None
        if not (found.pace if found else self._first).saves:
            found = self._stopped_sooner(1) or found
        for trial in kept:
            if trial is not found:
                job.discard(trial.run)
        if found:
            return self._adopt(found, first)
        if is_complete(first):
            return first
        best = job.scenario.replace(**(short.keys if short else self._keys(guess if has_started else {})))
        return report.refusal(first, self._first, self._pace, self._tried, best, ends_unsaved=bool(short))

    def _find(self) -> _Trial | None:
        while len(self._tried) < _MOST_TRIALS:
            schedule = self._schedule()
            values = self.next_guess()
            is_new = values and all(values != earlier for earlier, _ in self._tried)
            if not is_new or (self._needs_schedule and not schedule):
                return None
            trial = self._run(schedule or Schedule({}), self._light)
            if not self._has_got(trial):
                self._reject(trial, "the job did not get these values, as its command does not pass them on")
                return None
            if self._has_failed(trial.run):
                self._reject(trial, report.outcome(trial.run, trial.pace))
                self._after_failure(has_schedule=bool(schedule), has_stepped=trial.pace.steps > 1)
            elif not is_complete(trial.run):
                self._reject(trial, report.outcome(trial.run, trial.pace))
                if not self._after_cut(trial):
                    return None
            elif len(trial.pace.saves) >= _LEAST_SAVES:
                return trial
            else:
                self._keep_in_reserve(trial)
                if not schedule:
                    return None
                self._accepted, self._guess, self._variant = self._light, self._guess + 1, 0
        return None

    def _stopped_sooner(self, least: int) -> _Trial | None:
        """Repeat a trial that saved so often and then paused, as a job does that keeps only its best."""
        slow = self._saved_slowly
        if not slow or len(slow.pace.saves) < least:
            return None
        self._saved_slowly = None
        keys: dict[str, Any] = slow.keys | {"stop_after": {"saves": len(slow.pace.saves)}}
        run = self._job.run_without_faults(**keys)
        if self._has_failed(run) or not is_complete(run):
            self._job.discard(run)
            return None
        return _Trial(slow.values, keys, run, pace_of(run))

    def _after_failure(self, *, has_schedule: bool, has_stepped: bool) -> None:
        """Change whichever part the job has rejected. If that is unclear, try the lighter steps alone."""
        if has_schedule and (self._light == self._accepted or has_stepped or self._takes_steps()):
            self._next_variant()
        elif not self._lighten():
            self._light = self._accepted

    def _takes_steps(self) -> bool:
        def has_stepped(launch: Launch, real_s: float) -> bool:
            return pace_of(run_so_far(self._job.scenario, launch, real_s)).steps > 1

        run = self._job.run_without_faults(until=has_stepped, **self._keys(self._light))
        self._job.discard(run)
        if self._has_failed(run):
            return False
        self._accepted = self._light
        return True

    def _after_cut(self, trial: _Trial) -> bool:
        """Choose the next trial after one that was too slow or too large. Return whether there is one."""
        pace, is_too_large = trial.pace, bool(trial.run.history.launches[0].out_of_memory)
        if pace.steps > 1 and not is_too_large:
            self._accepted = self._light
            most = len(self._saved_slowly.pace.saves) if self._saved_slowly else 1
            if len(pace.saves) >= most:
                self._saved_slowly = trial
        is_rare = pace.saves_rarely(self._saves) and len(pace.saves) < _LEAST_SAVES
        if is_rare and pace.steps > 1 and not is_too_large:
            self._guess, self._variant = self._guess + self._needs_schedule, 0
            self._needs_schedule = True
            return True
        if not self._light and self._lighten():
            return True
        # Something besides the steps may be slow, such as an evaluation that now comes with each save.
        if self._variant + 1 < len(self._variants()) and pace.steps and not self._is_heavy(pace):
            self._variant += 1
            return True
        self._sizes = [1] if pace.steps and self._sizes else []  # Half the batch would not help with no step.
        if self._lighten():
            self._sizes = []
            return True
        return False

    def _lighten(self) -> bool:
        """Go on to the next batch size that changes anything. Return whether there is one."""
        while self._sizes:
            values = shorter_values.lighter(self._first.options, self._first.ranks, self._sizes.pop(0))
            if values and values != self._light:
                self._light = values
                return True
        return False

    def _variants(self) -> list[Schedule]:
        if not self._needs_schedule:
            return []
        guesses = shorter_values.schedules(self._first, self._light, _budget_s(self._job))
        return guesses[self._guess] if self._guess < len(guesses) else []

    def _schedule(self) -> Schedule | None:
        return next(iter(self._variants()[self._variant :]), None)

    def _next_variant(self) -> None:
        self._variant += 1
        if not self._schedule():
            self._guess, self._variant = self._guess + 1, 0

    def _is_heavy(self, pace: Pace) -> bool:
        return FEW_STEPS * pace.step_s > _budget_s(self._job)

    def _keys(self, values: Values) -> dict[str, Any]:
        options = self._first.options.all
        pairs = [(options[name], value) for name, value in values.items()]
        return with_values(self._job.scenario, pairs) if pairs else {}

    def _run(self, schedule: Schedule, light: Values, *, watched: bool = True) -> _Trial:
        job, values, saves = self._job, light | schedule.values, self._saves
        keys, stop = self._keys(values), job.scenario.stop_after
        if stop and stop.unless_short and schedule.saves > saves:
            saves, keys["stop_after"] = schedule.saves, {"saves": schedule.saves, "unless_short": True}
        # A trial that is on schedule is waited for, unless the next one would be much lighter.
        may_lighten = not light and bool(shorter_values.lighter(self._first.options, self._first.ranks, 2))

        def is_hopeless(launch: Launch, real_s: float) -> bool:
            pace = pace_of(run_so_far(job.scenario, launch, real_s))
            if not _is_over_budget(job, pace, saves):
                return False
            is_rare = pace.steps > 1 and pace.saves_rarely(saves) and len(pace.saves) < _LEAST_SAVES
            return is_rare or may_lighten or pace.seconds_needed(saves) > job.time_limit_s

        run = job.run_without_faults(until=is_hopeless if watched else None, **keys)
        if run.history.launches:
            self._pace = pace_of(run)
        return _Trial(values, keys, run, self._pace)

    def _has_got(self, trial: _Trial) -> bool:
        """Return False if the job has parsed its options, and none of them has changed."""
        old, new = self._first.options.all, trial.pace.options.all
        known = [name for name in trial.values if name in new and new[name]["parser"] != "globals"]
        is_unchanged = bool(known) and all(new[name]["value"] == old[name]["value"] for name in known)
        return not is_unchanged or is_complete(trial.run) or not trial.run.history.launches

    def _has_failed(self, run: Run) -> bool:
        """A value that makes the weights diverge would fail the job as falsely as one that it rejects."""
        if not run.history.launches:
            return True
        ranks = run.history.launches[0].ranks
        if any(weights.non_finite for rank in ranks for weights in rank.state.weights):
            return True
        return is_complete(run) and (is_fatal(run) or bool(run.refusal) or run.verdict in ("skip", "error"))

    def _may_need_only_time(self, first: Run) -> bool:
        """Return whether the first run was cut short by a forecast, or its steps have been made lighter."""
        launch = first.history.launches[0]
        if self._accepted:
            return self._needs_schedule
        if launch.out_of_memory or not launch.stuck:
            return False
        return launch.stuck.t - launch.clock.skipped < self._job.time_limit_s

    def _is_as_good(self, whole: _Trial, short: _Trial) -> bool:
        saves = len(whole.pace.saves)
        is_quick = whole.pace.training_s <= _budget_s(self._job)
        return saves >= _LEAST_SAVES or (is_quick and saves >= len(short.pace.saves))

    def _is_worth_the_change(self, trial: _Trial) -> bool:
        """Compare a trial with a first run that has ended by itself."""
        is_quicker = trial.pace.training_s < _WORTHWHILE * self._first.training_s
        return is_quicker or (bool(trial.pace.saves) and not self._first.saves)

    def _keep_in_reserve(self, trial: _Trial) -> None:
        earlier = self._saved_too_little
        self._tried.append((trial.values, report.outcome(trial.run, trial.pace)))
        if trial.pace.steps and (not earlier or len(trial.pace.saves) > len(earlier.pace.saves)):
            self._saved_too_little, trial = trial, earlier or trial
        if trial is not self._saved_too_little:
            self._job.discard(trial.run)

    def _reject(self, trial: _Trial, outcome: str) -> None:
        self._tried.append((trial.values, outcome))
        self._job.discard(trial.run)

    def _adopt(self, trial: _Trial, first: Run) -> Run:
        job = self._job
        if trial.values:
            scenario = job.scenario.replace(**trial.keys)
            note = report.adopted(first, self._first, self._saves, trial.values, trial.pace, scenario)
            job.adopt(note, **trial.keys)
        job.discard(first)
        return trial.run
