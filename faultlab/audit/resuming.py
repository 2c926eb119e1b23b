"""Finds out whether the job resumes, and with which arguments.

1. The user's arguments are used if there are any. If they name one numbered checkpoint, each relaunch gets
   the newest instead, because a kill may come before that one is saved.
2. Otherwise the job is launched again as it is, since that is what a scheduler would do.
3. If it does not resume by itself, guesses from its options are tried, each in a kill and a relaunch.

A guess is kept if the relaunch reads the checkpoint and goes on from its step. One that reads it and does not
go on is either a resume with a bug, or an option such as `--init-from`. If the run does not tell which, the
question is left untested. The trial that is kept is also the audit's first experiment on resuming, and the
others are discarded.
"""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass

from faultlab.audit import resume_guesses
from faultlab.audit.options import options_of
from faultlab.audit.profile import FAULT_FREE, Profile, Visit, late
from faultlab.audit.resume_guesses import Guess, Hint
from faultlab.audit.resume_trials import Use, has_read_whole_state, use_in
from faultlab.audit.trials import Trials
from faultlab.checks.printed_errors import printed_error
from faultlab.findings import Untested
from faultlab.grouping import by_key
from faultlab.runner.case import drop_workdir
from faultlab.runner.result import Run
from faultlab.scenario.sandbox import Sandbox
from faultlab.search.experiments import Experiment, LaunchPlan, Priority
from faultlab.training.checkpoints import Checkpoint, checkpoints_of
from faultlab.training.commits import begun_saves
from faultlab.training.model import Training
from faultlab.training.saves import pattern_of
from faultlab.wording import at, error_text, listed

