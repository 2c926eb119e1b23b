"""The owner of a question, with shares that a spare worker could have sent."""

from pathlib import Path

import pytest

from faultlab.audit.job import AuditedJob
from faultlab.audit.sharing import OwnedAudit
from faultlab.scenario import build

pytestmark = pytest.mark.slow

ACCEPTED = {"code": "samples", "reason": "known"}
PASSED = {"outcome": "pass", "untested": None, "dir": None, "bugs": []}
FAILURE = {"signature": "rare", "cause": None, "is_failure": True, "message": "rare", "reproducer": "it.yaml"}
FAILURE["accepted_by"] = None


class Team:
    """A spare worker claims every run that is offered, and gives each this outcome."""

    name, root, import_path = "gw0", "/nowhere", Path

    def __init__(self, trial, bugs=(), errors=()):
        self._trial, self._share = trial, {"worker": "gw1", "bugs": bugs, "errors": errors, "warnings": []}

    def invite(self, job):
        pass

    def offer(self, keys):
        assert keys
        self._keys = keys

    def claim(self, key):
        return False

    def collect(self):
        return [self._share | {"trials": dict.fromkeys(self._keys, self._trial)}]


def test_a_question_passes_only_if_its_share_has(home, tmp_path):
    (scenario,) = build({"run": "job.py", "cwd": str(home), "audit": {"accept": ACCEPTED}}, here=home)
    job = AuditedJob(scenario, out=tmp_path / "runs", seed=0)

    def audited(*share, **keys):
        (audit := OwnedAudit(job, "crash", Team(*share, **keys))).run()
        return audit

    passed = audited(PASSED)
    assert (passed.outcome, passed.answers()[0].status) == ("pass", "pass")

    rare = audited(PASSED | {"outcome": "fail", "bugs": [0]}, [FAILURE])
    assert (rare.outcome, rare.answers()[0].is_open) == ("invalid", True)
    assert rare.untested()[0].message == "gw1 found a failure that gw0 did not see: rare; reproducer: it.yaml"
    assert len(rare.trials) == len(passed.trials)

    accepted = audited(PASSED | {"outcome": "fail", "bugs": [0]}, [FAILURE | {"accepted_by": 0}])
    assert accepted.outcome == "pass"

    unproved = audited(PASSED | {"outcome": "invalid", "untested": ("fault-not-fired", "it never fired")})
    assert "proved nothing: it never fired" in unproved.answers()[0].detail
    assert audited(PASSED, errors=["it broke"]).outcome == unproved.outcome == "invalid"
