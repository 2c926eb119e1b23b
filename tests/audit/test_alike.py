"""Which places of a job are one point, and which are not."""

import textwrap
from dataclasses import replace

import pytest

from faultlab.audit import questions, symptoms
from faultlab.audit.profile import FAULT_FREE, Profile
from faultlab.findings import Finding, Judgement
from faultlab.history.model import History
from faultlab.runner.case import judged
from faultlab.scenario import Scenario
from faultlab.search.experiments import Priority
from tests.checks.training import TrainingStory
from tests.history.builder import WORLD, Story

LIBRARY = "reduce()\nreduce()\ntry:\n    reduce()\nexcept Exception:\n    pass\n"


@pytest.fixture
def required(tmp_path, monkeypatch):
    """Return the required experiments of a question, for a loop whose body has this source.

    Each line with `reduce(` makes an all_reduce. It may name a group, a timeout, or lines of `LIBRARY`.
    """
    file, library = tmp_path / "train.py", tmp_path / "site-packages/fabric.py"
    library.parent.mkdir()
    library.write_text(LIBRARY)
    monkeypatch.setattr("tests.history.builder.site", lambda line: [str(file), line])

    def plan(question, body):
        file.write_text(body := textwrap.dedent(body).lstrip("\n"))
        story = Story(2)
        other = story.new_group(story.world, line=1000)
        for _ in range(4):
            for line, text in enumerate(body.splitlines(), 1):
                if "reduce(" in text:
                    keys = {"timeout": 9e8, "asked": 9e8} if "timeout" in text else {}
                    keys["library_callers"] = [[str(library), int(n)] for n in text if n.isdigit()]
                    story.collective(line=line, group=other if "group" in text else WORLD, **keys)
        run = judged(Scenario(run=[str(file)]), story.history(), tmp_path, 0, 0)
        planned = questions.module_of(question).plan(Profile({FAULT_FREE: run}, ()))
        return [each for each in planned if each.is_required and each.faults[0].at == "all_reduce"]

    return plan


def lines(experiments, action):
    return {int(each.target.site.partition(":")[2]) for each in experiments if each.faults[0].do == action}


def guarded(handler):
    return f"reduce()\ntry:\n    reduce()\n    reduce()\n{handler}\n"


@pytest.mark.parametrize("question", ["crash", "stall"])
def test_the_runs_do_not_grow_with_the_layers(required, question):
    assert len(required(question, "reduce()\n" * 30)) == len(required(question, "reduce()\n"))


@pytest.mark.parametrize(
    ("handler", "expected"),
    [
        ("except RuntimeError:\n    pass", {1, 3}),
        ("except TheirError:\n    pass", {1, 3}),
        ("except RuntimeError:\n    if fatal:\n        raise", {1, 3}),
        ("except RuntimeError:\n    log()\n    raise", {3}),
        ("finally:\n    close()", {3}),
        ("except KeyError:\n    pass", {1}),
    ],
    ids=["swallows", "unknown class", "may swallow", "raises again", "finally", "cannot catch"],
)
def test_each_set_of_handlers_gets_an_error(required, handler, expected):
    assert lines(required("crash", guarded(handler)), "raise") == expected


def test_handlers_side_by_side_each_get_an_error(required):
    body = "try:\n    reduce()\nfinally:\n    close()\nwith timer():\n    reduce()\n"
    assert lines(required("crash", body), "raise") == {2, 6}


def test_a_call_in_an_except_is_outside_its_try(required):
    body = "try:\n    reduce()\nexcept Exception:\n    reduce()\n"
    assert lines(required("crash", body), "raise") == {2, 4}


def test_lines_that_call_a_library_are_one_point_unless_it_has_a_handler(required):
    assert lines(required("crash", "reduce(1)\nreduce(2)\nreduce()\nreduce(1, 4)\n"), "raise") == {1, 4}


def test_each_timeout_gets_a_hang(required):
    assert lines(required("stall", "reduce()\nreduce()\nreduce(timeout)\n"), "hang") == {1, 3}


def test_each_group_gets_a_hang(required):
    assert lines(required("stall", "reduce()\nreduce()\nreduce(group)\nreduce(group)\n"), "hang") == {1, 3}


def test_survivors_are_left_in_each_handler(required):
    assert lines(required("crash", guarded("except RuntimeError:\n    pass")), "kill") == {1, 3}


def test_holds_after_many_collectives_share_a_run(required):
    (experiment,) = required("race", "reduce()\n" * 30)
    assert len(set(experiment.faults)) == 30


