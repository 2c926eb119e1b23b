"""Real runs of existing tests, in each style."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import pytest

from faultlab.protocol.existing_tests import Request
from faultlab.search.flakes.pauses import Schedules
from faultlab.search.flakes.runs import ExistingTest, Mode, Runner
from faultlab.search.flakes.survey import survey
from faultlab.search.flakes.trials import Trials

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
def runner(project):
    with contextlib.closing(Runner(project.parent / "runs", 0)) as runner:
        yield runner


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
def test_the_outcome_is_the_tests_own_and_pytest_is_no_rank(project, runner, name, outcome, ranks):
    result = runner.run(existing(project, name), Mode())
    assert result.outcome == outcome, result.exception
    assert sorted(rank.rank for rank in result.launch.ranks) == ranks
    assert result.launch.commands


@pytest.mark.parametrize(("name", "at"), [("test_spawned", "barrier"), ("test_hand_built", ".allreduce")])
def test_the_first_schedule_is_after_a_ranks_last_collective_and_fires(project, runner, name, at):
    test = existing(project, name)
    (fault,) = Schedules(runner.run(test, Mode()), 0).systematic()[0]
    assert fault.at.endswith(at)
    result = runner.run(test, Mode(), (fault,))
    assert (result.outcome, result.has_fired) == ("passed", True)


@pytest.mark.parametrize("name", ["test_writes_to_the_current_folder", "test_writes_beside_itself"])
def test_a_test_that_writes_to_its_folder_changes_only_a_copy(project, runner, name):
    before, trials = set(project.iterdir()), Trials(existing(project, name), runner)
    own, obstacle = survey(trials)
    assert (own.outcome, obstacle, trials.run().outcome) == ("passed", "", "passed")
    assert set(project.iterdir()) == before


@pytest.mark.slow
def test_a_test_that_fails_only_when_observed_keeps_its_own_outcome(project, runner):
    own, obstacle = survey(Trials(existing(project, "test_objects_to_being_observed"), runner))
    assert own.outcome == "passed"
    assert "passes under plain pytest" in obstacle


@pytest.mark.slow
def test_only_the_last_attempt_of_a_run_counts_and_a_closed_runner_leaves_nothing(tmp_path, monkeypatch):
    """The first write to a folder that a variable names is refused, and the run starts over with a copy."""
    project, outside, temporary = folders = [tmp_path / name for name in ("a/b/project", "outside", "tmp")]
    for folder in folders:
        folder.mkdir(parents=True)
    (project / "styles.py").write_text(
        "import os\ndef test_it(): open(os.environ['OUT'] + '/x', 'w').close()"
    )
    monkeypatch.setenv("OUT", str(outside))
    with monkeypatch.context() as patch:  # only for the runner, as warm parents outlive this test
        patch.setattr(tempfile, "tempdir", str(temporary))
        runner = Runner(tmp_path / "runs", 0)
    with contextlib.closing(runner):
        result = runner.run(existing(project, "test_it"), Mode())
        assert list(temporary.glob("pytest-*"))
    assert (result.outcome, len(result.processes)) == ("passed", 1), result.exception
    assert [*outside.iterdir(), *temporary.glob("pytest-*")] == []
