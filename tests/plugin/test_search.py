"""`--fault-sweep` and `--fault-hunt`, in one process and over xdist."""

import re
import shutil
from pathlib import Path

import pytest

from faultlab.scenario import load

PROGRAM = """
import torch.distributed as dist

def main():
    try:
        dist.barrier()
    except RuntimeError:
        raise KeyError("in the handler") from None
"""
MARKED = """
import pytest

@pytest.mark.faultlab(ranks=2)
def test_body(rank):
    import torch.distributed as dist

    try:
        dist.barrier()
    except RuntimeError:
        {}
"""


@pytest.mark.slow
def test_a_marked_test_is_swept_and_other_tests_run_as_ever(pytester):
    pytester.makepyfile(test_it=MARKED.format("raise") + "\ndef test_plain(): pass")
    result = pytester.runpytest_subprocess("-v", "--fault-sweep", "--fault-do=kill", "--fault-at=barrier")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(
        [
            "*--fault-seed *",
            "*test_body?sweep? PASSED*",
            "PASSED sweep of test_body: no failure in 4 runs*",
            "*before barrier #1*. .",
            "*map.html",
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--fault-hunt", "soon"], "not a duration"),
        (["--fault-sweep", "--fault-do", "kil"], "did you mean 'kill'"),
        (["--fault-do", "kill"], "need --fault-sweep or --fault-hunt"),
        (["--fault-sweep"], "nothing to search"),
    ],
)
def test_bad_input(pytester, words, message):
    pytester.makepyfile("def test_plain(): pass")
    result = pytester.runpytest_subprocess(*words)
    assert result.ret == 2
    assert message in result.stdout.str() + result.stderr.str()


@pytest.mark.slow
def test_the_reproducer_of_a_marked_test_has_no_program_and_applies_to_it(pytester):
    pytester.makepyfile(test_it=MARKED.format("raise KeyError('in the handler') from None"))
    result = pytester.runpytest_subprocess("--fault-hunt=2s", "--fault-do=kill", "--fault-at=start")
    result.assert_outcomes(failed=1)
    replay = re.search(r"replay: pytest (.*)", result.stdout.str())[1].split()
    (reproducer,) = load(replay[-1])
    assert (reproducer.run, reproducer.command, len(reproducer.faults)) == (None, (), 1)
    replayed = pytester.runpytest_subprocess(*replay)
    replayed.assert_outcomes(failed=1)
    replayed.stdout.fnmatch_lines(["*KeyError*"])


@pytest.fixture
def two_hosts(pytester, tmp_path):
    """Options for a worker here, and for one in a copy of the project."""
    pytester.makeini("[pytest]")
    pytester.makepyfile(program=PROGRAM)
    pytester.makefile(".yaml", bug="run: program.py:main\nfaults: [{do: kill, rank: 1}]\n")
    shutil.copytree(pytester.path, tmp_path / "host")
    return [
        "--dist=load",
        "--tx=popen",
        f"--tx=popen//chdir={tmp_path / 'host'}",
        "--fault-scenario=bug.yaml",
    ]


@pytest.mark.slow
def test_a_sweep_is_shared_with_another_host_and_comes_home(pytester, two_hosts, tmp_path):
    result = pytester.runpytest_subprocess(*two_hosts, "--fault-sweep", "--fault-do=kill", "--fault-at=start")
    result.assert_outcomes(failed=2)
    assert len(list((tmp_path / "host").rglob("failure-1.yaml"))) == 1
    shutil.rmtree(tmp_path / "host")
    out = result.stdout.str()
    assert str(tmp_path / "host") not in out.partition("FAILURES")[2]
    assert len(set(re.findall(r"seed (\d+)", out))) == 1
    result.stdout.re_match_lines([r"  start +1 1$"])
    assert all(Path(page).is_file() for page in re.findall(r"(?:report|map): (\S+\.html)", out))
    reproducers = [load(path)[0] for path in re.findall(r"^  reproducer: (\S+)", out, re.MULTILINE)]
    assert sorted(one.faults[0].rank for one in reproducers) == [(0,), (1,)]
    assert {one.run for one in reproducers} == {(f"{pytester.path / 'program.py'}:main",)}


@pytest.mark.slow
def test_plain_scenarios_share_one_seed_and_their_reports_come_home(pytester, two_hosts, tmp_path):
    result = pytester.runpytest_subprocess(*two_hosts, "--dist=each")
    result.assert_outcomes(failed=2)
    shutil.rmtree(tmp_path / "host")
    stored = [
        load(path)[0] for path in re.findall(r"= replay: faultlab run (\S+)", result.stdout.str(), re.M)
    ]
    assert len({scenario.source for scenario in stored}) == 2
    assert len({scenario.seed for scenario in stored}) == 1
    assert all(scenario.source.with_name("report.html").is_file() for scenario in stored)


@pytest.mark.slow
def test_the_examples_of_another_host_come_home(pytester, two_hosts):
    apart = [word for word in two_hosts if word != "--tx=popen"]
    result = pytester.runpytest_subprocess(*apart, "--fault-hunt=1s", "--fault-do=kill", "--fault-at=start")
    result.assert_outcomes(failed=1)
    entries = (pytester.path / ".faultlab/.hypothesis/examples").glob("*/*")
    assert any(b"do: kill" in entry.read_bytes() for entry in entries)
