"""Finds out whether the job resumes, and with which arguments.

1. The user's arguments are used if there are any. If they name one numbered checkpoint, each relaunch gets
   the newest instead, because a kill may come before that one is saved.
2. Otherwise the job is launched again as it is, since that is what a scheduler would do.
3. If it does not resume by itself, guesses from its options are tried, each in a kill and a relaunch.

A guess is kept at once if the relaunch reads the checkpoint and goes on from its step. One that reads it and
does not go on is either a resume with a bug, or an option such as `--init-from`. It is kept only if no other
guess does better, and the job shows or says that it means to resume. The trial that is kept is also the
audit's first experiment on resuming, and the others are discarded.
"""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass

from faultlab.audit import resume_guesses
from faultlab.audit.options import options_of
from faultlab.audit.profile import FAULT_FREE, Profile, Visit, late
from faultlab.audit.resume_guesses import Guess, Hint
from faultlab.audit.resume_trials import Use, use_in
from faultlab.audit.trials import Trials
from faultlab.findings import Untested
from faultlab.grouping import by_key
from faultlab.runner.case import drop_workdir
from faultlab.runner.result import Run
from faultlab.search.experiments import Experiment, LaunchPlan, Priority
from faultlab.training.checkpoints import Checkpoint, checkpoints_of, saves_other_weights
from faultlab.training.model import Training
from faultlab.wording import listed

_MOST_GUESSES = 6
_NAME_IT = "if it resumes with an argument, name that with --resume, as in --resume='--resume ${checkpoint}'"


@dataclass(frozen=True)
class _Trial:
    args: tuple[str, ...]
    experiment: Experiment
    run: Run
    use: Use

    @property
    def title(self) -> str:
        return f"`{_line(self.args)}`"

    def __str__(self) -> str:
        return f"{self.title} {self.use.value}"


def find_resume(job: Trials, profile: Profile) -> None:
    """Kill a job that saves, and launch it again. Put what that shows into the profile.

    `profile.resume_args` are the user's, if there are any.
    """
    search = _Search(job, profile)
    kept = search.with_given_args() if profile.resume_args else search.with_own_options()
    for trial in search.trials:
        if trial is not kept:
            job.discard(trial.run)
    profile.resume_args = kept.args if kept else ()
    if kept:
        profile.after_kill = kept.experiment
        if launches := kept.run.history.launches:
            profile.runs[kept.experiment] = kept.run
            profile.resumes |= bool(kept.args) or Training(launches, profile.training).loads
    profile.why_no_resume = None if profile.resumes else search.what_was_tried()


