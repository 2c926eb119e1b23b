"""`torn-checkpoint` and `checkpoint-lost`, for many ways of saving, each killed at every file operation.

A way of saving is a function that lists a save's operations. The relaunch is given by what it reads, and by
the step from which it then goes on.
"""

import pytest

from faultlab.checks.printed_errors import printed_error
from tests.checks.judging import only
from tests.checks.training import KILL, TrainingStory, digest, judged

STEPS = 6
BACKGROUND = 77
LOAD_LINE = 9


def write(path, line, rank=0, form="tensors", thread=None):
    return {"op": f"write:{path}", "line": line, "p": rank, "form": form, "thread": thread}


def rename(path, to, line, rank=0, thread=None):
    return {"op": f"rename:{path}", "to": to, "line": line, "p": rank, "thread": thread}


def remove(path, line, rank=0):
    return {"op": f"remove:{path}", "line": line, "p": rank, "thread": None}


class Job(TrainingStory):
    def __init__(self, saves, number=1, ranks=2):
        super().__init__(number, ranks=ranks)
        self.saves = saves

    def do(self, step, op, p, thread, form=None, *, torn=False, **detail):
        mode = {"mode": "truncate"} if form else {}
        call = self.done(p, op, thread=thread or 1000 + p, **mode, **detail)
        if form and not torn:
            tensors = {"weight": f"float32[1] {digest(step)}"} if form == "tensors" else {}
            self.emit("file_closed", p, call=call.n, size=100)
            self.emit("file_content", p, call=call.n, format=form, tensors=tensors, numbers={}, non_finite={})
        return call

    def run(self, first=1, last=STEPS):
        for step in range(first, last + 1):
            self.step(step)
            for operation in self.saves(step):
                self.do(step, **operation)
        return self

    def kill(self, step, done, *, torn=False):
        """Run until `done` operations after `step` are over, and die before or inside the next one."""
        self.run(last=step - 1).step(step)
        operations = self.saves(step)
        for operation in operations[:done]:
            self.do(step, **operation)
        victim = operations[done]["p"] if done < len(operations) else 1
        if torn:
            self.fault(0, victim, call=self.do(step, **operations[done], torn=True))
        else:
            self.fault(0, victim, at=operations[done]["op"] if done < len(operations) else "step")
        self.faults = [KILL | {"rank": victim}]
        self.exit(victim, signal="SIGKILL")
        self.fail(*[self.block(p, "all_reduce") for p in self.world if p != victim])
        return self

    def read(self, *paths):
        for path in paths:
            for p in self.world:
                self.done(p, f"read:{path}", line=LOAD_LINE)
        return self

    def cannot_load(self):
        for p in self.world:
            self.crash(p, "RuntimeError", "no luck", line=LOAD_LINE)
        return self


def judge(saves, kill, reads=(), resumes_from=0, *, ranks=2, torn=False, resumes=True):
    """`resumes_from` is None for a relaunch that crashes as it loads."""
    relaunch = Job(saves, 2, ranks).read(*reads)
    relaunch.cannot_load() if resumes_from is None else relaunch.run(resumes_from + 1)
    return compare(Job(saves, ranks=ranks).kill(*kill, torn=torn), relaunch, resumes)


def compare(killed, relaunch, resumes=True):
    fault_free = [Job(killed.saves, ranks=len(killed.world)).run() for _ in range(2)]
    return judged(killed, relaunch, fault_free=fault_free, faults=killed.faults, resumes=resumes)


def blame(judgement):
    finding = only(judgement, "resume")
    return finding.code, finding.site and finding.site.line


def every_second(operations):
    return lambda step: operations(step) if step % 2 == 0 else []


@every_second
def in_place(_):
    return [write("last.pt", 20)]


@every_second
def atomic(_):
    return [write("next.pt", 20), rename("next.pt", "last.pt", 22)]


@every_second
def unlinks_first(step):
    return [write("next.pt", 20), *([remove("last.pt", 21)] if step > 2 else []), *atomic(step)[1:]]


