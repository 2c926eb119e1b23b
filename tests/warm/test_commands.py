"""A warm command, and the Python processes that it starts, cannot be told from cold ones."""

import json
import os
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from faultlab.harness.processes import process_table
from faultlab.runner import specs
from faultlab.scenario import Scenario
from faultlab.warm import python_command
from tests.jobs.helpers import TORCHRUN, program
from tests.support import faultlab, launch_of, script

PROGRAMS = Path(__file__).parent / "programs"
FAMILY = str(PROGRAMS / "family.py")


@pytest.fixture
def run(lab, installed):
    """Gives the lines that a command printed, and what started cold."""

    def once(*command, start_method="warm", **keys):
        keys = {"env": installed.env, "check": False} | keys
        launch = launch_of(lab.run(command=[list(map(str, command))], start_method=start_method, **keys))
        assert not launch.leaks
        outputs = [process.output.tails(1 << 20) for process in launch.processes]
        assert launch.processes[0].exit.code == 0, outputs
        return [line for output in outputs for line in output[0].splitlines()], launch.cold_starts

    return once


@pytest.mark.slow
def test_children_have_true_parents_signals_statuses_and_surroundings(run):
    (*cold, none), _ = run("python", FAMILY, "fit", start_method="cold")
    (*warm, forks), notes = run("python", FAMILY, "fit")
    assert warm == cold
    assert "'parent': False" not in "".join(warm)
    assert {"SIGTERM  -15", "SIGKILL  -9", "sys.exit(3)  3"} <= set(warm)
    assert (json.loads(none), json.loads(forks), notes) == ([False, [False] * 11], [True, [True] * 11], [])


def test_a_child_that_a_fork_cannot_be_true_to_starts_cold_and_says_why(run):
    (*cold, _), _ = run("python", FAMILY, "unfit", start_method="cold")
    (*warm, forks), notes = run("python", FAMILY, "unfit")
    assert warm == cold
    assert json.loads(forks) == [True, [False] * 6]
    reasons = ["options", "PYTHONHASHSEED", "OMP_NUM_THREADS", "preexec_fn", "resource limits", "has ended"]
    assert [reason in note for reason, note in zip(reasons, notes, strict=True)] == [True] * 6


def test_a_command_is_cold_if_it_runs_once_and_warm_if_it_is_repeated_or_asked_to_be(lab, installed):
    command = [["python", FAMILY, "facts"]]

    def is_a_fork(**keys):
        launch = launch_of(lab.run(command=command, env=installed.env, check=False, **keys))
        return json.loads(launch.processes[0].output.tails()[0].splitlines()[0])

    assert [is_a_fork(), is_a_fork(repeat=2), is_a_fork(start_method="warm")] == [False, True, True]
    assert not is_a_fork(repeat=2, start_method="cold")


@pytest.fixture
def launcher(tmp_path):
    path = tmp_path / "torchrun"
    path.write_text(f"#!{sys.executable}\n" + (PROGRAMS / "launching.py").read_text())
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("kernel", ["new", "old"])
def test_a_shell_gets_the_status_of_a_launcher_that_was_forked_for_it(run, launcher, monkeypatch, kernel):
    if kernel == "old":
        monkeypatch.setattr(process_table, "status_from_kernel", lambda child: None)
    endings = ["pass", "sys.exit(3)", "os.kill(os.getpid(), 15)"]
    lines = [f"echo given | {launcher} $$ '{ending}' | cat; echo $${{PIPESTATUS[1]}}" for ending in endings]
    printed, notes = run("bash", "-c", "\n".join(["export PYTHONPATH=$PYTHONPATH:.", *lines]))
    each = ["parent True True given", "", "child True"]
    assert (printed[:12], notes) == ([*each, "0", *each, "3", *each, "143"], [])


@pytest.mark.slow
@pytest.mark.parametrize(
    "line", ["{} & wait $!", "OMP_NUM_THREADS=2 exec {}", "export OMP_NUM_THREADS=2; {}; true"]
)
def test_a_launcher_that_cannot_be_forked_imports_once_for_its_children(run, launcher, line):
    printed, [note] = run("bash", "-c", line.format(f"{launcher} 0 pass"))
    assert printed[-1] == "child True"
    assert "imported once" in note


def test_a_launcher_that_another_program_turns_into_starts_in_the_sandbox(run, launcher, tmp_path):
    printed, [note] = run("env", "A=1", *f"{launcher} 0 pass".split(), sandbox=True, cwd=str(tmp_path))
    assert printed[-1] == "child True"
    assert "imported once" in note


