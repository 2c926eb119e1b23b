"""Shortening a job. Its runs are scripted, apart from those of the last test."""

import math
import textwrap

import pytest

from faultlab.audit import shortening
from faultlab.audit.job import AuditedJob
from faultlab.audit.option_roles import Role, role_of
from faultlab.findings import Untested
from faultlab.scenario import build
from tests.audit.scripted_job import ScriptedJob


def shorten(job):
    result = shortening.shortened(job, job.run_without_faults(until=shortening.until_too_slow(job)))
    assert job.kept == [job.runs[0] if isinstance(result, Untested) else result]
    return result


def adopted(job):
    assert shorten(job).scenario.run == job.scenario.run
    return " ".join(job.scenario.run[1:])


def refusal(job):
    before, result = job.scenario, shorten(job)
    assert isinstance(result, Untested)
    assert job.scenario == before
    assert not job.notes
    return result.message


def job_with(options, keys=None, **behaviour):
    return type("Job", (ScriptedJob,), behaviour)(options, **keys or {})


@pytest.mark.parametrize(
    "options", [{"save_every": 2, "batch_size": 8}, {"save_every": 6, "steps": 12, "batch_size": 5}]
)
def test_a_job_that_saves_or_ends_in_time_is_left_alone(options):
    job = ScriptedJob(options)
    assert (adopted(job), len(job.runs), job.notes) == ("", 1, [])


def test_a_long_interval_is_seen_early_and_only_it_is_changed():
    job = ScriptedJob({"steps": 10_000, "warmup_steps": 200, "save_every": 500, "batch_size": 5})
    assert adopted(job) == "--save_every 2"
    assert [run.seconds < 5 for run in job.runs] == [True, True]
    (note,) = job.notes
    assert "about 13 min" in note
    assert "`--save_every 2` (was 500)" in note
    assert note.endswith(f"audit this command: {job.scenario.run[0]} --save_every 2")
    assert "no save at an epoch's end" in note


def test_a_job_that_saves_within_the_limit_but_slowly_is_shortened():
    assert adopted(ScriptedJob({"save_every": 30})) == "--save_every 2"


def test_a_longer_time_limit_keeps_the_jobs_own_values():
    assert adopted(job_with({"save_every": 10}, time_limit_s=300.0)) == ""


@pytest.mark.parametrize(
    ("samples", "words"),
    [
        (60, "--save_every 3 --keep_last 2"),
        (90, "--save_every 3 --keep_last 2"),
        (16, "--save_every 1 --keep_last 2"),
    ],
)
def test_the_saves_reach_an_epochs_end_the_second_epoch_and_a_rotation(samples, words):
    job = job_with({"save_every": 500, "keep_last": 10, "batch_size": 5}, samples=samples)
    assert adopted(job) == words
    assert "at an epoch's end" in job.notes[0]
    assert "past a rotation" in job.notes[0]
    assert "no save" not in job.notes[0]


def test_a_job_that_saves_at_each_epochs_end_gets_shorter_epochs():
    job = job_with(
        {"epochs": 90, "steps_per_epoch": 0, "batch_size": 5},
        samples=100_000,
        epoch_steps=lambda job: job.args["steps_per_epoch"] or 10_000,
        saves_after=lambda job, step: step % job.epoch_steps() == 0,
    )
    assert adopted(job) == "--steps_per_epoch 4"


def test_an_epoch_that_cannot_be_shortened_is_refused_with_its_size():
    job = job_with(
        {"epochs": 90, "batch_size": 256, "arch": "resnet18"},
        samples=1_281_167,
        step_s=lambda job: 1 + job.args["batch_size"] / 50,
        saves_after=lambda job, step: step % job.epoch_steps() == 0,
    )
    assert "An epoch has 1,281,167 samples" in refusal(job)


def test_a_name_that_misleads_is_not_adopted():
    job = job_with(
        {"save_plot_every": 100, "ckpt_freq": 500},
        saves_after=lambda job, step: step % job.args["ckpt_freq"] == 0,
    )
    assert adopted(job) == "--ckpt_freq 2"


def test_a_name_that_says_nothing_is_proved_by_a_trial():
    job = job_with({"k": 500, "seed": 100}, saves_after=lambda job, step: step % job.args["k"] == 0)
    assert adopted(job) == "--k 2"