_MOST_GUESSES = 6  # Each costs two launches.
_MOST_IMPROVEMENTS = 3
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

    @property
    def was_relaunched(self) -> bool:
        """A launcher that restarts its ranks may finish the job, so that the arguments are never used."""
        return len(self.run.history.launches) > 1

    @property
    def failures(self) -> int:
        return sum(finding.check == "resume" for finding in self.run.findings)

    def __str__(self) -> str:
        ranks = self.run.history.launches[-1].ranks if self.use is Use.CRASHES else []
        error = next(filter(None, (rank.error or printed_error(rank) for rank in ranks)), None)
        cause = f" with {error_text(error)}{at(error.site)}" if error else ""
        return f"{self.title} {self.use.value}{cause}"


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
        options = options_of(profile.run) or resume_guesses.in_style_of(job.scenario)
        self._options = resume_guesses.with_keywords(options, profile.source_files)
        self._is_confined = job.scenario.confinement == Sandbox()  # The user has allowed it nothing more.
        self.trials: list[_Trial] = []
        visits = late(self._steps), self._steps[-1]
        self._kill = next(filter(self._newest_at, visits), visits[0])

    def with_given_args(self) -> _Trial:
        given = self._profile.resume_args
        args = resume_guesses.with_newest_by_name(given, self._checkpoints) if self._checkpoints else given
        numbers = {each.number for each in self._checkpoints if each.number is not None}
        others = dict(resume_guesses.with_newest_by_number(args)) if numbers else {}
        if others:  # Only a newest checkpoint with another number shows whether the job is told which.
            visits = reversed(self._steps[: self._steps.index(self._kill) + 1])
            newest = ((visit, self._newest_at(visit)) for visit in (*visits, self._steps[-1]))
            self._kill = next((v for v, each in newest if each and each.step not in others), self._kill)
        kept = self._try(args)
        if kept.was_relaunched and kept.use in (Use.RESUMES_OLDER, Use.IGNORES, Use.REFUSES):
            trials = map(self._try, others.values())
            kept = next((t for t in trials if t.use.reads and t.use is not Use.RESUMES_OLDER), kept)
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
            guesses = resume_guesses.guesses(self._options, checkpoint, is_confined=self._is_confined)
        plain = None
        use = self._probe() if guesses and not resume_guesses.may_resume_by_itself(self._options) else None
        if use is None or use.reads:
            plain = self._try(())
            use = plain.use
        if use in (Use.STARTS_ANEW, Use.RESTARTS):  # It may take only its first weights from the old run.
            guesses = [guess for guess in guesses if guess.hint <= Hint.CHECKPOINT]
        elif use.reads or (plain and not plain.was_relaunched):
            return plain
        found = self._search(guesses, refuses_old_output=use is Use.REFUSES)
        if found is None or (use.reads and found.use is not Use.RESUMES):
            return plain
        failed = [str(trial) for trial in self.trials if trial.use is Use.CRASHES and trial is not found]
        also = f" ({listed(failed)})" if failed else ""
        self._job.adopt(f"the audit resumes the job with {_flag(found.args)}, found among its options{also}")
        return found

    def what_was_tried(self) -> Untested:
        tried = [trial for trial in self.trials if trial.args and trial.was_relaunched]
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
        """Return the first trial that resumes or, if none does, one that shows a resume with a bug."""
        waiting, broken = list(guesses), None
        may_overwrite = refuses_old_output and self._is_confined
        allowing = resume_guesses.allowing_old_output(self._options) if may_overwrite else ()
        for _ in range(_MOST_GUESSES):
            if not waiting:
                break
            guess = waiting.pop(0)
            trial = self._try(guess.args)
            if not trial.was_relaunched:
                break
            if trial.use is Use.RESUMES:
                return self._improved(trial, [other for other in waiting if other.option != guess.option])
            if trial.use in (Use.REFUSES, Use.CRASHES) and allowing and allowing[0] not in guess.args:
                waiting.insert(0, guess.plus(allowing))
                continue
            if trial.use in (Use.RESTARTS, Use.STARTS_ANEW, Use.TAKES_NO_STEP):  # Its value was understood.
                waiting = [other for other in waiting if other.option != guess.option]
            if told := self._told_the_step(guess, trial):
                if told.use is Use.RESUMES and not told.failures:
                    return told
            elif not broken and self._is_broken_resume(guess, trial, refuses_old_output):
                broken = trial
                waiting = [other for other in waiting if other.hint <= max(guess.hint, Hint.CHECKPOINT)]
                if trial.use is Use.CRASHES:
                    waiting = [other for other in waiting if other.option != guess.option]
        return broken

    def _told_the_step(self, guess: Guess, trial: _Trial) -> _Trial | None:
        """Try a guess that began at the first step again, if the job has an option such as `--start-epoch`.

        The job may count from 0 or from 1, so a failure in this trial may be the guess's fault.
        """
        telling = resume_guesses.telling_the_step(self._options)
        is_numbered = self._checkpoints[-1].number is not None
        if telling and is_numbered and trial.use is Use.RESTARTS:
            return self._try(guess.plus(telling).args)
        return None

    def _is_broken_resume(self, guess: Guess, trial: _Trial, refuses_old_output: bool) -> bool:
        """Return whether a relaunch that did not go on from the newest checkpoint was still meant to.

        A job that loads only the weights may be fine-tuning, whatever it calls the option. A job that fails
        shows no intent at all, so it must have failed on its whole state, under its own word "resume".
        """
        if trial.use is Use.CRASHES:
            is_meant = guess.hint is Hint.RESUME and resume_guesses.says_resume(guess.option)
            training = Training(trial.run.history.launches, self._profile.training)
            return is_meant and not refuses_old_output and has_read_whole_state(training)
        return trial.use is Use.RESUMES_OLDER or (trial.use is Use.RESTARTS and guess.hint <= Hint.CHECKPOINT)

    def _improved(self, trial: _Trial, others: list[Guess]) -> _Trial:
        """Before a job is blamed for what it does not restore, see whether it only has to be asked to."""
        checkpoint = self._newest_at(self._kill)
        if not (trial.failures and checkpoint):
            return trial
        more = resume_guesses.restoring_more(self._options, checkpoint)
        added = [words for words in more if words[0] not in trial.args]
        likely = by_key([other for other in others if other.hint <= Hint.CHECKPOINT], lambda g: g.option)
        changes = [(True, words) for words in added] + [(False, alike[0].args) for alike in likely.values()]
        for is_added, words in changes[:_MOST_IMPROVEMENTS]:
            other = self._try((*trial.args, *words) if is_added else words)
            if (
                other.use is Use.RESUMES
                and other.run.verdict != "invalid"
                and other.failures < trial.failures
            ):
                trial = other
            if not trial.failures:
                break
        return trial

    def _try(self, args: tuple[str, ...]) -> _Trial:
        self._profile.resume_args = args
        experiment = self._kill.experiment(Priority.KNOWN, self._profile.resuming(), do="kill")
        run = self._job.run_trial(experiment)
        drop_workdir(run)
        use = self._use_in(run)
        if use is not Use.RESUMES and self._has_cut_a_save(run) and self._moves_kill_between_saves():
            self._job.discard(run)  # A torn save says nothing about the arguments.
            return self._try(args)
        self.trials.append(_Trial(args, experiment, run, use))
        return self.trials[-1]

    def _has_cut_a_save(self, run: Run) -> bool:
        """Return whether the kill interrupted a save, which a surviving rank may begin after it."""
        if not run.history.launches:
            return False
        killed = Training(run.history.launches[:1], self._profile.training)
        usual = {pattern_of(file.name) for file in self._profile.training.saved_files}
        begun = (file for file in killed.folder.written if pattern_of(file.name) in usual)
        # A rank that dies just after it has closed a file leaves no record of what the file holds.
        is_unknown = any(file.is_torn or not file.content for file in begun)
        return is_unknown or not all(save.is_whole for save in begun_saves(killed))

    def _moves_kill_between_saves(self) -> bool:
        """Choose a step at whose end the job does not save. Return whether that changes the kill."""
        saved = {save.step for save in self._profile.training.saves}
        clear = [v for step, v in enumerate(self._steps, 1) if step not in saved and self._newest_at(v)]
        if not clear or self._kill in clear:
            return False
        self._kill = clear[-2:][0]  # This leaves the relaunch some work.
        return True

    def _probe(self) -> Use:
        """See whether the job loads by itself, without waiting for it to train all over again."""
        early = next(filter(self._newest_at, self._steps))
        launch = LaunchPlan((early.fault(do="kill"),))
        run = self._job.run_trial(Experiment((launch, launch), FAULT_FREE.expect, Priority.KNOWN))
        self._job.discard(run)
        return self._use_in(run)

    def _use_in(self, run: Run) -> Use:
        launches = run.history.launches
        return use_in(Training(launches, self._profile.training)) if len(launches) > 1 else Use.IGNORES

    def _newest_at(self, visit: Visit) -> Checkpoint | None:
        """Return the checkpoint that is the newest when the job gets there."""
        return next((each for each in reversed(self._checkpoints) if _is_written_by(each, visit)), None)


def _is_written_by(checkpoint: Checkpoint, visit: Visit) -> bool:
    return all(change.call.t < visit.call.t for change in checkpoint.save.changes)


def _line(args: tuple[str, ...]) -> str:
    """Join words so that `--resume` splits them again, with no quotes of its own."""
    return " ".join(re.sub(r"""[\s'"\\#]""", r"\\\g<0>", word) or '""' for word in args)


def _flag(args: tuple[str, ...]) -> str:
    return f"--resume={shlex.quote(_line(args))}"
