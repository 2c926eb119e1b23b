"""What a real job is found to have lost in a restart, and that recording its variables leaves it alone."""

import pytest

from faultlab import Scenario
from faultlab.runner.case import Case
from tests.jobs.helpers import PROGRAMS
from tests.support import fault

pytestmark = pytest.mark.slow
SOURCE = (PROGRAMS / "forgetting.py").read_text().splitlines()


def case_of(folder, **keys):
    return Case(Scenario(run=f"{PROGRAMS}/forgetting.py:train", preload="torch._dynamo", **keys), out=folder)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return case_of(tmp_path_factory.mktemp("runs"), ranks=3)


def resumed(case, forgets=""):
    # A variable with a placeholder is set after the fork, so it needs no warm parent of its own.
    expect = {"resumes": {"env": {"FORGETS": f"{forgets}:${{workdir}}"}}}
    return case.run(variant=case.scenario.replace(faults=[fault("kill", at="step", nth=5)], expect=expect))


def test_variables_that_only_look_like_state_raise_no_alarm(job):
    run = resumed(job)
    assert (run.verdict, run.judgement.warnings) == ("pass", ())


def test_lost_generators_hide_nothing_else(job):
    judgement = resumed(job, "random average best tokens peaks scaler buffers scheduler").judgement
    assert [warning.code for warning in judgement.warnings] == ["random-state"]
    assert sorted(finding.message.partition("without restoring ")[2] for finding in judgement.findings) == [
        "`average`",
        "`best`, which decides when best.pt is written",
        "`peaks`",
        "`tokens`",
        "its scheduler state",
        "the buffers `net.running_mean`",
        "the state of its GradScaler",
    ]


@pytest.mark.parametrize(
    ("forgets", "code", "source"),
    [
        ("head", "state-not-restored", '"strict": False'),
        ("own_random", "state-of-another-rank", "torch.set_rng_state("),
    ],
)
def test_the_line_to_change_is_named(job, forgets, code, source):
    [finding] = resumed(job, forgets).findings
    assert finding.code == code
    assert source in SOURCE[finding.site.line - 1]


def test_a_cast_is_blamed_on_its_line(tmp_path):
    [finding] = resumed(case_of(tmp_path, env={"CASTS": "${workdir}"})).findings
    assert finding.code == "state-changed-by-save"
    assert ".half()" in SOURCE[finding.site.line - 1]
