"""Real runs of existing tests, in each style."""

import contextlib
import linecache
import shutil
import socket
import tempfile
from pathlib import Path

import pytest

from faultlab.protocol.events import Site
from faultlab.protocol.existing_tests import Request
from faultlab.scenario import Fault
from faultlab.search.experiments import Experiment
from faultlab.search.flakes import ports, seeds, source
from faultlab.search.flakes.job import ExistingTest, Mode, PytestJob
from faultlab.search.flakes.pauses import Pauses
from faultlab.search.flakes.runs import Conditions
from faultlab.search.flakes.suite import OutOfTime, Suite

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


def existing(project, name, file="styles.py", **keys):
    names, root = name.split("::"), str(project)
    request = Request(str(project / file), names, names, [], ["pytest"], root, False, root, {}, None, **keys)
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


@pytest.mark.parametrize(
    ("name", "at"),
    [
        ("test_pytest_is_a_rank", "barrier"),
        ("test_only_a_store[fork]", "store.get"),
        ("test_only_a_store[spawn]", "store.get"),
        ("test_skips_on_success", "barrier"),
    ],
)
def test_other_kinds_of_rank_are_searched_and_can_be_paused(project, suite, name, at):
    job = PytestJob(existing(project, name, "kinds.py"), suite)
    job.profile(1)
    assert job.blocker is None
    run = job.run(Experiment.of(Fault(do="hold", rank="all", at=at)))
    assert (run.is_clean, {firing.process.rank for firing in run.launch.firings}) == (True, {0, 1})
    for rank in run.launch.ranks if at == "store.get" else ():
        assert [call.detail["keys"] for call in rank.calls if call.op == "store.set"] == [
            [f"from {rank.rank}"]
        ]


def test_a_group_that_is_built_by_hand_is_a_point_and_one_that_torch_builds_is_not(project, suite):
    runs = [
        PytestJob(existing(project, name), suite).run_pytest(Mode())
        for name in ("test_hand_built", "test_pool")
    ]
    assert [sum(call.op == "build_group" for call in run.launch.calls) for run in runs] == [2, 0]


@pytest.mark.parametrize("has_look_alike", [False, True])
def test_a_test_whose_number_varies_is_found_by_its_words_if_they_are_its_own(project, suite, has_look_alike):
    test = existing(project, "test_varies_9_second", "kinds.py", has_look_alike=has_look_alike)
    run = PytestJob(test, suite).run_pytest(Mode())
    assert run.outcome == ("not run" if has_look_alike else "passed")
    assert has_look_alike or run.names[0].endswith("_second")


def test_the_first_pause_of_a_check_then_act_makes_it_fail(project, suite):
    job = PytestJob(existing(project, "test_check_then_act", "kinds.py"), suite)
    job.profile(1)
    (fault,) = Pauses(job.survey, 0).systematic()[0]
    assert fault.describe() == "{do: hold, rank: all, at: 'mkdir:*/out'}"
    assert job.run(Experiment.of(fault)).exception.startswith("FileExistsError")


def test_a_run_notes_the_functions_that_the_test_has_run_in_any_process(project, suite):
    job = PytestJob(existing(project, "test_order_of_a_set", "kinds.py"), suite)
    run = job.run_pytest(Mode(), (), Conditions(notes_functions=True))
    names = {function.name for line in run.functions if (function := source.function_at(*line))}
    assert names - {"_numbered"} == {"test_order_of_a_set", "launch", "_in_a_group", "sum_metrics"}


@pytest.mark.slow
def test_the_first_choice_of_hash_seeds_splits_a_set_of_two_names(project, suite):
    job = PytestJob(existing(project, "test_order_of_a_set", "kinds.py"), suite)
    job.profile(1)
    first, second = next(seeds.choices(job.survey.launch, 0))
    run = job.run_pytest(Mode(warm=False), (), Conditions(hash_seeds=(first, second)))
    assert (job.survey.outcome, run.outcome) == ("passed", "failed")
    assert {rank.rank: run.hash_seeds[rank.pid] for rank in run.launch.ranks} == {0: second, 1: first}


@pytest.mark.parametrize(
    ("name", "chooser"),
    [
        ("test_free_port", "return probe.getsockname()[1]"),
        ("test_fixed_port", 'dist.init_process_group("gloo", method'),
        ("test_tries_another_port", None),
        ("test_keeps_its_port", None),
    ],
)
def test_a_port_can_clash_unless_the_test_keeps_it_or_tries_again(project, suite, name, chooser):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        fixed = probe.getsockname()[1]
    test = existing(project, name, "kinds.py")
    test.request.env["FIXED_PORT"] = str(fixed)
    job = PytestJob(test, suite)
    survey = job.run_pytest(Mode())
    assert (survey.outcome, ports.to_take(survey)) == ("passed", [1])
    clash = ports.clash_in(job.run_pytest(Mode(), (), Conditions(taken_port=1)), survey, Site("", 1))
    if chooser is None:
        assert clash is None
    else:
        assert chooser in linecache.getline(*clash[0])
        assert clash[1] == (fixed if name == "test_fixed_port" else 0)


def test_the_deadline_ends_a_run_and_leaves_no_folder(project, tmp_path):
    with contextlib.closing(Suite(tmp_path / "runs", 0)) as suite:
        job = PytestJob(existing(project, "test_never_ends", "kinds.py"), suite)
        suite.deadline_s = suite.now_s() + 1
        with pytest.raises(OutOfTime):
            job.run_pytest(Mode())
    assert list((tmp_path / "runs").glob("*/*")) == []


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