def test_a_wrong_forecast_does_not_refuse_the_job_or_hide_its_saves():
    job = job_with({"steps": 10**6}, saves_after=lambda job, step: step % 10 == 0 or step == job.length())
    assert (adopted(job), job.notes) == ("", [])


def test_fewer_steps_come_with_a_shorter_warm_up():
    job = job_with({"steps": 900, "warmup_steps": 100}, saves_after=lambda job, step: step == job.length())
    job.time_limit_s = 20.0
    assert adopted(job) == "--steps 8 --warmup_steps 2"
    assert "saves only at its end" in job.notes[0]


def test_a_job_is_not_shortened_until_it_saves_nothing():
    job = job_with({"steps": 5000}, saves_after=lambda job, step: step % 1000 == 0, time_limit_s=20.0)
    assert refusal(job).endswith(f"not meant to save, audit this command: {job.scenario.run[0]} --steps 8")


@pytest.mark.parametrize("saves_at_end", [False, True])
def test_a_job_that_ends_before_its_interval_gets_a_shorter_one(saves_at_end):
    job = job_with(
        {"save_every": 1000, "steps": 12},
        saves_after=lambda job, step: step % job.args["save_every"] == 0 or (saves_at_end and step == 12),
    )
    assert adopted(job) == "--save_every 2"
    assert job.notes[0].startswith("the audit made the job save more often, as it ended after 12 steps")


def test_a_short_job_keeps_its_values_if_no_guess_makes_it_save():
    job = job_with({"save_plot_every": 100, "steps": 12}, saves_after=lambda job, step: False)
    assert (adopted(job), job.notes) == ("", [])


def test_a_job_that_saves_only_its_best_is_stopped_after_the_saves_that_it_has_made():
    job = job_with(
        {"eval_interval": 250, "steps": 5000},
        saves_after=lambda job, step: step in (2, 8) and step % job.args["eval_interval"] == 0,
        step_s=lambda job: 0.1,
    )
    assert adopted(job) == "--eval_interval 2"
    assert job.scenario.stop_after.saves == 2


def test_a_job_that_has_saved_in_a_trial_is_never_audited_as_one_that_saves_nothing():
    job = job_with(
        {"eval_interval": 250, "steps": 100},
        saves_after=lambda job, step: step == 2 and job.args["eval_interval"] == 2,
    )
    assert adopted(job) == "--eval_interval 2"


def test_what_came_before_each_save_still_does():
    options = {"save_every": 500, "sync_every": 10, "print_every": 7, "gc_every": 50, "grad_accum": 8}
    assert adopted(ScriptedJob(options)) == "--save_every 2 --sync_every 2 --grad_accum 2"


def test_an_evaluation_that_is_too_slow_for_each_save_keeps_its_interval():
    job = job_with(
        {"save_every": 500, "eval_every": 250},
        pause_after=lambda job, step: 99 * (step % job.args["eval_every"] == 0 < step),
    )
    assert adopted(job) == "--save_every 2"


def test_a_batch_size_that_the_job_rejects_is_not_adopted():
    job = job_with(
        {"save_every": 500, "batch_size": 64},
        error=lambda job: job.args["batch_size"] % 4 and "four views of each sample",
    )
    assert adopted(job) == "--batch_size 4 --save_every 2"


def test_a_batch_size_with_which_the_weights_diverge_is_not_adopted():
    job = job_with({"save_every": 2, "batch_size": 64}, diverges=lambda job: job.args["batch_size"] < 4)
    assert adopted(job) == "--batch_size 4"


def test_a_total_batch_size_stays_a_multiple_of_the_ranks_batches():
    job = ScriptedJob({"save_every": 2, "batch_size": 64, "global_batch_size": 512})
    assert adopted(job) == "--batch_size 2 --global_batch_size 4"


def test_a_job_that_runs_out_of_memory_gets_smaller_batches():
    job = job_with(
        {"save_every": 500, "batch_size": 64}, fits_in_memory=lambda job: job.args["batch_size"] < 9
    )
    assert adopted(job) == "--batch_size 2 --save_every 2"
    assert "did not fit in memory" in job.notes[0]


