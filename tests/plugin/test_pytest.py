"""The plugin, in real pytest runs."""

from xml.etree import ElementTree

import pytest

JOB = """
import torch, torch.distributed as dist
def train(rank):
    dist.all_reduce(torch.ones(1))
"""


@pytest.fixture
def project(pytester):
    pytester.makeini("[pytest]\naddopts = --strict-markers")
    pytester.makepyfile(test_ordinary="def test_ordinary(): pass")
    folder = pytester.mkdir("my scenarios")
    (folder / "job.py").write_text(JOB)
    (folder / "good.yaml").write_text("run: job.py:train\ntags: [quick]\nmatrix: {n: [1, 2]}\nranks: ${n}")
    (folder / "wrong.yml").write_text("run: job.py:train\nexpect: {ranks: {0: {exit: 5}}}")
    (folder / "idle [1].yaml").write_text("run: job.py:train\nfaults: [{do: kill, rank: 1, at: barrier}]")
    return pytester


def collected(result):
    return sorted(line.partition("::")[2] for line in result.outlines if "::" in line)


@pytest.mark.parametrize(
    ("words", "names"),
    [
        (["--fault-scenario", "my scenarios"], ["good[n=1]", "good[n=2]", "idle [1]", "wrong"]),
        (["--fault-scenario=my scenarios/*.yml", "test_ordinary.py"], ["test_ordinary", "wrong"]),
        (["--fault-scenario=my scenarios", "-m", "quick"], ["good[n=1]", "good[n=2]"]),
        (["--fault-scenario=my scenarios", "-k", "quick and 2"], ["good[n=2]"]),
        (["-o", "fault_scenarios='my scenarios/wrong.yml'"], ["test_ordinary", "wrong"]),
    ],
)
def test_collection(project, words, names):
    assert collected(project.runpytest_subprocess("--collect-only", "-q", *words)) == names


@pytest.mark.slow
@pytest.mark.parametrize("ini", ["", "testpaths = .", "norecursedirs = my*"])
def test_scenarios_from_the_ini_file_run_once_each_beside_the_tests(project, ini):
    project.makeini(f"[pytest]\nfault_scenarios = 'my scenarios'\n{ini}")
    names = ["good[n=1]", "good[n=2]", "idle [1]", "test_ordinary", "wrong"]
    assert collected(project.runpytest_subprocess("--collect-only", "-q")) == names


@pytest.mark.slow
def test_xdist_junit_and_last_failed(project):
    result = project.runpytest_subprocess("--fault-scenario", "my scenarios", "-n", "2", "--junitxml=out.xml")
    result.assert_outcomes(passed=2, failed=2)
    result.stdout.fnmatch_lines_random(
        ["FAILED wrong: rank 0 *", "INVALID idle *", "*replay: faultlab run *"]
    )
    pages = [p.get("value") for p in ElementTree.parse(project.path / "out.xml").iter("property")]
    assert len([page for page in pages if page.endswith("report.html")]) == 2
    again = project.runpytest_subprocess("--fault-scenario", "my scenarios", "--lf", "-x")
    again.assert_outcomes(failed=1)


def test_bad_input_stops_pytest_before_any_run(project):
    (project.path / "my scenarios" / "typo.yaml").write_text("run: job.py:train\nrank: 2")
    result = project.runpytest_subprocess("--fault-scenario", "my scenarios")
    assert result.ret == 2
    assert "typo.yaml:2:1" in result.stderr.str() + result.stdout.str()


