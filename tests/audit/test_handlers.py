"""A handler that does more than set a flag is one finding, at its own line."""

import shutil
from pathlib import Path

import pytest

from faultlab.report import audits

pytestmark = pytest.mark.slow
JOB = Path(__file__).with_name("preempted.py")


@pytest.fixture
def failure_of(audited, home):
    def audit_handler(handler):
        shutil.copy(JOB, home / "job.py")
        audit = audited(handler, "preempt")
        (bug,) = [bug for bug in audit.bugs if bug.is_failure]
        return audits.bug_json(audit, bug)

    return audit_handler


@pytest.mark.parametrize(
    ("handler", "code"),
    [("barrier", "collective-in-handler"), ("saves", "work-in-handler"), ("raises", "work-in-handler")],
)
def test_the_handlers_line_is_blamed(failure_of, handler, code):
    line = next(n for n, text in enumerate(JOB.read_text().split("\n"), 1) if text.endswith(f"# {handler}"))
    failure = failure_of(handler)
    assert (failure["code"], failure["site"]) == (code, f"job.py:{line}")
    assert "only set a flag" in failure["remedy"]


def test_a_handler_that_only_sets_a_flag_is_not_told_to(failure_of):
    failure = failure_of("flag")
    line = next(n for n, text in enumerate(JOB.read_text().split("\n"), 1) if "and not told" in text)
    assert (failure["code"], failure["site"]) == ("ranks-disagree-on-sigterm", f"job.py:{line}")
    assert "only set" not in failure["remedy"]