SHARDED = """\
import glob, os, sys, torch, torch.distributed as dist
names, marker = ["abcdefghijklmnop"[n] + ".pt" for n in range(int(sys.argv[1]))], sys.argv[2]
dist.init_process_group("gloo")
found = sorted(glob.glob(f"out/*/{marker}"))
first = int(found[-1].split("/")[1]) if found else 0
state = [torch.load(f"out/{first}/{name}") if found else torch.zeros(2) for name in names]
for step in range(first + 1, 4):
    dist.all_reduce(gradient := sum(state).cos())
    state = [each + gradient for each in state]
    if dist.get_rank() == 0:
        os.makedirs(f"out/{step}", exist_ok=True)
        for name, each in zip(names, state):
            torch.save(each, f"out/{step}/{name}")
        open(f"out/{step}/done", "w").close()
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_few_files_of_a_sound_save_stand_for_all(audited, home):
    (home / "job.py").write_text(SHARDED)
    audit = audited("16 done", "resume")
    in_writes = [trial for trial in audit.trials if trial.experiment.faults[0].at.endswith(".pt")]
    assert (audit.outcome, 0 < len(in_writes) <= 5) == ("pass", True)


@pytest.mark.slow
def test_a_file_that_is_taken_for_the_whole_save_is_found(audited, home):
    (home / "job.py").write_text(SHARDED)
    assert [bug.symptom.findings[0].code for bug in audited("16 h.pt", "resume").bugs] == ["torn-checkpoint"]


@pytest.mark.parametrize(("folder", "points"), [("project", 3), ("site-packages/trainer", 1)])
def test_the_writes_of_a_job_that_is_all_library_are_one_point(tmp_path, monkeypatch, folder, points):
    (file := tmp_path / folder / "train.py").parent.mkdir(parents=True)
    file.write_text("save()\n" * 3)
    monkeypatch.setattr("tests.history.builder.site", lambda line: [str(file), line])
    story = TrainingStory()
    for step in (1, 2, 3):
        story.step(step)
        for line in (1, 2, 3):
            call = story.done(0, f"write:ckpt-{step}/{'abc'[line - 1]}.pt", mode="truncate", line=line)
            story.emit("file_closed", 0, call=call.n, size=100)
            content = {"format": "tensors", "tensors": {"w": f"float32[1] {step}"}, "numbers": {}}
            story.emit("file_content", 0, call=call.n, non_finite={}, **content)
    run = judged(Scenario(run=[str(file)]), story.history(), tmp_path, 0, 0)
    planned = questions.module_of("disk").plan(Profile({FAULT_FREE: run}, ()))
    assert sum(each.is_required for each in planned) == points


def test_a_fault_at_a_folder_that_a_peer_may_make_first_need_not_fire(tmp_path):
    story = TrainingStory()
    story.done(0, "mkdir:out")
    story.train()
    profile = Profile({FAULT_FREE: judged(Scenario(run="train.py"), story.history(), tmp_path, 0, 0)}, ())
    hangs = {visit.call.op: visit.experiment(Priority.EVERY_POINT, {}, do="hang") for visit in profile.visits}
    assert [op for op, hang in hangs.items() if hang.may_not_fire] == ["mkdir:out"]


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("reduce()\nif best:" + 99 * "\n" + "    torch.save(state, path)", "unreached-save"),
        ("torch.save(reduce(), log)", "no-saves"),
        ("reduce()", "no-saves"),
    ],
)
def test_a_save_that_no_run_has_reached_leaves_the_questions_on_files_open(tmp_path, monkeypatch, text, code):
    (tmp_path / "train.py").write_text(text)
    monkeypatch.setattr("tests.history.builder.site", lambda line: [str(tmp_path / "train.py"), line])
    story = Story()
    story.collective(line=1)
    run = judged(Scenario(run="train.py"), story.history(), tmp_path, 0, 0)
    assert Profile({FAULT_FREE: run}, ()).why_no_file_faults().code == code


@pytest.mark.parametrize(("thread", "points"), [(77, 1), (1000, 2)])
def test_a_plot_that_another_thread_draws_gets_no_full_disk(tmp_path, thread, points):
    story = TrainingStory()
    story.step(1)
    story.write("model.pt", weight="1")
    call = story.done(0, "write:loss.jpg", mode="truncate", line=77, thread=thread)
    story.emit("file_closed", 0, call=call.n, size=100)
    story.emit("file_content", 0, call=call.n, format="binary", tensors={}, numbers={}, non_finite={})
    run = judged(Scenario(run="train.py"), story.history(), tmp_path, 0, 0)
    assert len(list(questions.module_of("disk").plan(Profile({FAULT_FREE: run}, ())))) == points


def test_a_launcher_that_fails_on_the_checkpoint_before_it_starts_a_rank_fails_to_resume(tmp_path):
    usual = judged(Scenario(run="train.py"), TrainingStory().train().history(), tmp_path, 0, 0)
    killed = TrainingStory().train(last=3).killed().launch()
    history = History([killed, replace(killed, number=2, processes=[], calls=[])])
    failure = Finding("resume", 2, "the launcher failed", "torn-checkpoint")
    run = replace(usual, history=history, judgement=Judgement("fail", (failure,)))
    profile = Profile({FAULT_FREE: usual}, ("--resume",), resumes=True)
    assert [symptom.public_code for symptom in symptoms.bad_resume(profile, run)] == ["torn-checkpoint"]