@every_second
def rotates(step):
    return [write("next.pt", 20), *([rename("last.pt", "old.pt", 21)] if step > 2 else []), *atomic(step)[1:]]


@every_second
def shards(step):
    return [write(f"at-{step}/part-{rank}.pt", 20, rank) for rank in (0, 1)]


@every_second
def with_marker(step):
    return [*shards(step), write("next", 24, form="other"), rename("next", "latest", 25)]


@every_second
def marks_early(step):
    first, second, *marker = with_marker(step)
    return [first, *marker, second]


def with_best(saves):
    return lambda step: [
        *([write("b.pt", 40), rename("b.pt", "best.pt", 41)] if step % 2 else []),
        *saves(step),
    ]


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_a_save_in_place_is_one_bug_whether_the_job_crashes_or_starts_over(ranks):
    crashes, restarts = (
        judge(in_place, (4, 0), ["last.pt"], step, torn=True, ranks=ranks) for step in (None, 0)
    )
    assert (blame(crashes), blame(restarts)) == (("torn-checkpoint", 20), ("checkpoint-lost", 20))
    assert crashes.findings[0].signature == restarts.findings[0].signature
    assert "from step 2; the relaunch started over, and repeated 4 steps" in restarts.findings[0].message


def test_nothing_is_lost_before_the_first_save_is_whole():
    assert judge(in_place, (2, 0), ["last.pt"], torn=True).verdict == "pass"
    assert judge(atomic, (2, 1)).verdict == "pass"


@pytest.mark.parametrize(("done", "step"), [(0, 2), (1, 2), (2, 4)])
def test_an_atomic_save_passes_wherever_it_is_killed(done, step):
    assert judge(atomic, (4, done), ["last.pt"], step).verdict == "pass"


@pytest.mark.parametrize("resumes_from", [None, 0])
def test_a_removal_before_the_rename_is_blamed(resumes_from):
    judgement = judge(unlinks_first, (4, 2), resumes_from=resumes_from)
    assert blame(judgement) == ("checkpoint-lost", 21)
    assert judgement.findings[0].hint.startswith("Delete this removal")


def test_a_rename_to_a_backup_is_blamed_only_if_the_job_does_not_fall_back_on_that():
    assert judge(rotates, (4, 2), ["old.pt"], 2).verdict == "pass"
    judgement = judge(rotates, (4, 2))
    assert blame(judgement) == ("checkpoint-lost", 21)
    assert "Resume from old.pt" in judgement.findings[0].hint


@pytest.mark.parametrize("done", [1, 2, 3])
def test_a_save_is_not_whole_until_all_ranks_and_the_marker_are_done(done):
    assert judge(with_marker, (4, done), ["latest", "at-2/part-0.pt"], 2).verdict == "pass"


def test_a_whole_save_that_is_ignored_has_no_culprit_and_shows_the_save_and_the_load():
    finding = only(judge(with_marker, (4, 4), ["at-2/part-0.pt"], 2), "resume")
    assert (finding.code, finding.site, finding.culprits) == ("checkpoint-lost", None, ())
    assert finding.message.startswith("at-4/part-0.pt was saved whole after step 4, but")
    assert [(place.label, str(place.site)) for place in finding.places] == [
        ("the checkpoint was saved here", "train.py:20"),
        ("the checkpoint was loaded here", "train.py:9"),
    ]


def test_the_configuration_of_a_model_is_not_taken_for_the_marker_of_an_earlier_export():
    def model(folder, line):
        return [write(f"{folder}/config.json", line, form="other"), write(f"{folder}/model.pt", line + 1)]

    def saves(step):
        return model("export", 40) if step == 3 else model(f"at-{step}", 20) if step in (2, 6) else []

    relaunch = Job(saves, 2).read("at-6/config.json")
    for p in relaunch.world:
        relaunch.crash(p, "OSError", "no model in at-6", line=LOAD_LINE)
    judgement = compare(Job(saves).kill(6, 1), relaunch)
    assert blame(judgement) == ("torn-checkpoint", 21)
    assert judgement.findings[0].hint.startswith(
        "Write a checkpoint under another name and rename its folder"
    )


