"""The audit of a job that would go on for long."""

import pytest

from faultlab.checks.verdict import END_NOT_TESTED
from faultlab.report.audits import notes

LONG = {"STEPS": "100000000"}


def test_a_short_job_runs_whole_and_only_once_before_it_is_profiled(audited):
    audit = audited("", "stall")
    assert audit.job.scenario.stop_after is None
    assert audit.job.learned.run.dir.name == "0001"
    assert END_NOT_TESTED not in notes(audit)


@pytest.mark.slow
def test_a_sound_job_is_stopped_after_its_third_save_and_passes(audited):
    audit = audited("", "clean", "resume", "disk", "preempt", env=LONG)
    assert (audit.outcome, audit.bugs) == ("pass", [])
    assert audit.job.scenario.stop_after.iterations == 7
    assert END_NOT_TESTED in notes(audit)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "question", "severity"),
    [
        ("overwrites", "resume", "failure"),
        ("swallows", "crash", "failure"),
        ("hides-save-error", "disk", "warning"),
    ],
)
def test_its_bugs_are_found(audited, words, question, severity):
    (bug,) = audited(words, question, env=LONG).bugs
    assert bug.symptom.severity == severity
    assert bug.run.scenario.stop_after.iterations == 7
