"""pytest's fixtures, outcomes and warnings, where the test's body runs in other processes."""

import io
import logging
import warnings

import pytest

from faultlab import ScenarioError

TESTS = """
import warnings
import pytest, torch.distributed as dist
pytestmark = pytest.mark.faultlab

def test_fails_on_a_warning(recwarn):
    warnings.warn("deprecated")
    assert len(recwarn) == 0

def test_passes_on_its_own_warning(recwarn, rank):
    assert len(recwarn) == 0
    warnings.warn(f"from {rank}", DeprecationWarning)
    assert str(recwarn.pop(DeprecationWarning).message) == f"from {rank}"

def test_xfails():
    pytest.xfail("known")

def test_xfails_in_one_rank(rank):
    if rank == 1:
        pytest.xfail("known")
    dist.barrier()

def test_fails_beside_an_xfail(rank):
    if rank == 1:
        pytest.xfail("known")
    try:
        dist.barrier()
    except RuntimeError:
        pass
    assert False

@pytest.fixture
def nothing_logged(caplog):
    yield
    assert not caplog.get_records("call")

@pytest.mark.faultlab(matrix={"trial": [1]})
def test_passes_with_warnings(nothing_logged):
    pass
"""


@pytest.mark.parametrize("words", [[], pytest.param(["-n", "1"], marks=pytest.mark.slow)])
def test_marked_tests_where_warnings_are_errors(pytester, words):
    pytester.makeini("[pytest]\nfilterwarnings = error")
    pytester.makepyfile(test_them=TESTS)
    result = pytester.runpytest_subprocess("-rA", *words)
    result.assert_outcomes(passed=2, failed=2, xfailed=2, warnings=2)
    result.stdout.fnmatch_lines_random(
        [
            "*test_them.py:*: UserWarning: matrix.trial: is not used*",
            "*test_them.py:*: UserWarning: a fixture uses `caplog`*",
            "FAILED test_fails_on_a_warning: * raised AssertionError: assert 1 == 0*",
            "FAILED test_them.py::test_fails_beside_an_xfail*",
        ]
    )


@pytest.mark.slow
def test_a_scenario_files_warning_names_its_line(pytester):
    pytester.makepyfile(job="def main(): pass")
    pytester.makefile(".yaml", case="run: job.py:main\nmatrix: {trial: [1]}")
    result = pytester.runpytest_subprocess("--fault-scenario", "case.yaml", "-W", "error::UserWarning")
    result.assert_outcomes(passed=1, warnings=1)
    result.stdout.fnmatch_lines(["*case.yaml:2: UserWarning: matrix.trial*"])


def test_an_xfail_in_a_closure_reaches_the_test(lab):
    with pytest.raises(pytest.xfail.Exception, match="known"):
        lab.run(lambda: pytest.xfail("known"), ranks=1)


@pytest.mark.parametrize("name", ["capsys", "capfd", "caplog"])
def test_a_capturing_fixture_is_refused_however_it_is_held(lab, request, name):
    held = {"inside": [request.getfixturevalue(name)]}
    with pytest.raises(ScenarioError, match=f"`{name}`.* cannot see what happens in another process"):
        lab.run(lambda: held)


def test_a_list_of_caught_warnings_is_refused(lab):
    with warnings.catch_warnings(record=True) as caught, pytest.raises(ScenarioError, match="caught warn"):
        lab.run(lambda: caught)


def test_a_handler_is_refused_only_while_a_logger_here_feeds_it(lab, monkeypatch):
    handler = logging.StreamHandler(io.StringIO())
    assert lab.run(lambda: handler.level, ranks=1).verdict == "pass"
    monkeypatch.setattr(logging.getLogger("job"), "handlers", [handler])
    with pytest.raises(ScenarioError, match="a logging handler"):
        lab.run(lambda: handler.level)


def test_a_function_is_not_silently_replaced(lab):
    with pytest.raises(ScenarioError, match="would replace the function"):
        lab.run(lambda: None, command="true")
