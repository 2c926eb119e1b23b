"""Each question, on a job with the bug that it asks about and on one without."""

import os
import subprocess
import sys

import pytest

import faultlab
from faultlab.audit.questions import QUESTIONS
from faultlab.audit.symptoms import culprits_of
from faultlab.report.audits import site_of
from faultlab.runner.case import Case, judged
from faultlab.scenario import load


def statuses(audit):
    return {answer.question: answer.status for answer in audit.answers()}


def replays(bug):
    """Whether its reproducer, as it is read from the file, fails the run that showed it."""
    (scenario,) = load(bug.reproducer)
    return judged(scenario, bug.run.history, bug.run.dir, 0, 0).verdict == "fail"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_sound_job_passes_each_question_and_its_folder_is_untouched(audited, home):
    before = contents(home)
    audit = audited("", *QUESTIONS, storage="shared")
    expected = dict.fromkeys(QUESTIONS, "pass") | {"resize": "not tested"}  # The job has no optimizer.
    assert (statuses(audit), audit.outcome) == (expected, "pass")
    assert contents(home) == before


@pytest.mark.slow
def test_runs_that_leave_the_same_files_share_a_relaunch(audited):
    audit = audited("", "resume", budget_s=3600)
    assert audit.outcome == "pass"
    relaunches = [result for result in audit.trials if list(result.dir.glob("launch-2-*"))]
    assert 0 < len(relaunches) < sum("resumes" in result.experiment.expect for result in audit.trials)


SLOW = ("removes-first", "typo", "polls", "waits-for-a-file")
BUGS = [
    ("swallows", "crash", "reported success"),
    ("typo", "crash", "AttributeError"),
    ("polls", "crash", "job.py:"),
    ("waits-for-a-file", "stall", "rank 0"),
    ("overwrites", "resume", "left out/state.pt incomplete"),
    ("removes-first", "resume", "removed out/state.pt"),
    ("default-timeout", "stall", "for 30 min, although init_process_group was given 20 s"),
    ("exits-0", "preempt", "and saves nothing"),
    ("hides-save-error", "disk", "reported success"),
    ("reads-too-soon", "race", "job.py:"),
]


@pytest.mark.parametrize(
    ("words", "question", "message"),
    [pytest.param(*bug, id=bug[0], marks=[pytest.mark.slow] if bug[0] in SLOW else []) for bug in BUGS],
)
def test_one_bug_is_one_failure_under_its_question(audited, words, question, message):
    audit = audited(words, question)
    (bug,) = [bug for bug in audit.bugs if bug.is_failure]
    assert (statuses(audit), audit.outcome) == ({question: "fail"}, "fail")
    assert message in bug.symptom.message
    culprits, site = culprits_of(bug.symptom), site_of(bug.symptom)
    assert culprits
    assert site.startswith("job.py:")
    assert replays(bug)


@pytest.mark.slow
@pytest.mark.parametrize(("words", "question"), [("typo", "crash"), ("default-timeout", "stall")])
def test_a_reproducer_fails_until_the_bug_is_fixed(audited, home, tmp_path, words, question):
    bug = audited(words, question).bugs[0]
    assert faultlab.run(bug.reproducer, out=tmp_path / "again", check=False).verdict == "fail"
    (home / "job.py").write_text((home / "job.py").read_text().replace("set(sys.argv[1:])", "set()"))
    assert faultlab.run(bug.reproducer, out=tmp_path / "again", check=False).verdict != "fail"


@pytest.mark.slow
def test_a_save_in_place_is_one_bug_under_all_questions(audited):
    audit = audited("overwrites", "clean", "resume", "disk")
    assert statuses(audit) == {"clean": "pass", "resume": "fail", "disk": "fail"}
    assert [bug.symptom.findings[0].code for bug in audit.bugs] == ["torn-checkpoint"]


@pytest.mark.slow
def test_a_second_kill_finds_what_a_resumed_job_saves_wrongly(audited):
    audit = audited("needs-flag rewinds", "resume", resume_args="--resume", env={"STEPS": "6"})
    (bug,) = [bug for bug in audit.bugs if len(bug.experiment.launches) == 2]
    launches = load(bug.reproducer)[0].launches()
    assert [launch.run.count("--resume") for launch in launches] == [0, 1, 1]
    assert (len(bug.run.history.launches), replays(bug)) == (3, True)


@pytest.mark.slow
def test_a_job_that_fails_loudly_on_purpose_is_correct(audited):
    assert statuses(audited("asserts", "crash")) == {"crash": "pass"}