MARKED = """
import os, unittest
import pytest, torch, torch.distributed as dist
from faultlab import Fault

def helper(values):
    assert values == [0, 1, 5]

@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.faultlab(ranks=3)
def test_in_every_rank(rank, world_size, size, tmp_path):
    (tmp_path / str(rank)).touch()
    dist.barrier()
    assert len(os.listdir(tmp_path)) == world_size == 3

@pytest.mark.faultlab(ranks=2)
def test_assert_fails(rank):
    print("printed by rank", rank)
    if rank == 1:
        helper([0, 1, 2])

class TestInClass:
    @pytest.mark.faultlab(matrix={"who": [0, 1]}, faults=[{"do": "kill", "rank": "${who}", "at": "barrier"}])
    def test_peer_dies(self):
        with pytest.raises(RuntimeError):
            dist.barrier()

@pytest.mark.faultlab(faults=[Fault(do="kill", rank=1, at="barrier")])
def test_fault_never_fires():
    pass

@pytest.mark.faultlab()
def test_skips():
    pytest.skip("not today")

@pytest.mark.faultlab(ranks=1, then=[{"env": {"LATER": "1"}}])
def test_a_later_skip_hides_no_failure():
    assert "LATER" in __import__("os").environ
    pytest.skip("not now")

@pytest.mark.faultlab(known_bug={"fails": ["outcome"]})
def test_known():
    raise ValueError

class Old(unittest.TestCase):
    @pytest.mark.faultlab()
    def test_must_not_pass_without_ranks(self):
        pass
"""


def test_marked_tests(pytester):
    pytester.makepyfile(test_marked=MARKED)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=4, failed=3, skipped=1, xfailed=1, errors=1)
    result.stdout.fnmatch_lines(
        [
            "FAILED test_assert_fails: rank 1 raised AssertionError*",
            " 6 |     assert values == [[]0, 1, 5]",
            "*replay: pytest test_marked.py::test_assert_fails",
            "*test_marked.py*in helper",
            "*At index 2 diff: 2 != 5",
            "*printed by rank 1",
        ]
    )


@pytest.mark.slow
def test_a_scenario_with_no_program_is_applied_to_marked_tests(project):
    (project.path / "kill.yaml").write_text("faults: [{do: kill, rank: 2, at: barrier}]")
    assert project.runpytest_subprocess("--fault-scenario", "kill.yaml").ret == 2
    project.makepyfile(
        test_marked="""
        import pytest
        @pytest.mark.faultlab(ranks=3)
        def test_barrier():
            import torch.distributed as dist
            dist.barrier()
        """
    )
    result = project.runpytest_subprocess("--fault-scenario", "kill.yaml", "-v", "--fault-repeat", "2")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*test_barrier[[]kill] PASSED*"])


def test_pytest_that_uses_nothing_of_faultlab_imports_nothing_heavy(pytester):
    pytester.makepyfile(
        """
        import sys
        def test_modules(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("faultlab")
            assert not {"torch", "pydantic"} & set(sys.modules)
            assert [name for name in sys.modules if name.startswith("faultlab.")] == ["faultlab.plugin"]
        """
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_the_harness_never_imports_torch(pytester):
    pytester.makepyfile(
        """
        import sys
        def test_run(lab):
            assert lab.run(lambda rank: rank).ranks[1].values["result"] == 1
            assert "torch" not in sys.modules
        """
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


@pytest.mark.parametrize("start_method", ["warm", pytest.param("cold", marks=pytest.mark.slow)])
def test_coverage_includes_what_a_rank_ran_before_it_was_killed(pytester, start_method):
    pytester.makepyfile(
        job="""
        import torch.distributed as dist
        def train(rank):
            if rank == 1:
                print("only the victim runs this")
            try:
                dist.barrier()
            except RuntimeError:
                return "only the survivor runs this"
            print("nobody runs this")
        """,
        test_job=f"""
        def test_job(lab):
            kill = {{"do": "kill", "rank": 1, "at": "barrier"}}
            lab.run("job.py:train", faults=[kill], start_method="{start_method}")
        """,
    )
    result = pytester.runpytest_subprocess("--cov=job", "--cov-report=term-missing")
    result.assert_outcomes(passed=1)
    result.stdout.re_match_lines([r"job\.py +9 +1 +89% +9$"])
