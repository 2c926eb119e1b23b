"""Whole runs and searches on the virtual clock."""

import ctypes
import json
import os
import socket
import time
from pathlib import Path

import pytest

from faultlab.harness.clock import controller
from faultlab.runner.case import Case
from faultlab.scenario import Scenario
from faultlab.search.arrivals import SWEEP_ACTIONS, scope_of
from faultlab.search.sweep import sweep as sweep_of
from tests.support import checks_of, fault, faultlab, launch_of, script, three_steps

ONE_STEP = """
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
"""


def test_a_hang_runs_into_the_default_timeout_and_the_next_run_is_on_real_time(lab, tmp_path):
    run = lab.run(run=script(tmp_path, ONE_STEP), faults=[fault("hang")], time_limit="1h", clock="virtual")
    assert "1800000ms" in run.ranks[0].error.message
    assert run.waits(0)[-1].seconds == pytest.approx(1800, abs=30)
    assert launch_of(run).ranks[0].exit.t == pytest.approx(1800, abs=60)
    assert run.seconds < 900 < run.to_json()["clock"]["skipped"]

    began = time.time()
    assert (
        began < lab.run(lambda: time.time(), ranks=1, clock="virtual").ranks[0].values["result"] < time.time()
    )


def test_the_monitor_of_a_progress_bar_is_late_and_the_programs_own_loop_is_not(lab, tmp_path):
    body = """
        import threading, tqdm
        looks, turns = [], []
        tqdm.TMonitor.get_instances = lambda self: looks.append(1) or []
        bar = tqdm.tqdm(total=1)
        def loop():
            while True:
                time.sleep(100)
                turns.append(1)
        threading.Thread(target=loop, daemon=True).start()
        time.sleep(1050)
        print(len(looks) // 2, len(turns))
    """
    run = lab.run(run=script(tmp_path, body), ranks=1, time_limit=1200, clock="virtual")
    looks, turns = map(int, run.ranks[0].output.splitlines()[0].split())
    assert (0 < looks < 50, turns) == (True, 10)


def test_the_time_limit_is_in_the_programs_time(lab, tmp_path):
    program = script(tmp_path, "time.sleep(1000)")
    assert lab.run(run=program, ranks=1, time_limit=1100, clock="virtual").verdict == "pass"
    run = lab.run(run=program, ranks=1, time_limit=900, clock="virtual", check=False)
    assert checks_of(run) == {"hang"}
    assert launch_of(run).stuck.t == pytest.approx(900, abs=30)


@pytest.mark.parametrize("do", ["delay", "freeze", "partition"])
@pytest.mark.parametrize(("duration", "times_out"), [("25m", False), ("35m", True)])
def test_a_fault_lasts_in_the_programs_time(lab, tmp_path, do, duration, times_out):
    keys = {"faults": [fault(do, duration=duration)], "time_limit": "2h", "clock": "virtual"}
    run = lab.run(run=script(tmp_path, ONE_STEP), check=False, **keys)
    assert any(rank.error and "1800000ms" in rank.error.message for rank in run.ranks) == times_out
    assert run.verdict == "pass" or times_out


@pytest.mark.parametrize(("grace", "checks"), [("10m", set()), ("5m", {"leak"})])
def test_the_leak_grace_is_in_the_programs_time(lab, grace, checks):
    keys = {"command": [["sh", "-c", "sleep 450 &"]], "expect": {"leak_grace": grace}}
    assert checks_of(lab.run(clock="virtual", check=False, **keys)) == checks


def test_without_the_library_a_run_takes_real_time_and_says_so(lab, monkeypatch):
    monkeypatch.setattr(controller, "unavailable", lambda: "there is no library")
    run = lab.run(three_steps, faults=[fault("delay", duration=0.1)], clock="virtual")
    assert run.to_json()["clock"] == {"skipped": 0, "reasons": ["there is no library"]}


@pytest.mark.slow
@pytest.mark.parametrize("store", ["tcp", "file"])
def test_a_store_that_polls_times_out_about_on_time(lab, tmp_path, store):
    keys = {"faults": [fault("hang", at="init")], "time_limit": "1h", "clock": "virtual"}
    run = lab.run(run=script(tmp_path, ONE_STEP), store=store, **keys)
    assert 1800 <= launch_of(run).ranks[0].exit.t < 1860