def test_a_command_with_its_own_folder_on_the_path_is_a_fork(run, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/helper.py").write_text("print('libtorch' in open('/proc/self/maps').read())")
    printed, notes = run(sys.executable, "-c", "import helper", env={"PYTHONPATH": "lib"}, cwd=str(tmp_path))
    assert (printed, notes) == (["True"], [])


def test_a_launcher_that_replaces_the_shell_takes_over_its_fork_server(run, launcher):
    printed, [note] = run("bash", "-c", f"exec {launcher} 0 'os.fork() or os._exit(0); os.wait()'")
    assert printed[-1] == "child True"
    assert note.endswith("`exec`; its children are forks")


def test_a_launcher_in_the_foreground_of_an_inner_shell_is_a_fork(run, launcher):
    printed, notes = run("bash", "-c", f"(true; {launcher} 0 'sys.exit(3)'; echo $?); true")
    assert (printed, notes) == (["3", "parent False True ", "child True"], [])


@pytest.mark.slow
def test_a_script_that_a_shell_starts_is_a_fork_once_it_has_started_ranks(run, tmp_path):
    program, shell = tmp_path / "train.py", tmp_path / "train.sh"
    program.write_text(
        textwrap.dedent("""
            import os, subprocess, sys
            is_fork = "libtorch" in open("/proc/self/maps").read()
            if sys.argv[1] == "prepare":
                sys.exit(4)
            import torch.distributed as dist
            rank = int(os.environ.get("RANK", 0))
            env = os.environ | {"RANK": "1", "WORLD_SIZE": "2"}
            child = rank or subprocess.Popen([sys.executable, *sys.argv], env=env)
            dist.init_process_group("gloo", f"tcp://127.0.0.1:{sys.argv[1]}", rank=rank, world_size=2)
            dist.barrier()
            dist.destroy_process_group()
            print("seen", is_fork)
            sys.exit(0 if rank else 3 + child.wait())
        """)
    )
    shell.write_text(f'python {program} "$1"\necho status $?')

    def seen(argument):
        return {line for line in run("bash", shell, argument)[0] if line.startswith(("seen", "status"))}

    assert seen("${port}") == {"seen False", "status 3"}
    assert seen("${port}") == {"seen True", "status 3"}
    assert seen("prepare") == {"status 4"}


@pytest.mark.slow
def test_the_variables_that_a_shell_sets_for_its_launcher_are_learned(run, launcher, tmp_path):
    shell = tmp_path / "train.sh"
    shell.write_text(f"OMP_NUM_THREADS=2 {launcher} $$ 'import torch; print(torch.get_num_threads())'\ntrue")
    first, [note] = run("bash", shell)
    assert "OMP_NUM_THREADS" in note
    assert run("bash", shell) == (first, [])


@pytest.mark.slow
def test_the_spawned_workers_of_a_data_loader_are_forks_from_the_second_run_on(run, installed, tmp_path):
    installed.add("decoding")
    body = """
        import decoding
        def describe(batch):
            return os.getppid(), decoding.preloaded(), torch.rand(1).item()
        if __name__ == "__main__":
            dist.init_process_group("gloo")
            torch.manual_seed(0)
            [(parent, is_fork, drawn)] = torch.utils.data.DataLoader(
                [0], num_workers=1, collate_fn=describe, multiprocessing_context="spawn"
            )
            print("seen", parent == os.getpid(), drawn, is_fork)
            dist.destroy_process_group()
    """
    command = "torchrun", "--standalone", "--local-addr", "127.0.0.1", script(tmp_path, body)
    first, second = ({line for line in run(*command)[0] if line.startswith("seen")} for _ in range(2))
    [line] = first
    assert line.startswith("seen True")
    assert second == {line.removesuffix("False") + "True"}


@pytest.mark.slow
def test_a_kernel_that_refuses_makes_the_command_cold(run, installed, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "sitecustomize.py").write_text(
        "import importlib\nimportlib.import_module('faultlab.warm.cloning')._PR_SET_MM_MAP = 9999"
    )
    printed, [note] = run("python", FAMILY, "facts", env={"PYTHONPATH": str(tmp_path / "site-packages")})
    assert printed[0] == "false"
    assert "the kernel refuses prctl(PR_SET_MM_MAP)" in note


@pytest.mark.slow
def test_a_program_that_configures_torch_before_importing_it_gets_its_way(run, tmp_path):
    program = tmp_path / "threads.py"
    program.write_text(
        "import os\nos.environ['TORCH_DISTRIBUTED_DEBUG'] = 'INFO'\n"
        "import torch\nprint(torch.distributed.get_debug_level().name)"
    )
    printed, [note] = run("python", program)
    assert printed == ["INFO"]
    assert "TORCH_DISTRIBUTED_DEBUG" in note


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.10", reason="the compiler of torch 2.9 cannot be preloaded")
def test_torchrun_restarts_forks_in_which_the_pinned_group_shows(lab, installed, tmp_path):
    body = """
        from faultlab.c10d import census
        dist.init_process_group("gloo")
        torch.optim.SGD([torch.zeros(1)])
        dist.barrier()
        dist.monitored_barrier()
        dist.destroy_process_group()
        parent = os.path.basename(open(f"/proc/{os.getppid()}/cmdline").read().split("\\0")[1])
        preloaded = not torch._dynamo.config.debug_dir_root.startswith(os.getcwd())
        print("seen", bool(census.native_threads()), parent, os.getsid(0) == os.getpid(), preloaded)
    """
    rendezvous = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:${port}"
    keys = {
        "command": f"{TORCHRUN} --max-restarts 1 {rendezvous} {script(tmp_path, body)}",
        "env": installed.env | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
        "faults": [{"do": "kill", "rank": 1, "at": "barrier"}],
        "start_method": "warm",
    }
    for preloaded in (False, True):
        done = lab.run(**keys)
        assert not launch_of(done).cold_starts
        assert [(rank.attempt, rank.exit) for rank in done.ranks] == [(2, 0), (2, 0)]
        assert all(f"seen True torchrun True {preloaded}" in rank.output for rank in done.ranks)
        assert not any(os.path.exists(f"/proc/{process.pid}") for process in launch_of(done).processes)


@pytest.mark.slow
def test_the_flag_asks_for_a_warm_start_and_the_report_says_what_was_cold(tmp_path):
    done = faultlab(
        "run", "-v", "--start-method", "warm", "--", "python", "-O", FAMILY, "facts", cwd=tmp_path
    )
    assert "family.py started cold: it is given other options of the interpreter" in done.stdout


@pytest.mark.slow
def test_a_search_confirms_a_commands_failure_from_a_cold_start(tmp_path):
    # With `spawn`, the fork server starts the ranks of a warm run. With `fork`, it would have no part.
    (tmp_path / "s.yaml").write_text(f"command: python {program('spawning.py')} spawn ${{port}} buggy")
    done = faultlab("sweep", "--json", "--do", "raise", "--at", "all_reduce", "s.yaml", cwd=tmp_path)
    failures = [line for line in map(json.loads, done.stdout.splitlines()) if "reproducer" in line]
    assert {failure["cold"] for failure in failures} == {True}


@pytest.mark.slow
def test_a_command_that_passes_only_cold_is_searched_cold(tmp_path):
    check = "import psutil, runpy, sys; assert not psutil.Process().children()"  # it finds the fork server
    (tmp_path / "job.py").write_text(f"{check}\nrunpy.run_path({program('spawning.py')!r}, None, '__main__')")
    (tmp_path / "s.yaml").write_text("command: python ${here}/job.py fork ${port}")
    done = faultlab("hunt", "--runs", "1", "--do", "delay", "s.yaml", cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    assert "all runs start cold" in done.stdout


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("trl sft --seed 1", "trl sft --seed 1 --resume out/checkpoint-4", True),
        ("train model=small", "train model=small resume=last.pt", True),
        ("torchrun a.py", "torchrun a.py --resume", True),
        ("trl sft --seed 1", "trl dpo --seed 1", False),
        ("python -c one", "python -c other", False),
    ],
)
def test_a_relaunch_with_more_arguments_is_the_same_program_to_preload_for(first, second, is_same):
    one, other = (specs._program_key(Scenario(command=line), None) for line in (first, second))
    assert (one == other) is is_same


@pytest.mark.parametrize(("file", "is_cold"), [("notes.txt", False), ("libm.so.6", True)])
def test_only_a_folder_with_libraries_on_the_loaders_path_makes_a_process_cold(tmp_path, file, is_cold):
    (tmp_path / file).touch()
    command = python_command.PythonCommand(sys.executable, [sys.executable, "-c", "pass"], "python")
    reason = python_command.why_cold(command, {"LD_LIBRARY_PATH": "/nowhere:"}, str(tmp_path), {})
    assert ("LD_LIBRARY_PATH" in (reason or "")) == is_cold
