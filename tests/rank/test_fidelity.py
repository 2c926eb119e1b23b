"""Observing changes nothing: warm ranks, cold ranks and plain `python script.py` end alike."""

import os
import pickle
import random
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from faultlab.observe.sites import PACKAGE
from tests.support import fault, launch_of, results, script

START = """
store_file = os.path.abspath("store")
dist.init_process_group("gloo", init_method="file://" + store_file, rank=RANK, world_size=2)
dist.barrier()
pids = [None, None]
dist.all_gather_object(pids, os.getpid())
dist.monitored_barrier()  # runs in this thread, so gloo's own are idle by the time that Python shuts down
if RANK == 1:  # two ranks that release a FileStore at once can leave its file
    from faultlab.system.linux import is_running
    while is_running(pids[0]):
        time.sleep(0.01)
print(__name__, os.path.basename(sys.argv[0]), sys.argv[1:], sys.path[0] == os.path.dirname(__file__))
"""
# Each case costs four cold imports of torch, so the two ranks end in different ways where they can.
ENDINGS = {
    "never destroys": """
import atexit
class Last:
    def __del__(self): print("destructor")
last = Last()
atexit.register(print, "atexit")
threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
""",
    "raises, itself or in torch": """
def fail(): raise ValueError('bad')
fail() if RANK else dist.all_gather([torch.ones(1)], torch.ones(1))
""",
    "exits": "sys.exit(3 if RANK else 'a message')",
    "is interrupted, or returns": "if RANK: raise KeyboardInterrupt\ndist.destroy_process_group()",
    "forces its exit": "os._exit(4)",
    "forks": """
import warnings
warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads; it holds the pid
if (pid := os.fork()) == 0:
    print("child")
    os._exit(5)
print("child's status", os.waitpid(pid, 0)[1] >> 8)
import multiprocessing
child = multiprocessing.get_context("fork").Process(target=print, args=["from multiprocessing"])
child.start(), child.join()
dist.destroy_process_group()
""",
}
QUICK = ("never destroys",)


def plain(program, folder):
    folder.mkdir()
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    keys = {"cwd": folder, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, str(program), "an argument"]
    ranks = [subprocess.Popen(command, env=env | {"RANK": str(rank)}, **keys) for rank in range(2)]
    outputs = ["".join(rank.communicate(timeout=120)) for rank in ranks]
    return [rank.returncode for rank in ranks], outputs, (folder / "store").exists()


def observed(lab, program, start_method):
    run = lab.run(run=[program, "an argument"], start_method=start_method, check=False)
    codes = [rank.exit if rank.signal is None else -getattr(signal, rank.signal) for rank in run.ranks]
    return codes, [rank.output for rank in run.ranks], (run.dir / "work" / "store").exists()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in ENDINGS]
)
@pytest.mark.slow
def test_a_script_ends_as_it_would_without_faultlab(lab, tmp_path, name):
    program = script(tmp_path, START + ENDINGS[name])
    expected = plain(program, tmp_path / "plain")
    assert "__main__ program.py ['an argument'] True" in expected[1][0]
    # The store's file goes only if both ranks release it, so neither rank's ending hides the other's.
    # From 2.16 on, torch also leaves the file behind if a program ends without destroying its group.
    assert expected[2] == (name == "forces its exit") or (expected[2] and torch.__version__ >= "2.16")
    assert observed(lab, program, "warm") == expected
    assert observed(lab, program, "cold") == expected


def test_a_module_beside_the_scenario(lab, tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "job.py").write_text("import sys; print(__name__, __spec__.name, sys.argv[1:])")
    (tmp_path / "s.yaml").write_text("run: -m package.job ${rank}\nranks: 1\nstart_method: cold")
    cold = lab.run(tmp_path / "s.yaml")
    replayed_warm = lab.run(cold.dir / "scenario.yaml", start_method="warm")
    assert cold.ranks[0].output == replayed_warm.ranks[0].output == "__main__ package.job ['0']\n"


def test_forked_ranks_do_not_share_their_random_numbers(lab):
    def program():
        import numpy

        return random.random(), torch.rand(1).item(), numpy.random.rand()

    first, second = results(lab.run(program))
    assert all(mine != theirs for mine, theirs in zip(first, second, strict=True))


@pytest.mark.slow
def test_dropping_ddp_while_gloos_workers_lag_does_not_deadlock(lab, tmp_path):
    body = """
        from faultlab.c10d import census, facts
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        dist.init_process_group("gloo")
        dist.barrier()
        for thread, name in census.native_thread_ids().items():
            if name == facts.GLOO_WORKER_THREAD:  # it now yields to the thread that it wakes
                os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        dist.destroy_process_group()
        del model
    """
    run = lab.run(script(tmp_path, body), ranks=1, preload="torch._dynamo", repeat=3, time_limit=30)
    assert run.ranks[0].exit == 0


def test_a_destroyed_groups_worker_may_finish_before_the_shutdown(lab, tmp_path):
    """A real worker is late in one run of 200, so a thread with its name stands in for it."""
    body = """
        import ctypes, threading
        from faultlab.c10d import facts
        def late_worker():
            ctypes.CDLL(None).prctl(15, facts.GLOO_WORKER_THREAD.encode())
            named.set()
            torch.ones(400, 400).matrix_power(64)
            print("finished", flush=True)
        dist.init_process_group("gloo")
        dist.destroy_process_group()
        named = threading.Event()
        threading.Thread(target=late_worker, daemon=True).start()
        named.wait()
    """
    assert "finished" in lab.run(script(tmp_path, body), ranks=1).ranks[0].output


def test_tapped_functions_can_be_pickled(lab):
    def program():
        tapped = [os.kill, os._exit, signal.signal, signal.raise_signal, open, torch.save, dist.new_group]
        return [pickle.loads(pickle.dumps(function)) is function for function in tapped]

    faults = [fault("delay", 0, "write:*", duration=0)]
    assert results(lab.run(program, ranks=1, faults=faults, check=False)) == [[True] * 7]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its operators refuse meta tensors")
def test_operations_on_meta_tensors_hold_no_position(lab):
    def program(rank):
        if rank == 0:
            dist.all_reduce(torch.ones(3, device="meta"))
        dist.barrier()

    assert lab.run(program, check=False).verdict == "pass"


@pytest.mark.slow
def test_compiling_traces_no_tap_and_hides_no_point(lab):
    def program():
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters())

        @torch.compile(backend="eager")
        def step():
            model(torch.ones(2)).backward()
            optimizer.step()
            dist.barrier()

        for _ in range(3):
            step()

    run = lab.run(program, ranks=1, env={"TORCH_LOGS": "dynamo"})
    ops = [call.op for call in launch_of(run).calls]
    assert (ops.count("step"), ops.count("barrier")) == (3, 3)
    traced = [line for line in run.ranks[0].output.splitlines() if "start tracing" in line]
    assert traced
    assert not [line for line in traced if PACKAGE in line]
