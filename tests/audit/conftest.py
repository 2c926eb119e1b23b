import shutil
from pathlib import Path

import pytest

from faultlab.audit.audit import Audit
from faultlab.audit.job import AuditedJob
from faultlab.scenario import build

JOB = Path(__file__).with_name("job.py")


@pytest.fixture
def home(tmp_path):
    """The user's folder."""
    (folder := tmp_path / "a" / "b" / "home").mkdir(parents=True)
    shutil.copy(JOB, folder)
    return folder


@pytest.fixture
def audited(home, tmp_path):
    def audit(words, *questions, resume_args=None, budget_s=None, **keys):
        (scenario,) = build({"run": f"job.py {words}", "cwd": str(home), **keys}, here=home)
        audited_job = AuditedJob(scenario, out=tmp_path / "runs", seed=0, resume_args=resume_args)
        audit = Audit(audited_job, only=questions, budget_s=budget_s)
        audit.run(confirm=False)
        return audit

    return audit
