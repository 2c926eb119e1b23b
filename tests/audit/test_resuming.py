"""The search for how a job resumes, on real processes. `resumable.py` has the options and the bugs."""

import shlex
import shutil
from pathlib import Path

import pytest

from faultlab.audit.audit import Audit
from faultlab.audit.job import AuditedJob
from faultlab.runner.case import Case
from faultlab.scenario import build, load

pytestmark = pytest.mark.slow


@pytest.fixture
def job_with(home, tmp_path):
    shutil.copy(Path(__file__).with_name("resumable.py"), home)

    def make(has, resume_args=None):
        (scenario,) = build({"run": f"resumable.py has={has.replace(' ', ',')}", "cwd": str(home)}, here=home)
        return AuditedJob(scenario, out=tmp_path / "runs", seed=0, resume_args=resume_args)

    return make


@pytest.mark.parametrize(
    ("has", "given", "chosen", "codes"),
    [
        ("--checkpoint --eval --carry-on exports", None, "--carry-on ${checkpoint}", []),
        ("--resume:flag --run-name dated folders", None, "--resume --run-name ${checkpoint.run}", []),
        ("--resume --exist-ok:flag refuses", None, "--resume ${checkpoint} --exist-ok", []),
        ("--ckpt --load-optimizer:flag forgets-optimizer", None, "--ckpt ${checkpoint} --load-optimizer", []),
        ("--resume-step:int", "--resume-step 2", "--resume-step ${step}", []),
        ("--resume by-itself", None, "", []),
        ("--resume:flag meets-in-save", None, "--resume", []),
        ("--resume typo", None, "--resume ${checkpoint}", ["resume-fails"]),
    ],
)
def test_the_arguments_that_resume_are_found_and_printed(job_with, has, given, chosen, codes):
    job = job_with(has, given)
    job.profile(1)
    profile = job.learned
    assert (profile.resumes, " ".join(profile.resume_args)) == (True, chosen)
    assert [finding.code for finding in profile.runs[profile.after_kill].findings] == codes
    assert any(f"--resume={shlex.quote(chosen)}" in note for note in job.notes()) == bool(chosen)


def test_options_for_fine_tuning_give_no_failure_but_what_to_type(job_with):
    audit = Audit(job_with("--init-from --pretrained"), only=["resume"])
    audit.run(confirm=False)
    (answer,) = audit.answers()
    assert (audit.outcome, audit.bugs) == ("invalid", [])
    assert "began a new training" in answer.detail
    assert "pass --resume='--init-from ${checkpoint}'" in answer.detail


def test_the_newest_checkpoint_hides_no_save_in_place_and_the_reproducer_finds_it_too(job_with, tmp_path):
    audit = Audit(job_with("--resume one-file in-place"), only=["resume"])
    audit.run(confirm=False)
    (bug,) = audit.bugs
    (scenario,) = load(bug.reproducer)
    assert scenario.expect.resumes.args == ("--resume", "${checkpoint}")
    replayed = Case(scenario, out=tmp_path / "replay").run()
    assert [bug.symptom.findings[0].code, replayed.findings[0].code] == ["torn-checkpoint"] * 2


def test_the_source_of_a_real_run_is_read_for_saves_that_it_did_not_reach(home, tmp_path):
    lines = ["import torch, torch.distributed as dist", "dist.init_process_group('gloo')", "dist.barrier()"]
    lines += [
        "if not dist.get_world_size():",
        "    torch.save({}, 'state.pt')",
        "dist.destroy_process_group()",
    ]
    (home / "never.py").write_text("\n".join(lines))
    (scenario,) = build({"run": "never.py", "cwd": str(home)}, here=home)
    job = AuditedJob(scenario, out=tmp_path / "runs", seed=0)
    job.make_profile()
    assert "did not get to its save at never.py:5" in job.learned.why_no_file_faults().message