@pytest.mark.parametrize(("named", "code"), [("out/at-4", "torn-checkpoint"), ("out", "resume-fails")])
def test_an_error_that_names_the_folder_of_an_unfinished_save_is_explained_by_it(named, code):
    saves = every_second(
        lambda step: [write(f"out/at-{step}/{part}/model.pt", 20) for part in ("ema", "net")]
    )
    relaunch = Job(saves, 2)
    for p in relaunch.world:
        relaunch.crash(p, "OSError", f"no weights in {named}", line=LOAD_LINE)
    assert blame(compare(Job(saves).kill(4, 1, torn=True), relaunch))[0] == code


def test_a_relaunch_that_is_told_which_checkpoint_to_load_has_ignored_none():
    told = {"args": "--from at-2"}
    assert judge(with_marker, (4, 4), ["at-2/part-0.pt"], 2, resumes=told).verdict == "pass"


def test_checkpoints_that_are_sorted_as_text_get_that_remedy():
    saves = every_second(lambda step: [write(f"at-{step + 6}.pt", 20)])
    assert "at-8.pt sorts after at-10.pt" in only(judge(saves, (5, 0), ["at-8.pt"], 2), "resume").hint


def test_a_background_save_is_whole_only_once_it_is_committed_steps_later():
    def saves(step):
        if step % 2:
            return [write("latest", 24, form="other")] if step > 1 else []
        return [write(f"at-{step}.pt", 20, thread=BACKGROUND)]

    assert judge(saves, (5, 0), ["latest", "at-2.pt"], 2).verdict == "pass"
    assert blame(judge(saves, (5, 1), ["latest", "at-2.pt"], 2)) == ("checkpoint-lost", None)


def test_the_parts_of_a_background_save_belong_together_at_whichever_step_they_are_written():
    def saves(step):
        if step % 2:
            late = [write(f"at-{step - 1}/1.pt", 20, 1, thread=BACKGROUND)] if step > 1 else []
            return [write("best.pt", 40), *late]
        last = [write("at-6/1.pt", 20, 1, thread=BACKGROUND)] if step == STEPS else []
        commit = [write("latest", 24, form="other")] if step > 2 else []
        return [*commit, write(f"at-{step}/0.pt", 20, thread=BACKGROUND), *last]

    for kill in [(2, 1), (3, 1), (3, 2), (4, 0)]:
        assert judge(saves, kill).verdict == "pass"
    assert judge(saves, (5, 2), ["latest", "at-2/0.pt", "at-2/1.pt"], 2).verdict == "pass"
    assert blame(judge(saves, (4, 1))) == ("checkpoint-lost", None)


def test_a_best_model_is_not_a_checkpoint():
    assert judge(with_best(atomic), (1, 2)).verdict == "pass"
    assert judge(with_best(atomic), (1, 2), ["best.pt"]).verdict == "pass"
    assert judge(with_best(atomic), (3, 2), ["best.pt", "last.pt"], 2).verdict == "pass"
    assert blame(judge(with_best(unlinks_first), (4, 2))) == ("checkpoint-lost", 21)


def test_a_job_that_never_loads_fails_only_if_it_saves_during_training():
    assert blame(judge(atomic, (3, 0))) == ("checkpoint-lost", None)
    assert judge(lambda step: atomic(step) if step == STEPS else [], (STEPS, 2)).verdict == "pass"


def test_a_heartbeat_does_not_keep_a_save_from_being_whole():
    def saves(step):
        return [*atomic(step), write("alive", 50, form="other")]

    assert blame(judge(saves, (2, 2))) == ("checkpoint-lost", None)


def test_a_job_may_remove_its_checkpoint_once_it_has_finished():
    def saves(step):
        return [write("model.pt", 30), remove("last.pt", 31)] if step == STEPS else atomic(step)

    assert judge(saves, (STEPS, 2)).verdict == "pass"


