"""Slurm's commands and variables, and what `preempt` finds when it signals a job as a scheduler does."""

import os
import shutil

import pytest

import faultlab
from faultlab.adapters import slurm
from faultlab.harness.cluster.commands import Commands
from faultlab.scenario import load
from tests.audit.conftest import JOB
from tests.cluster.conftest import TORCHRUN, blamed, found
from tests.support import results

PORT = {"MASTER_PORT": "${port}"}
BATCH = """#!/bin/bash
#SBATCH -N 2 --ntasks-per-node=1  # a comment
#SBATCH --signal={signal}@90
export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
{body}
"""


def of_the_job(experiment):
    return experiment.faults[0].target == "job"


def test_directives_end_at_the_first_command():
    options = slurm.directives(BATCH.format(signal="B:10", body="#SBATCH --nodes=9"))
    assert options == {"nodes": "2", "ntasks-per-node": "1", "signal": "B:10@90"}
    assert slurm.warning_of(options) == "SIGUSR1"


def test_sruns_options_are_told_from_its_command():
    options, command = slurm.parse(["-l", "--exclusive", "-N1", "--mpi", "none", "python", "-n", "3"])
    assert (options["nodes"], command) == ("1", ["python", "-n", "3"])


@pytest.mark.parametrize(
    ("option", "second", "status"), [("", "exit 7", 7), ("--kill-on-bad-exit=1", "sleep 1000", 137)]
)
def test_a_task_may_fail_before_the_next_has_started(lab, tmp_path, monkeypatch, option, second, status):
    def init(self, context, server, start, later, original=Commands.__init__):
        def start_slowly(child, *args):
            start(child, *args)
            assert child.name != "task 0.0" or context.tree.loop.run_until(lambda: child.ended, 60)

        original(self, context, server, start_slowly, later)

    monkeypatch.setattr(Commands, "__init__", init)
    line = f"srun {option} bash -c '[ $SLURM_PROCID = 0 ] && exit 1; {second}'"
    (tmp_path / "job.sbatch").write_text(BATCH.format(signal="TERM", body=line))
    run = lab.run(command=f"sbatch {tmp_path}/job.sbatch", check=False)
    assert f"batch script exited {status} " in run.findings[0].message


def slurms_variables():
    return [
        os.environ[f"SLURM_{name}"] for name in ("PROCID", "LOCALID", "NODEID", "NTASKS", "JOB_NUM_NODES")
    ]


