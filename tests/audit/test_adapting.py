"""Deciding whether a job needs simulated GPUs, with as few runs as possible. The runs are scripted."""

import pytest

from faultlab.audit import adapting
from faultlab.checks import judge
from faultlab.history.model import History
from faultlab.runner.result import Run
from tests.audit.scripted_job import ScriptedJob
from tests.history.builder import Story

EITHER = 'init_process_group("nccl" if cuda else "gloo")'
OPTIONS = [{"name": "--steps", "parser": "argparse", "kind": "int", "value": 4}]


def trains(story, until):
    story.init()
    story.collective()
    for rank in story.world:
        story.call(rank, "step")


def trains_over_nccl(story, until):
    trains(story, until)
    return "nccl"


def lacks_a_gpu(story, until):
    for rank in story.world:
        story.crash(rank, "AssertionError", "Torch not compiled with CUDA enabled")


def works_alone_for(seconds, then=None):
    def behave(story, until):
        story.emit("options", 0, options=OPTIONS)
        for _ in range(seconds):
            story.sleep(1)
            if until(story.launch(finished=False), story.now):
                story.events[0]["time_limit"] = story.now
                return story.stuck(early=False)
        return then and then(story, until)

    return behave


class Job(ScriptedJob):
    def __init__(self, folder, source, without, with_gpus, *args):
        (folder / "train.py").write_text(source)
        super().__init__({}, run=[str(folder / "train.py"), *args], cwd=str(folder))
        self._behaviours = {None: without, "simulated": with_gpus}

    def run_without_faults(self, *, until=None, **keys):
        scenario, story = self.scenario.replace(**keys), Story(init=False)
        backend = self._behaviours[scenario.gpus](story, until)
        history = History([story.launch()])
        history.launches[0].ranks[0].simulates_nccl = backend == "nccl"
        judgement = judge(scenario.replace(stop_after=None), history)
        run = Run(scenario, judgement.verdict, judgement.reasons, story.now, 0, None, history, judgement)
        self.runs.append(run)
        self.kept.append(run)
        return run


@pytest.fixture
def audited(tmp_path, monkeypatch):
    """Return whether each run had GPUs, and whether the job has adopted them."""
    monkeypatch.setattr("faultlab.runner.machine.may_have_gpus", lambda: False)

    def first_run(*script):
        job = Job(tmp_path, *script)
        run = adapting.first_run(job)
        assert job.kept == [run]
        assert run.scenario.gpus == job.scenario.gpus
        assert not run.findings
        assert sum(run.seconds for run in job.runs if run not in job.kept) < 10
        return [bool(run.scenario.gpus) for run in job.runs], bool(job.scenario.gpus)

    return first_run


def test_a_job_that_names_only_nccl_is_never_run_without_gpus(audited):
    assert audited('init_process_group("nccl")', lacks_a_gpu, trains_over_nccl) == ([True], True)
    assert audited(EITHER, lacks_a_gpu, trains_over_nccl, "--backend", "nccl") == ([True], True)


def test_a_mention_of_nccl_does_not_decide(audited):
    assert audited("# not for nccl", trains, trains) == ([True, False], False)


def test_a_job_that_also_runs_on_the_cpu_stays_there(audited):
    assert audited(EITHER, trains, trains_over_nccl) == ([False], False)


def test_a_job_that_fails_without_gpus_gets_them(audited):
    assert audited(EITHER, lacks_a_gpu, trains_over_nccl) == ([False, True], True)


def test_ranks_that_stay_apart_are_not_waited_for(audited):
    assert audited("if cuda: join()", works_alone_for(60), trains_over_nccl) == ([False, True], True)


def test_ranks_that_are_only_slow_to_meet_get_their_whole_run(audited):
    late = works_alone_for(8, then=trains)
    assert audited("model.to(cuda_or_cpu)", late, trains) == ([False, True, False], False)
    assert audited("prepare()", late, trains) == ([False], False)


@pytest.mark.parametrize(("message", "gpus"), [("no CUDA device 0", "simulated"), ("no data", None)])
def test_the_error_behind_the_jobs_own_check_for_gpus_is_the_one_reported(tmp_path, message, gpus):
    def raises(text):
        return lambda story, until: [story.crash(rank, "ValueError", text) for rank in story.world]

    run = adapting.first_run(Job(tmp_path, "", raises(message), raises("no such model")))
    assert run.scenario.gpus == gpus