def test_an_old_save_that_is_pruned_before_the_new_one_is_whole_is_lost():
    def saves(step):
        first, second = shards(step) or (None, None)
        return [first, *([remove(f"at-{step - 2}", 26)] if step > 2 else []), second] if first else []

    judgement = judge(saves, (4, 2))
    assert (blame(judgement), "all ranks have committed" in judgement.findings[0].hint) == (
        ("checkpoint-lost", 26),
        True,
    )


@pytest.mark.parametrize(
    ("saves", "done", "reads", "line", "remedy"),
    [
        (shards, 1, ["at-4/part-1.pt"], 20, "once all ranks are done"),
        (marks_early, 3, ["latest", "at-4/part-1.pt"], 24, "Write latest last"),
        (atomic, 0, ["next.pt"], 20, "Choose a temporary name"),
    ],
)
def test_the_remedy_for_a_torn_file_is_one_that_the_job_does_not_apply(saves, done, reads, line, remedy):
    judgement = judge(saves, (4, done), reads, None, torn=True)
    assert blame(judgement) == ("torn-checkpoint", line)
    assert remedy in judgement.findings[0].hint


def test_files_that_are_renamed_one_by_one_can_be_loaded_as_a_mixture():
    @every_second
    def saves(_):
        return [*atomic(2), write("n.pt", 23, 1), rename("n.pt", "moments.pt", 24, 1)]

    relaunch = Job(saves, 2).read("last.pt", "moments.pt")
    relaunch.step(5, weights="xx", optimizer=["2", "x"])
    relaunch.step(6, weights="yy", between=["x", "y"])
    judgement = compare(Job(saves).kill(4, 2), relaunch)
    assert blame(judgement) == ("torn-checkpoint", 20)
    assert "has moments.pt from an earlier save" in judgement.findings[0].message
    assert "one by one" in judgement.findings[0].hint


def test_lost_state_is_not_blamed_on_an_unfinished_save_that_the_job_passed_over():
    relaunch = Job(shards, 2).read("at-4/part-0.pt", "at-2/part-0.pt", "at-2/part-1.pt")
    relaunch.step(3, weights="xx", optimizer=["0", "x"])
    for step in (4, 5, 6):
        relaunch.step(step, weights="xx", between=["x", "x"])
    judgement = compare(Job(shards).kill(4, 1), relaunch)
    assert judgement.verdict == "fail"
    assert "torn-checkpoint" not in {finding.code for finding in judgement.findings}


def test_a_torn_file_that_is_left_as_a_result_fails():
    def saves(step):
        return [*atomic(step), *([write("best.pt", 40)] if step == 2 else [])]

    assert blame(judge(saves, (2, 2), ["last.pt"], 2, torn=True)) == ("torn-checkpoint", 40)


def test_a_crash_on_a_whole_checkpoint_blames_neither_the_save_nor_the_load():
    assert blame(judge(atomic, (4, 2), ["last.pt"], None)) == ("resume-fails", None)


PRINTED = f"""Error executing job with overrides: []
Traceback (most recent call last):
  File "/project/train.py", line {LOAD_LINE}, in main
    torch.load("last.pt")
  File "/venv/lib/python3.10/site-packages/torch/serialization.py", line 1, in load
_pickle.UnpicklingError: pickle data was truncated

Set a variable to see more.
"""


@pytest.mark.parametrize(
    ("stderr", "effect"),
    [
        (PRINTED, "after printing UnpicklingError: pickle data was truncated at train.py:9"),
        ("bad", "exited 1"),
    ],
)
def test_an_error_that_the_job_catches_is_traced_to_the_save(stderr, effect):
    relaunch = Job(in_place, 2).read("last.pt")
    for p in relaunch.world:
        relaunch.output(p, stderr=stderr)
        relaunch.exit(p, 1)
    judgement = compare(Job(in_place).kill(4, 0, torn=True), relaunch)
    assert blame(judgement) == ("torn-checkpoint", 20)
    assert judgement.findings[0].message.endswith(effect)


def test_a_traceback_of_a_rank_that_succeeds_is_no_error():
    story = Job(in_place)
    story.output(0, stderr=PRINTED)
    assert printed_error(story.launch().ranks[0]) is None
