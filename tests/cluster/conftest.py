import shutil
from pathlib import Path

import pytest

from faultlab.audit.audit import Audit
from faultlab.audit.job import AuditedJob
from faultlab.audit.questions import module_of
from faultlab.report.audits import site_of
from faultlab.scenario import build

HERE = Path(__file__).parent
TORCHRUN = "torchrun --nproc-per-node 2 --master-port ${port}"


@pytest.fixture
def home(tmp_path):
    """The user's folder."""
    (folder := tmp_path / "a" / "b" / "home").mkdir(parents=True)
    for name in ("job.py", "sharded.py"):
        shutil.copy(HERE / name, folder)
    return folder


@pytest.fixture
def audited(home, tmp_path, monkeypatch):
    def audit(question, wanted=lambda experiment: True, **keys):
        """Only the `wanted` experiments are planned."""
        module = module_of(question)
        monkeypatch.setattr(module, "plan", lambda profile, plan=module.plan: filter(wanted, plan(profile)))
        (scenario,) = build({"cwd": str(home), **keys}, here=home)
        audit = Audit(AuditedJob(scenario, out=tmp_path / "runs", seed=0), only=[question])
        audit.run(confirm=False)
        assert not audit.errors
        return audit

    return audit


def found(audit):
    """Each finding's severity and code. An audit with none must have passed, and not just not failed."""
    (answer,) = audit.answers()
    assert audit.bugs or answer.status == "pass", answer
    return sorted(f"{bug.symptom.severity} {bug.symptom.public_code}" for bug in audit.bugs)


def blamed(audit, home):
    """The text of the line to change for the first finding."""
    file, number = site_of(audit.bugs[0].symptom).split()[0].split(":")
    return (home / file).read_text().splitlines()[int(number) - 1].strip()
