import os
import pickle
import pickletools
import re
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from faultlab import recovery
from faultlab.c10d import census, recorder
from faultlab.recovery import aborting
from tests.recovery.ranks import passes, run, store_is_released, until

TIMEOUT_S = 0.3


def watchdog(job, **options):
    return recovery.Watchdog(**{"timeout": TIMEOUT_S, "dump": job.folder / "dumps/rank_{rank}", **options})


def watching(job):
    """Waits until every rank's watchdog listens, however slow this machine is."""
    store = dist.group.WORLD.get_group_store()
    until(lambda: store.add("faultlab/watchdog/0/watching", 0) == job.size)


def dumps(folder):
    return sorted(path.name for path in folder.glob("dumps/*"))


def waited_s(ended):
    return float(re.search(r"waited ([\d.]+) s for the dump", ended.output)[1])


def before_dump(action):
    write_dump = recorder.write_dump
    recorder.write_dump = lambda path: action() or write_dump(path)


def last_rank_sticks(job, store, slow_rank=None):
    if torch.__version__ < "2.13":  # older releases, 2.9 for one, record nothing unless they are asked to
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")
    job.init(store)
    gone = dist.new_group()
    dist.barrier(gone)
    dist.destroy_process_group(gone)
    dist.broadcast(torch.ones(1), src=0)
    if job.rank == slow_rank:
        before_dump(lambda: time.sleep(1.5))
    with watchdog(job):
        watching(job)
        if job.rank == job.size - 1:
            threading.Event().wait()
        dist.all_reduce(torch.ones(1))


@pytest.mark.parametrize("store", ["tcp", "file"])
def test_every_rank_dumps_and_exits_also_the_stuck_one(tmp_path, store):
    first, stuck = run(last_rank_sticks, tmp_path, store)
    assert (first.exit, stuck.exit) == (1, 1)
    assert "all_reduce #2 of the default group has been pending" in first.output
    assert "the watchdog of rank 0 asked" in stuck.output
    assert "not clean" not in first.output + stuck.output
    assert waited_s(first) < 30, "it does not sit out dump_wait"
    assert dumps(tmp_path) == ["rank_0", "rank_1"]
    assert store_is_released(tmp_path)
    whole = (tmp_path / "dumps/rank_0").read_bytes()
    assert list(pickletools.genops(whole))[-1][0].name == "STOP"
    assert [entry["state"] for entry in pickle.loads(whole)["entries"]] == ["completed", "scheduled"]


def analyse(job, folder):
    from torch.distributed.flight_recorder.fr_trace import main

    main([str(folder)])


def test_torchfrtrace_names_the_missing_rank_after_its_slow_dump(tmp_path):
    if torch.__version__ < "2.13":
        pytest.importorskip("torch.distributed.flight_recorder")
    ended = run(last_rank_sticks, tmp_path, "tcp", 2, ranks=3)
    assert waited_s(ended[2]) >= 1.5
    (analysis,) = passes(analyse, tmp_path, tmp_path / "dumps", ranks=1)
    assert re.search(r"missing ranks: \{2\}", analysis.output, re.IGNORECASE), analysis.output


def block_alone(job, hang, options):
    job.init()
    if job.rank == 1:
        return job.outlive_first_rank()
    if hang:
        before_dump(threading.Event().wait)
    with watchdog(job, **options):
        return dist.recv(torch.ones(1))


def test_a_blocked_recv_is_noticed_and_a_hung_dump_is_given_up(tmp_path):
    ended, _ = run(block_alone, tmp_path, True, {"dump_wait": timedelta(seconds=0.3)})
    assert ended.exit == 1
    if torch.__version__ < "2.16":
        assert "such as a recv, has been blocked" in ended.output
    else:  # the recorder holds it
        assert "recv 0<-? #0 of the default group has been pending" in ended.output
    assert "gave up" in ended.output
    assert waited_s(ended) >= 0.3
    assert dumps(tmp_path) == []


def test_an_unwritable_path_is_reported_early_and_does_not_stop_the_exit(tmp_path):
    (tmp_path / "dumps").touch()
    ended, _ = run(block_alone, tmp_path, False, {})
    assert ended.exit == 1
    assert f"will not be able to write its dump to {tmp_path}/dumps/rank_0" in ended.output
    assert f"cannot write {tmp_path}/dumps/rank_0" in ended.output