class _Search:
    def __init__(self, job: Trials, profile: Profile) -> None:
        assert profile.main_loop
        self._job, self._profile, self._steps = job, profile, profile.main_loop.highest
        self._checkpoints = checkpoints_of(profile.training)
        self.trials: list[_Trial] = []
        visits = late(self._steps), self._steps[-1]
        self._kill = next(filter(self._newest_at, visits), visits[0])

    def with_given_args(self) -> _Trial:
        given = self._profile.resume_args
        args = resume_guesses.with_newest_by_name(given, self._checkpoints) if self._checkpoints else given
        numbers = {each.number for each in self._checkpoints if each.number is not None}
        others = list(resume_guesses.with_newest_by_number(args, numbers))
        if others:  # Only a newest checkpoint with another number shows whether the job is told which.
            visits = reversed(self._steps[: self._steps.index(self._kill) + 1])
            telling = (visit for visit in (*visits, self._steps[-1]) if self._has_other_number(visit, args))
            self._kill = next(telling, self._kill)
        kept = self._try(args)
        if kept.use in (Use.RESUMES_OLDER, Use.IGNORES, Use.REFUSES):
            kept = next((trial for trial in map(self._try, others) if trial.use is Use.RESUMES), kept)
        if kept.args != given:
            self._job.adopt(
                f"`{_line(given)}` names one checkpoint, which a kill may precede, so each relaunch gets the "
                f"newest: {_flag(kept.args)}"
            )
        return kept

    def with_own_options(self) -> _Trial | None:
        guesses, checkpoint = [], self._newest_at(self._kill)
        scenario = self._job.scenario
        takes_args = scenario.command or (scenario.run and not scenario.function)
        if checkpoint and takes_args and not self._profile.saved_outside:
            options, is_confined = options_of(self._profile.run), bool(scenario.confinement)
            guesses = resume_guesses.guesses(options, checkpoint, tries_any_flag=is_confined)
        plain = None
        use = self._probe() if guesses and guesses[0].hint is Hint.RESUME else None
        if use is None or use.reads:
            plain = self._try(())
            use = plain.use
        if use in (Use.STARTS_ANEW, Use.RESTARTS):  # It may take only its first weights from the old run.
            guesses = [guess for guess in guesses if guess.hint is Hint.RESUME]
        elif use.reads:
            return plain
        found = self._search(guesses, refuses_old_output=use is Use.REFUSES)
        if found is None or (use.reads and found.use is not Use.RESUMES):
            return plain
        failed = [str(trial) for trial in self.trials if trial.use is Use.CRASHES and trial is not found]
        also = f" ({listed(failed)})" if failed else ""
        self._job.adopt(f"the audit resumes the job with {_flag(found.args)}, found among its options{also}")
        return found

    def what_was_tried(self) -> Untested:
        tried = [trial for trial in self.trials if trial.args]
        if closest := next((trial for trial in tried if trial.use.reads), None):
            advice = f"{closest}; if that is meant to resume it, pass {_flag(closest.args)}"
        elif tried:
            alike = by_key(tried, lambda trial: trial.use).items()
            clauses = (f"{listed([trial.title for trial in trials])} {use.value}" for use, trials in alike)
            advice = "; ".join([*clauses, _NAME_IT])
        elif self._checkpoints and not self._newest_at(self._kill):
            advice = "it saves only after its last step, so lower its save interval"
        else:
            advice = _NAME_IT
        return Untested("never-loads", f"the job saves but never loads: {advice}")

    def _search(self, guesses: list[Guess], *, refuses_old_output: bool) -> _Trial | None:
        options, waiting = options_of(self._profile.run), list(guesses)
        allowing = resume_guesses.allowing_old_output(options) if refuses_old_output else ()
        telling = resume_guesses.telling_the_step(options)
        fallback: _Trial | None = None
        for _ in range(_MOST_GUESSES):
            if not waiting:
                break
            guess = waiting.pop(0)
            trial = self._try(guess.args)
            is_told_the_step = telling and guess.args[-len(telling) :] == telling
            if trial.use is Use.RESUMES and not (
                is_told_the_step and _has_wrong_length(self._profile, trial)
            ):
                return trial
            if trial.use.reads and trial.use is not Use.RESUMES_OLDER:  # The form of its value was right.
                waiting = [other for other in waiting if other.option != guess.option]
            if not (fallback or is_told_the_step) and self._means_to_resume(guess, trial.use):
                fallback = trial
                waiting = [other for other in waiting if other.hint <= max(guess.hint, Hint.CHECKPOINT)]
            if trial.use is Use.REFUSES and allowing and allowing[0] not in guess.args:
                waiting.insert(0, guess.plus(allowing))
            elif trial is fallback and trial.use in (Use.RESTARTS, Use.STARTS_ANEW) and telling:
                waiting.insert(0, guess.plus(telling))
        return fallback

    def _means_to_resume(self, guess: Guess, use: Use) -> bool:
        """Return whether a relaunch that did not go on from the newest checkpoint is a resume with a bug."""
        if not use.reads or guess.hint is Hint.NEW_TRAINING:
            return False
        if use is Use.CRASHES and guess.hint is Hint.CHECKPOINT:  # It has no other file to ask for.
            return not saves_other_weights(self._profile.training)
        return guess.hint is Hint.RESUME or use in (Use.RESUMES_OLDER, Use.RESTARTS)

    def _try(self, args: tuple[str, ...]) -> _Trial:
        self._profile.resume_args = args
        experiment = self._kill.experiment(Priority.KNOWN, self._profile.resuming(), do="kill")
        run = self._job.run_trial(experiment)
        drop_workdir(run)
        self.trials.append(_Trial(args, experiment, run, self._use_in(run)))
        return self.trials[-1]

    def _probe(self) -> Use:
        """See whether the job loads by itself, without waiting for it to train all over again."""
        early = next(filter(self._newest_at, self._steps))
        launches = tuple(LaunchPlan((visit.fault(do="kill"),)) for visit in (self._kill, early))
        run = self._job.run_trial(Experiment(launches, FAULT_FREE.expect, Priority.KNOWN))
        self._job.discard(run)
        return self._use_in(run)

    def _use_in(self, run: Run) -> Use:
        launches = run.history.launches
        return use_in(Training(launches, self._profile.training)) if len(launches) > 1 else Use.IGNORES

    def _newest_at(self, visit: Visit) -> Checkpoint | None:
        """Return the checkpoint that is the newest when the job gets there."""
        return next((each for each in reversed(self._checkpoints) if _is_written_by(each, visit)), None)

    def _has_other_number(self, visit: Visit, args: tuple[str, ...]) -> bool:
        newest = self._newest_at(visit)
        return newest is not None and not any(resume_guesses.with_newest_by_number(args, {newest.step}))


def _is_written_by(checkpoint: Checkpoint, visit: Visit) -> bool:
    return all(change.call.t < visit.call.t for change in checkpoint.save.changes)


def _has_wrong_length(profile: Profile, trial: _Trial) -> bool:
    return Training(trial.run.history.launches, profile.training).turns != profile.training.turns


def _line(args: tuple[str, ...]) -> str:
    """Join words so that `--resume` splits them again, with no quotes of its own."""
    return " ".join(re.sub(r"""[\s'"\\#]""", r"\\\g<0>", word) or '""' for word in args)


def _flag(args: tuple[str, ...]) -> str:
    return f"--resume={shlex.quote(_line(args))}"
