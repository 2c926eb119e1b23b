"""`command`: the user's own launcher."""

import sys

import psutil
import pytest

from faultlab.harness.processes import process_table
from faultlab.scenario import ScenarioError
from tests.jobs.helpers import TORCHRUN, calls, launch_of, program, touch

REDUCING = program("reducing.py")
KILL = {"do": "kill", "rank": 1, "at": "all_reduce", "nth": 2}


def wrapper(tmp_path, *, before="", prefix="", redirect=""):
    """A shell script that starts two ranks by hand."""
    script = tmp_path / "train.sh"
    script.write_text(
        f"{before}\nexport MASTER_ADDR=127.0.0.1 MASTER_PORT=$1 WORLD_SIZE=2\n"
        f"for rank in 0 1; do RANK=$rank {prefix} python {REDUCING} {redirect} & done\nwait\n"
    )
    return [["bash", str(script), "${port}"]]


@pytest.fixture
def old_kernel(monkeypatch):
    """Before Linux 6.15, an exit status is gone once the parent has taken it."""
    monkeypatch.setattr(process_table, "status_from_kernel", lambda child: None)


@pytest.mark.slow
def test_torchrun_s_workers_are_the_ranks_and_their_helpers_are_not(lab, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.customized = True")
    run = lab.run(
        command=f"{TORCHRUN} {REDUCING} helpers",
        env={"PYTHONPATH": str(tmp_path)},
        faults=[
            touch("all_reduce", rank="all", nth=3),
            touch("store.set", rank=None, launcher=0, key="*role_info*"),
        ],
        expect={"store_ops": {"key": "*role_info*", "by": "launchers", "min": 2}},
    )
    assert sorted(process.name for process in launch_of(run).processes) == ["launcher 0", "rank 0", "rank 1"]
    for rank in run.ranks:
        assert rank.exit == 0
        assert f"hello from {rank.rank}, customized: True" in rank.output
        assert f"warning from {rank.rank}" in rank.output
        assert f"from {1 - rank.rank}" not in rank.output


@pytest.mark.usefixtures("old_kernel")
@pytest.mark.slow
def test_a_wrapper_may_set_its_own_path_and_redirect_output(lab, tmp_path):
    helper = "python -c 'raise SystemExit(9)'"
    command = wrapper(
        tmp_path, before=helper, prefix="PYTHONPATH=/nowhere CODE=$((rank * 5))", redirect=">log-$rank 2>&1"
    )
    run = lab.run(command=command, check=False)
    assert [(rank.exit, rank.signal) for rank in run.ranks] == [(0, None), (5, None)]
    assert [(finding.check, finding.ranks) for finding in run.findings] == [("outcome", (1,))]
    assert "hello from 1" in run.ranks[1].output
    assert "hello from 1" in (run.dir / "work/log-1").read_text()


@pytest.mark.slow
def test_a_helper_that_imports_torch_is_not_judged(lab, tmp_path):
    run = lab.run(command=wrapper(tmp_path, before="python -c 'import torch; raise SystemExit(9)'"))
    assert len(launch_of(run).ranks) == 2


@pytest.mark.slow
@pytest.mark.usefixtures("old_kernel")
def test_a_fault_fires_once_across_restarts_and_attempt_picks_one(lab):
    later = {"do": "raise", "rank": 0, "at": "all_reduce", "attempt": 2}
    expect = {"ranks": {"victims": {"files": [__file__]}}}  # asked of their last attempts
    run = lab.run(command=f"{TORCHRUN} --max-restarts 2 {REDUCING}", faults=[KILL, later], expect=expect)
    launch = launch_of(run)
    assert [firing.process.name for firing in launch.firings] == ["rank 1", "rank 0 (attempt 2)"]
    assert [(rank.attempt, rank.exit) for rank in run.ranks] == [(3, 0), (3, 0)]
    assert launch.firings[0].process.exit.signal == "SIGKILL"
    assert all(process.exit.code or process.exit.signal for process in launch.ranks if process.attempt < 3)
    assert [{member.process.attempt for member in group.members.values()} for group in launch.groups] == [
        {1},
        {2},
        {3},
    ]


@pytest.mark.slow
def test_workers_that_outlive_their_killed_launcher_are_leaks(lab):
    faults = [KILL | {"target": "launcher"}, touch("all_reduce", rank=1, nth=2, duration=600)]
    run = lab.run(command=f"{TORCHRUN} {REDUCING}", faults=faults, expect={"leak_grace": 0.5}, check=False)
    launch = launch_of(run)
    assert [finding.check for finding in run.findings] == ["leak"]
    assert launch.processes[0].exit.signal == "SIGKILL"
    assert not any(psutil.pid_exists(process.pid) for process in launch.processes)


@pytest.mark.slow
def test_a_kill_that_keeps_the_group_from_forming_is_judged(lab):
    run = lab.run(command=f"{TORCHRUN} {REDUCING}", faults=[{"do": "kill", "rank": 1, "at": "init"}])
    assert [rank.signal for rank in run.ranks] == ["SIGTERM", "SIGKILL"]


METHODS = ["fork", pytest.param("spawn", marks=pytest.mark.slow)]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.usefixtures("old_kernel")
def test_children_of_multiprocessing_are_ranks(lab, method):
    faults = [touch("call:__main__.step", rank=1, nth=3), touch("start"), touch("exit")]
    run = lab.run(command=f"python {program('spawning.py')} {method} ${{port}}", faults=faults)
    said = [
        [line for line in rank.output.splitlines() if not line.startswith("[Gloo]")] for rank in run.ranks
    ]
    assert ([rank.exit for rank in run.ranks], said) == ([0, 0], [["hello from 0"], ["hello from 1"]])
    assert len(calls(launch_of(run).last_attempts[0], "exit")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_an_exception_that_multiprocessing_swallows_is_judged(lab, method):
    fault = {"do": "raise", "rank": 1, "at": "all_reduce"}
    run = lab.run(
        command=f"python {program('spawning.py')} {method} ${{port}} buggy", faults=[fault], check=False
    )
    assert run.ranks[1].error.type == "NameError"
    assert {finding.check for finding in run.findings} == {"outcome"}


def test_ranks_that_train_alone_prove_nothing(lab):
    env = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "${port}"}
    run = lab.run(command=f"python {REDUCING}", env=env, faults=[touch("all_reduce")], check=False)
    assert run.verdict == "invalid"
    assert "trained alone" in run.reasons[0]


def test_a_command_without_ranks_proves_nothing(lab):
    run = lab.run(command="python -c pass", check=False)
    assert run.verdict == "invalid"
    assert "ever formed a process group" in run.reasons[0]


def test_a_missing_command_is_named(lab):
    with pytest.raises(ScenarioError, match="trochrun"):
        lab.run(command="trochrun train.py")
    [finding] = lab.run(command="bash -c 'trochrun train.py'", check=False).findings
    assert "127 before it had started any rank" in finding.message
    assert "trochrun: command not found" in finding.detail[-1]


@pytest.mark.parametrize(("folder", "site"), [("..", "<generated script>:1"), (".", "made.py:1")])
def test_a_script_that_the_job_generates_outside_its_folder_has_one_name(lab, tmp_path, folder, site):
    (tmp_path / "job").mkdir()
    text = "import sys; from faultlab.observe import sites; print(sites.site_of(sys._getframe()))"
    line = f"echo '{text}' > $PWD/{folder}/made.py; {sys.executable} $(realpath {folder}/made.py)"
    run = lab.run(
        command=[["sh", "-c", f"{sys.executable} -c 1; {line}"]], cwd=str(tmp_path / "job"), check=False
    )
    assert launch_of(run).processes[0].output.tails()[0].strip() == site