def test_a_recorder_that_is_off_is_pointed_out(tmp_path):
    first, _ = run(last_rank_sticks, tmp_path, "file", env={"TORCH_FR_BUFFER_SIZE": "0"})
    assert first.exit == 1
    assert "whole but empty" in first.output


def abort_then_go_on(job):
    job.init("tcp")
    with watchdog(job, then="abort") as dog:
        watching(job)
        if job.rank == 0:
            with pytest.raises(RuntimeError, match=f"{aborting.ABORT_MARK}|Connection"):
                dist.barrier()
        until(lambda: dog.fired)
    assert dumps(job.folder) == ["rank_0", "rank_1"]
    group = dist.new_group()
    with watchdog(job, timeout=20) as second:
        until(lambda: dist.group.WORLD.get_group_store().check([f"faultlab/watchdog/1/watching/{job.rank}"]))
        dist.barrier(group)
    assert second.fired is None, "the first one's request is not for it"
    job.meet()


def test_it_can_abort_instead_and_a_later_watchdog_starts_afresh(tmp_path):
    passes(abort_then_go_on, tmp_path)


def fail_then_stick(job):
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")
    job.init()
    failing = dist.new_group()
    job.meet()
    if job.rank == 1:
        return job.outlive_first_rank()
    failing.set_timeout(timedelta(seconds=0.05))
    with pytest.raises(RuntimeError):
        dist.all_reduce(torch.ones(1), group=failing)
    with watchdog(job, then="abort") as dog:
        time.sleep(3 * TIMEOUT_S)
        assert dog.fired is None, dog.fired
        with pytest.raises(RuntimeError):
            dist.broadcast(torch.ones(1), src=1)
    assert dog.fired.startswith("broadcast #1 of the default group has been pending"), dog.fired
    return None


def test_an_operation_that_failed_is_not_pending(tmp_path):
    passes(fail_then_stick, tmp_path)


def stay_quiet(job):
    with watchdog(job) as dog:
        job.init()
        watching(job)
        work = dist.all_reduce(torch.ones(1), async_op=True)
        time.sleep(2 * TIMEOUT_S)  # long between operations is not long in one
        work.wait()
        del work
        dist.destroy_process_group()
        until(lambda: not census.native_threads())
    assert dog.fired is None
    assert threading.active_count() == 1


def test_it_stays_quiet_and_pins_nothing(tmp_path):
    passes(stay_quiet, tmp_path, ranks=1)
    assert dumps(tmp_path) == []
    assert store_is_released(tmp_path)


@pytest.mark.parametrize(
    "bad", [{"timeout": 0}, {"timeout": "1s"}, {"dump_wait": float("nan")}, {"dump": None}, {"then": "kill"}]
)
def test_bad_arguments_are_refused(bad):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(bad))} must be"):
        recovery.Watchdog(**{"timeout": 1, "dump": "dump", **bad})


def test_the_public_names():
    assert recovery.__all__ == ["Watchdog", "abort", "forced_exit"]


JOB = """
import os, sys, time, torch, torch.distributed as dist
from faultlab import recovery

assert not {"pytest", "pydantic"} & set(sys.modules)
dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=int(os.environ["RANK"]), world_size=2)
with recovery.Watchdog(timeout=1, dump="dumps/rank_{rank}"):
    if dist.get_rank() == 1:
        time.sleep(600)
    dist.all_reduce(torch.ones(1))
"""


@pytest.mark.slow
def test_in_a_plain_torchrun_job(tmp_path, monkeypatch):
    def call(*command):
        tool = Path(sys.executable).with_name(command[0])
        return subprocess.run([tool, *command[1:]], cwd=tmp_path, capture_output=True, text=True, timeout=120)

    (tmp_path / "job.py").write_text(JOB)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # Stores in files, as a TCPStore of torchrun's would listen on every interface.
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    rendezvous = [
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={tmp_path}/rendezvous",
    ]
    job = call("torchrun", "--nproc-per-node=2", "--local-addr=127.0.0.1", *rendezvous, "job.py")
    assert job.returncode == 1
    assert dumps(tmp_path) == ["rank_0", "rank_1"], job.stderr
    if torch.__version__ < "2.10":
        pytest.skip("the dumps are there, but this release's torchfrtrace lacks its own module")
    analysis = call("torchfrtrace", "dumps")
    assert re.search(r"missing ranks: \{1\}", analysis.stdout + analysis.stderr, re.IGNORECASE)