def test_ranks_get_slurms_variables(lab):
    run = lab.run(slurms_variables, ranks=3, nodes=2, scheduler="slurm")
    assert ["".join(values) for values in results(run)] == ["00032", "11032", "20132"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("python job.py spawn", "ranks = torch.multiprocessing.spawn(main, (2,), nprocs=2, join=False)"),
        ("python job.py spawn forwards", None),
        (f"{TORCHRUN} job.py", None),
    ],
)
def test_a_handler_must_get_the_signal(audited, home, command, line):
    audit = audited("preempt", of_the_job, command=command, env=PORT)
    assert found(audit) == (["failure signal-never-arrives"] if line else [])
    assert not line or blamed(audit, home) == line
    for bug in audit.bugs:
        assert faultlab.run(*load(bug.reproducer), check=False, out=home.parent / "replays").verdict == "fail"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "is_lost"),
    [
        ("JOB\nexit $?", True),
        ("exec JOB", False),
        ("JOB &\ntrap 'kill $!; wait $!; exit 143' TERM\nwait $!", False),
        ("JOB &\ntrap 'exit 143' TERM\nwait $!", True),
    ],
)
def test_a_shell_script_must_pass_it_on(audited, home, script, is_lost):
    shutil.copy(JOB, home)  # It has no optimizer, and so starts sooner.
    (home / "run.sh").write_text(script.replace("JOB", "torchrun --nproc-per-node 2 --master-port $1 job.py"))
    audit = audited("preempt", of_the_job, command="bash run.sh ${port}")
    assert found(audit) == (["failure signal-never-arrives"] if is_lost else [])
    assert not is_lost or blamed(audit, home).startswith("torchrun")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"run": "job.py usr1 typo"}, ["failure broken-handler", "warning no-sigterm-handler"]),
        (
            {"command": f"{TORCHRUN} job.py usr1"},
            ["failure signal-never-arrives", "warning no-sigterm-handler"],
        ),
        ({"command": f"{TORCHRUN} job.py usr1 only-saves"}, ["warning no-sigterm-handler"]),
        ({"run": "job.py usr1", "scheduler": "slurm"}, []),
        ({"run": "job.py exits-0", "scheduler": "kubernetes"}, ["warning exit-0-after-saving"]),
        ({"run": "job.py exits-0", "scheduler": "slurm"}, []),
    ],
)
def test_signals_and_statuses(audited, keys, expected):
    assert found(audited("preempt", **keys)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signal", "body", "expected"),
    [
        ("USR1", "srun python job.py usr1 requeues", []),
        ("B:USR1", "srun python job.py usr1", ["failure signal-never-arrives"]),
    ],
)
def test_a_batch_script_runs_unedited(audited, home, signal, body, expected):
    (home / "job.sbatch").write_text(BATCH.format(signal=signal, body=body))
    assert found(audited("preempt", command="sbatch job.sbatch", env=PORT)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("option", ["", "--kill-on-bad-exit=1"])
def test_srun_waits_for_a_hung_task_unless_it_is_told_not_to(audited, home, option):
    line = f"srun {option} python job.py"
    (home / "job.sbatch").write_text(BATCH.format(signal="TERM", body=line))
    audit = audited("stall", command="sbatch job.sbatch", env=PORT)
    assert found(audit) == ([] if option else ["failure never-ends"])
    for bug in audit.bugs:
        assert "--kill-on-bad-exit=1" in bug.symptom.hint
        assert blamed(audit, home) == line


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "srun python job.py",
        "srun bash -c 'torchrun --nnodes $SLURM_NNODES --node-rank $SLURM_NODEID --master-port $PORT job.py'",
    ],
)
def test_a_batch_script_with_one_rank_on_each_node_is_resized(audited, home, line):
    (home / "job.sbatch").write_text(BATCH.format(signal="TERM", body=line))
    audit = audited("resize", command="sbatch job.sbatch", env=PORT | {"PORT": "${port.agent}"})
    assert found(audit) == []
    assert audit.answers()[0].detail == "2 points"


LIGHTNING = """
import time, lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, _):
        # Its handler issues collectives, so the signal must not find a rank in the middle of another.
        time.sleep(10 * (self.global_step == 5))
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

lightning.seed_everything(0)
trainer = lightning.Trainer(
    accelerator="cpu", devices=1, num_nodes=2, strategy="ddp", max_epochs=3, logger=False,
    enable_checkpointing=False, enable_progress_bar=False,
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(16, 4), 2))
"""
SUBMITIT = """
import time, submitit, torch, torch.distributed as dist

class Job:
    done = 0

    def __call__(self):
        submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
        dist.init_process_group("gloo")
        print("began after", self.done)
        while self.done < 6:
            time.sleep(10 * (self.done == 5))
            dist.all_reduce(torch.ones(1))
            self.done += 1
        dist.destroy_process_group()

    def checkpoint(self):
        return submitit.helpers.DelayedSubmission(self)

executor = submitit.AutoExecutor("logs", cluster="slurm")
executor.update_parameters(nodes=2, tasks_per_node=1, timeout_min=60)
executor.submit(Job())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "source", "command", "point", "signal"),
    [
        ("lightning", LIGHTNING, "sbatch job.sbatch", "step", "SIGUSR1"),
        ("submitit", SUBMITIT, "python train.py", "all_reduce", "SIGUSR2"),
    ],
    ids=["lightning", "submitit"],
)
def test_a_librarys_requeue(lab, home, library, source, command, point, signal):
    pytest.importorskip(library)
    (home / "train.py").write_text(source)
    (home / "job.sbatch").write_text(BATCH.format(signal="USR1", body="srun python train.py"))
    warning = {"do": "preempt", "rank": 1, "at": point, "nth": 5, "signal": signal, "later": 5}
    keys = {"scheduler": "slurm", "cwd": str(home), "sandbox": True, "clock": "virtual", "time_limit": 600}
    run = lab.run(command=command, faults=[warning], then=[{}], check=False, **keys)
    assert len(run.history.launches) == 2, run.reasons
    first, second = run.history.launches
    assert first.requeued
    assert [rank.exit for rank in run.ranks] == [0, 0]
    redone, whole = (
        sum(call.op == point for call in second.ranks[0].calls),
        {"step": 12, "all_reduce": 6}[point],
    )
    assert 0 < redone < whole
