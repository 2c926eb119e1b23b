"""The benchmark of real trainers counts only a true answer on resuming, and only a cost that it has seen."""

import json

import pytest

from benchmarks.trainers import cost_row, resumes_judged

KILL = {"do": "kill", "fired": True}
RESUMED = {"verdict": "pass", "faults": [KILL], "findings": [], "recovery": {}}
NEVER_RELAUNCHED = {"verdict": "pass", "faults": [KILL], "findings": []}


@pytest.mark.parametrize(
    ("result", "linked", "counts"),
    [
        (RESUMED, "0001", True),
        (NEVER_RELAUNCHED | {"verdict": "fail", "findings": [{"check": "resume"}]}, "0001", True),
        (RESUMED, "0002", False),
        (RESUMED | {"verdict": "invalid"}, "0001", False),
        (RESUMED | {"faults": [KILL | {"fired": False}]}, "0001", False),
        (NEVER_RELAUNCHED, "0001", False),
        (NEVER_RELAUNCHED | {"verdict": "fail", "findings": [{"check": "hang"}]}, "0001", False),
    ],
)
def test_an_answer_on_resuming_is_a_judged_relaunch_on_the_audits_page(tmp_path, result, linked, counts):
    (tmp_path / "0001").mkdir()
    (tmp_path / "0001/result.json").write_text(json.dumps(result))
    (tmp_path / "audit.html").write_text(f'<a href="./{linked}/report.html">')
    assert len(list(resumes_judged(tmp_path, tmp_path / "audit.html"))) == counts


@pytest.mark.parametrize(("seconds", "is_met"), [(30.0, True), (30.1, False), (None, False)])
def test_a_cost_is_counted_in_cold_runs_and_an_answer_that_never_came_misses(seconds, is_met):
    assert cost_row("the first answer", seconds, cold_s=10.0, most=3).met is is_met