@pytest.mark.parametrize(
    "behaviour", [{"fits_in_memory": lambda job: False}, {"step_s": lambda job: math.inf}]
)
def test_a_model_that_is_too_large_is_refused_with_its_sizes(behaviour):
    job = job_with(
        {"save_every": 500, "batch_size": 64, "n_layer": 24, "seq_len": 2048, "lr": 0.1}, **behaviour
    )
    message = refusal(job)
    assert "`--n_layer` (24) and `--seq_len` (2048) look like its size" in message
    assert f"Start from this command: {job.scenario.run[0]} --batch_size 2" in message
    assert len(job.runs) == 2


def test_a_job_that_rejects_every_guess_is_refused_with_its_error():
    job = job_with({"save_every": 500}, error=lambda job: job.args["save_every"] < 100 and "too often")
    job.time_limit_s = 20.0
    assert "With `--save_every 2`, it failed (ValueError: too often)" in refusal(job)


def test_a_wrapper_that_drops_arguments_is_named():
    job = job_with({"save_every": 500}, passes_on_arguments=False, time_limit_s=20.0)
    assert "does not pass them on" in refusal(job)


@pytest.mark.parametrize("sandbox", [False, {"write": "/data/checkpoints"}, {"network": "all"}])
def test_nothing_is_tried_where_the_users_checkpoints_are_in_reach(sandbox):
    job = job_with({"save_every": 500, "keep_last": 5}, {"sandbox": sandbox}, time_limit_s=5.0)
    assert "`--save_every 2 --keep_last 2` may shorten it. That was not tried" in refusal(job)
    assert len(job.runs) == 1


def test_the_command_to_reuse_holds_no_secret():
    job = ScriptedJob({"save_every": 500}, run=["train.py", "--api_key", "q8Zr2LxV71mPw4Tk"])
    shorten(job)
    assert "--api_key" in job.notes[0]
    assert "q8Zr2LxV71mPw4Tk" not in job.notes[0]


@pytest.mark.parametrize(
    ("role", "names"),
    [
        (Role.SAVE_INTERVAL, "--save_steps --checkpoint.interval trainer.save_every --recovery-interval"),
        (Role.KEPT_SAVES, "--save_total_limit --checkpoint.keep-latest-k --checkpoint-hist"),
        (Role.STEPS, "--max_steps --training.steps --num-iterations"),
        (Role.EPOCHS, "--num_train_epochs --trainer.max_epochs"),
        (Role.BATCH_SIZE, "--per_device_train_batch_size --training.local-batch-size"),
        (Role.WARM_UP, "--lr_scheduler.warmup_steps --warmup-epochs"),
        (
            Role.UNRELATED,
            "--checkpoint.load-step --start-epoch --save_every_minutes --profiling.profile_freq",
        ),
    ],
)
def test_names_suggest_roles(role, names):
    options = [{"name": name, "parser": "argparse", "kind": "int", "value": 100} for name in names.split()]
    assert [role_of(option) for option in options] == [role] * len(options)


TRAINER = """
    import argparse, os, time, torch, torch.distributed as dist
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=10**9)
    parser.add_argument("--save-every", type=int, default=10**8)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    for step in range(1, args.steps + 1):
        dist.all_reduce(weights := torch.rand(300, 300) @ torch.rand(300, 300))
        if step % args.save_every == 0 and dist.get_rank() == 0:
            torch.save(weights[0].clone(), f"{step}.pt")
"""


@pytest.mark.slow
def test_a_real_job_is_cut_short_and_later_runs_get_its_new_interval(tmp_path):
    (home := tmp_path / "a" / "b" / "home").mkdir(parents=True)
    (home / "train.py").write_text(textwrap.dedent(TRAINER))
    (scenario,) = build({"run": "train.py", "cwd": str(home)}, here=home)
    job = AuditedJob(scenario, out=tmp_path / "runs", seed=0)
    job.begin_audit(tmp_path / "runs", ["stall"])
    job.profile(1)
    job.finish()
    assert job.blocker is None
    assert len(job.learned.training.saves) >= 3
    assert job.scenario.run[-2:] == job.learned.run.scenario.run[-2:] == ("--save-every", "2")
    assert [path.name for path in home.iterdir()] == ["train.py"]
