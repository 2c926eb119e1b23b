"""Real runs of existing tests, in each style."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import pytest

from faultlab.protocol.existing_tests import Request
from faultlab.search.experiments import Experiment
from faultlab.search.flakes.job import ExistingTest, Mode, PytestJob, Suite
from faultlab.search.flakes.pauses import Pauses

SUITES = Path(__file__).parent / "suites"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("existing") / "project"
    shutil.copytree(SUITES, folder, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "pytest.ini").write_text(
        "[pytest]\nfilterwarnings = error\naddopts = -n 2 --junitxml=results.xml"
    )
    return folder


@pytest.fixture(scope="module")
def suite(project):
    with contextlib.closing(Suite(project.parent / "runs", 0)) as suite:
        yield suite


def existing(project, name):
    names, root = name.split("::"), str(project)
    request = Request(str(project / "styles.py"), names, names, [], ["pytest"], root, False, root, {}, None)
    return ExistingTest(name, request)


@pytest.mark.parametrize(
    ("name", "outcome", "ranks"),
    [
        ("test_after_a_group_in_pytests_process", "passed", [0, 1]),
        ("test_pool", "passed", [0, 1]),
        ("test_expected_exception", "passed", [0, 1]),
        ("test_skipped", "skipped", []),
        ("Classic::test_subtests", "passed", []),
        ("test_ends_pytest", "failed", []),
        ("test_missing", "not run", []),
    ],
)
def test_the_outcome_is_the_tests_own_and_pytest_is_no_rank(project, suite, name, outcome, ranks):
    result = PytestJob(existing(project, name), suite).run_pytest(Mode())
    assert result.outcome == outcome, result.exception
    assert sorted(rank.rank for rank in result.launch.ranks) == ranks
    assert result.launch.commands


@pytest.mark.parametrize(("name", "at"), [("test_spawned", "barrier"), ("test_hand_built", ".allreduce")])
def test_the_first_schedule_is_after_a_ranks_last_collective_and_fires(project, suite, name, at):
    test = existing(project, name)
    (fault,) = Pauses(PytestJob(test, suite).run_pytest(Mode()), 0).systematic()[0]
    assert fault.at.endswith(at)
    result = PytestJob(test, suite).run_pytest(Mode(), (fault,))
    assert (result.outcome, result.has_fired) == ("passed", True)


@pytest.mark.parametrize("name", ["test_writes_to_the_current_folder", "test_writes_beside_itself"])
def test_a_test_that_writes_to_its_folder_changes_only_a_copy(project, suite, name):
    before, job = set(project.iterdir()), PytestJob(existing(project, name), suite)
    job.profile(1)
    assert (job.survey.outcome, job.blocker, job.run(Experiment()).outcome) == ("passed", None, "passed")
    assert set(project.iterdir()) == before


@pytest.mark.slow
def test_a_test_that_fails_only_when_observed_keeps_its_own_outcome(project, suite):
    job = PytestJob(existing(project, "test_objects_to_being_observed"), suite)
    job.profile(1)
    assert job.survey.outcome == "passed"
    assert "passes under plain pytest" in job.blocker.message


@pytest.mark.slow
def test_only_the_last_attempt_of_a_run_counts_and_a_closed_suite_leaves_nothing(tmp_path, monkeypatch):
    """The first write to a folder that a variable names is refused, and the run starts over with a copy."""
    project, outside, temporary = folders = [tmp_path / name for name in ("a/b/project", "outside", "tmp")]
    for folder in folders:
        folder.mkdir(parents=True)
    (project / "styles.py").write_text(
        "import os\ndef test_it(): open(os.environ['OUT'] + '/x', 'w').close()"
    )
    monkeypatch.setenv("OUT", str(outside))
    with monkeypatch.context() as patch:  # only for the suite, as warm parents outlive this test
        patch.setattr(tempfile, "tempdir", str(temporary))
        suite = Suite(tmp_path / "runs", 0)
    with contextlib.closing(suite):
        result = PytestJob(existing(project, "test_it"), suite).run_pytest(Mode())
        assert list(temporary.glob("pytest-*"))
    assert (result.outcome, len(result.processes)) == ("passed", 1), result.exception
    assert [*outside.iterdir(), *temporary.glob("pytest-*")] == []
