"""Finds out whether the job resumes, and with which arguments."""

from __future__ import annotations

from faultlab.audit.profile import Profile, late
from faultlab.audit.trials import Trials
from faultlab.runner.case import drop_workdir
from faultlab.search.experiments import Priority
from faultlab.training.model import Training


def find_resume(job: Trials, profile: Profile) -> None:
    """Kill a job that saves, and launch it again. Put what that shows into the profile.

    `profile.resume_args` are the user's, if there are any.
    """
    assert profile.main_loop
    after_kill = late(profile.main_loop.highest).experiment(Priority.KNOWN, profile.resuming(), do="kill")
    run = job.run_trial(after_kill)
    if run.history.launches:
        profile.runs[after_kill] = run
        profile.resumes |= bool(profile.resume_args) or Training(run.history.launches, profile.training).loads
    drop_workdir(run)
    profile.after_kill = after_kill