def test_what_is_only_costly_is_a_warning(audited):
    audit = audited("no-handler unseeded", "clean", "preempt")
    assert (statuses(audit), audit.outcome) == ({"clean": "warning", "preempt": "warning"}, "pass")
    assert "loses up to 5 steps" in audit.bugs[1].symptom.message


@pytest.mark.slow
def test_an_unseeded_job_learns_whether_it_can_resume_but_does_not_pass(audited):
    assert statuses(audited("unseeded", "resume")) == {"resume": "not tested"}
    assert statuses(audited("unseeded overwrites", "resume")) == {"resume": "fail"}


@pytest.mark.slow
def test_a_job_that_no_argument_resumes_is_not_tested(audited):
    (answer,) = (audit := audited("never-loads overwrites", "resume")).answers()
    assert (answer.status, audit.outcome) == ("not tested", "invalid")
    assert "saves but never loads" in answer.detail
    assert "--resume" in answer.detail


@pytest.mark.slow
@pytest.mark.parametrize("given", ["--resume", None])
def test_the_argument_that_resumes_a_job_is_given_or_found(audited, given):
    assert statuses(audited("needs-flag overwrites", "resume", resume_args=given)) == {"resume": "fail"}


@pytest.mark.slow
def test_a_job_that_fails_with_no_fault_is_not_audited(audited):
    audit = audited("broken", "resume", "disk")
    assert statuses(audit) == {"clean": "fail", "resume": "not tested", "disk": "not tested"}
    assert (audit.trials, [site_of(bug.symptom)[:7] for bug in audit.bugs]) == ([], ["job.py:"])


@pytest.mark.slow
def test_a_job_that_is_too_long_is_cut_off_with_advice(audited):
    audit = audited("", "crash", env={"STEPS": "100000000", "SAVE_EVERY": "10000000"}, time_limit=1.5)
    assert (audit.outcome, audit.runs, audit.bugs) == ("invalid", 1, [])
    assert "lower its steps" in audit.answers()[0].detail


def earlier_run(home, **env):
    keys = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    subprocess.run([sys.executable, "job.py"], cwd=home, env=os.environ | keys | env, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("steps", ["2", "4"])
def test_earlier_checkpoints_are_left_out_of_the_copies(audited, home, steps):
    earlier_run(home, STEPS=steps)
    before = contents(home)
    (bug,) = audited("overwrites", "resume").bugs
    assert load(bug.reproducer)[0].copy_exclude == ("out",)
    assert contents(home) == before


@pytest.mark.slow
def test_a_job_that_saves_in_a_shared_folder_is_told_of_workdir(audited, tmp_path):
    shared = str(tmp_path / "elsewhere")
    audit = audited("", "resume", "disk", env={"SAVE_IN": shared}, sandbox={"write": shared})
    assert (set(statuses(audit).values()), audit.outcome) == ({"not tested"}, "invalid")
    assert "${workdir}" in audit.answers()[0].detail
    assert statuses(audited("", "disk", env={"SAVE_IN": "${workdir}/elsewhere"})) == {"disk": "pass"}


@pytest.mark.slow
@pytest.mark.parametrize("way", ["absolute", "beside", "link"])
def test_checkpoints_outside_the_folder_are_audited_and_not_changed(audited, home, tmp_path, way):
    outside = home.with_name("elsewhere") if way == "beside" else tmp_path / "elsewhere"
    earlier_run(home, SAVE_IN=str(outside))
    if way == "link":
        (home / "output").symlink_to(outside)
    env = {"SAVE_IN": {"absolute": str(outside), "beside": "../elsewhere", "link": "output"}[way]}
    before = contents(outside)
    (bug,) = audited("overwrites", "resume", env=env).bugs
    assert "state.pt incomplete" in bug.symptom.message
    assert Case(load(bug.reproducer)[0], out=tmp_path / "replay").run().verdict == "fail"
    assert statuses(audited("", "resume", env=env)) == {"resume": "pass"}
    assert contents(outside) == before


@pytest.mark.slow
def test_a_job_that_fails_only_now_and_then_fails_clean_and_is_still_audited(audited, tmp_path):
    audit = audited(
        "fails-once", "clean", "disk", env={"MARK": (mark := str(tmp_path / "mark"))}, sandbox={"write": mark}
    )
    assert statuses(audit) == {"clean": "fail", "disk": "pass"}
    assert load(audit.bugs[0].reproducer)[0].repeat == 10