def test_a_loaders_worker_that_has_long_been_idle_notices_its_parents_death(lab, tmp_path):
    body = """
        loader = torch.utils.data.DataLoader(range(100), num_workers=1, multiprocessing_context="fork")
        batches = iter(loader)
        time.sleep(1000)
        os._exit(0)
    """
    keys = {"ranks": 1, "time_limit": "1h", "expect": {"leak_grace": 30}, "clock": "virtual"}
    assert lab.run(run=script(tmp_path, body), **keys).verdict == "pass"


def swept(tmp_path, body, **keys):
    case = Case(Scenario(run=script(tmp_path, body), **keys), out=tmp_path)
    sweep = sweep_of(case, scope_of(["hang"], ["all_reduce"], SWEEP_ACTIONS), seed=0)
    sweep.run(confirm=False)
    return sweep


@pytest.mark.slow
def test_a_search_reaches_the_error_path_behind_the_programs_own_timeout(tmp_path):
    body = """
        dist.init_process_group("gloo")
        try:
            dist.all_reduce(torch.ones(1))
        except RuntimeError:
            clean_up()
        dist.barrier()
        dist.destroy_process_group()
    """
    sweep = swept(tmp_path, body)
    messages = [failure.symptom.message for failure in sweep.bugs]
    assert any("NameError" in message for message in messages), messages
    assert not any("real time" in note for note in sweep.notes())
    assert all("comm_timeout" not in failure.reproducer.read_text() for failure in sweep.bugs)


@pytest.mark.slow
def test_a_search_says_why_time_cannot_jump(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as outside:
        connect = f"import socket; line = socket.create_connection({outside.getsockname()})"
        body = connect + ONE_STEP.replace('"gloo"', '"gloo", timeout=timedelta(seconds=2)')
        sweep = swept(tmp_path, body, sandbox={"network": "{}:{}".format(*outside.getsockname())})
    assert sweep.outcome == "pass"
    assert "outside the run" in sweep.notes()[-1]


@pytest.mark.slow
def test_the_flag_under_torchrun(tmp_path):
    script(tmp_path, "signal.signal(signal.SIGTERM, signal.SIG_IGN)" + ONE_STEP)
    options = ["--clock", "virtual", "--time-limit", "1h", "--json", "--fault", json.dumps(fault("hang"))]
    done = faultlab(
        "run", *options, "--", "torchrun", "--standalone", "--nproc-per-node=2", "program.py", cwd=tmp_path
    )
    result = json.loads(done.stdout)
    assert "1800000ms" in result["ranks"][0]["error"]["message"]
    assert result["ranks"][1]["signal"] == "SIGKILL"
    assert result["clock"] == {"skipped": pytest.approx(1830, abs=60), "reasons": []}


def test_os_times_and_sysinfo_are_shifted_and_the_files_of_proc_are_not(lab):
    def clocks():
        def read():
            ctypes.CDLL(None).sysinfo(info := (ctypes.c_long * 16)())  # Its first field is the uptime.
            uptime = float(Path("/proc/uptime").read_text().split()[0])
            return os.times().elapsed, info[0], os.times().user, uptime

        before = read()
        time.sleep(1000)
        return [after - earlier > 900 for earlier, after in zip(before, read(), strict=True)]

    run = lab.run(clocks, ranks=1, clock="virtual", time_limit="1h")
    assert run.ranks[0].values["result"] == [True, True, False, False]


def test_the_thread_of_an_abort_does_not_hold_up_the_clock(lab, tmp_path):
    body = """
        import faultlab
        from faultlab import recovery
        dist.init_process_group("gloo")
        from faultlab.recovery import gloo
        sweeps, waiters = [], gloo.waiters
        gloo.waiters = lambda: sweeps.append(1) or waiters()
        recovery.abort()
        time.sleep(600)
        faultlab.record("sweeps", len(sweeps))
        dist.destroy_process_group()
    """
    run = lab.run(run=script(tmp_path, body), ranks=1, time_limit="1h", clock="virtual", sandbox=True)
    assert run.ranks[0].values["sweeps"] < 2400  # On time, it would look 24,000 times.
