"""What a resumed job is found to have lost, with the remedy and the line that follow from the evidence."""

import pytest

from tests.checks.judging import only, passes
from tests.checks.training import STEPS, TrainingStory, digest, judged

DEPARTS = {"gradients": [2, -1]}
RANDOM = {"generators": {"torch": "other"}} | DEPARTS


def resumed_with(story=None, *, first=None, **samples):
    """Judge a relaunch whose first step has these samples, and that then ends with other weights."""
    resumed = story or relaunch()
    resumed.step(3, weights="xx", **samples)
    resumed.step(4, weights="yy", between=["x", "y"])
    resumed.save(4, weight="y")
    if first is None:
        return judged(TrainingStory().train(last=3).killed(), resumed, resumes=True)
    return judged(first(3).killed(), resumed, fault_free=[first(STEPS), first(STEPS)], resumes=True)


def relaunch():
    return TrainingStory(2).load(2)


def line_of(finding):
    return finding.site and finding.site.line


@pytest.mark.parametrize(
    ("samples", "code", "clause"),
    [
        ({"optimizer": ["0", "x"]}, "state-not-restored", " without restoring its optimizer state"),
        ({"between": ["0", "x"]}, "state-not-restored", " without restoring its weights"),
        ({"rates": "0.5"}, "learning-rate", " with another learning rate"),
        (DEPARTS, "state-not-restored", ""),
    ],
)
def test_what_was_not_restored_is_named_and_the_load_is_not_blamed(samples, code, clause):
    finding = only(resumed_with(**samples), "resume")
    assert finding.message == (
        f"the relaunch resumed after step 2{clause}; "
        "against an uninterrupted run, Net.weight on rank 0 first differs after step 3"
    )
    assert (finding.code, finding.site) == (code, None)
    assert any("ranks 0, 1 read ckpt-2/model.pt: rank 0 wrote" in line for line in finding.detail)


def test_each_lost_thing_is_one_finding():
    judgement = resumed_with(optimizer=["0", "x"], between=["0", "x"], **RANDOM)
    assert [
        finding.signature.rpartition(": ")[2] for finding in (*judgement.findings, *judgement.warnings)
    ] == [
        "weights",
        "optimizer state",
        "random state",
    ]


def test_generators_are_a_warning_unless_the_job_tries_to_restore_them():
    careless = resumed_with(**RANDOM)
    assert (careless.verdict, [warning.code for warning in careless.warnings]) == ("pass", ["random-state"])
    finding = only(resumed_with(relaunch().restore("generator", 12), **RANDOM), "resume")
    assert (finding.code, line_of(finding)) == ("random-state", 12)


def test_a_generator_that_changes_nothing_is_not_reported():
    resumed = relaunch()
    resumed.step(3, generators={"torch": "other"})
    judgement = judged(TrainingStory().train(last=3).killed(), resumed.train(4), resumes=True)
    assert (judgement.verdict, judgement.warnings) == ("pass", ())


@pytest.mark.parametrize(
    ("restores", "lost_on", "hint", "line"),
    [
        ([], (0, 1), "Save optimizer.state_dict()", None),
        ([0, 1], (0, 1), "The job calls the optimizer's load_state_dict at train.py:9", None),
        ([0], (1,), "This load runs on some ranks only", 9),
    ],
)
def test_a_remedy_never_advises_what_the_job_did(restores, lost_on, hint, line):
    story = relaunch().restore("optimizer", 9, restores) if restores else relaunch()
    judgement = resumed_with(story, by_rank=lambda p: {"optimizer": ["0", "x"]} if p in lost_on else {})
    finding = only(judgement, "resume")
    assert (finding.hint[: len(hint)], line_of(finding), finding.culprits) == (hint, line, lost_on)


def test_the_state_of_another_rank_is_blamed_on_the_save():
    def sharded(last):
        story = TrainingStory()
        for step in range(1, last + 1):
            story.step(step, by_rank=lambda p, n=step: {"optimizer": [f"{n - 1}/{p}", f"{n}/{p}"]})
            if step % 2 == 0:
                story.save(step, ranks=[0])
        return story

    judgement = resumed_with(TrainingStory(2).load(2, ranks=[0]), first=sharded, optimizer=["2/0", "x"])
    finding = only(judgement, "resume")
    assert (finding.code, finding.culprits) == ("state-of-another-rank", (1,))
    assert "gave rank 1 the optimizer state of rank 0" in finding.message
    assert finding.site


@pytest.mark.parametrize(
    ("size", "code", "line"), [(3e-4, "state-changed-by-save", 7), (0.3, "state-not-restored", None)]
)
def test_a_cast_is_blamed_only_for_a_difference_of_its_size(size, code, line):
    def casting(last):
        story = TrainingStory()
        for step in range(1, last + 1):
            story.step(step, weight_sketches=[[1, 1], [1, 1]])
            if step % 2 == 0:
                more = {"tensors": {"weight": f"float16[1] {digest(step)}"}, "cast": ["train.py", 7]}
                story.write(f"ckpt-{step}/model.pt", weight=step, more=more)
        return story

    story = TrainingStory(2).load(2, ranks=[])
    judgement = resumed_with(
        story, first=casting, between=["h", "x"], weight_sketches=[[1, 1 + size], [1, 2]]
    )
    finding = only(judgement, "resume")
    assert (finding.code, line_of(finding)) == (code, line)


# Variables. Each story's `variables(step, is_resumed)` are those with which that step is entered.


def with_variables(variables, *, saves=lambda story, step, is_resumed: None, samples=None, prepare=None):
    """Judge a job that is killed in step 3 and resumes after step 2. `samples` make its weights depart."""

    def train(story, first, last):
        is_resumed = first > 1
        for step in range(first, last + 1):
            story.enter(variables(step, is_resumed))
            story.step(step, **({"weights": "xx"} | samples if samples and is_resumed else {}))
            if step % 2 == 0:
                story.save(step)
                saves(story, step, is_resumed)
        return story

    killed, resumed = train(TrainingStory(), 1, 2), relaunch()
    killed.enter(variables(3, False))
    resumed.done(0, "read:ckpt-2/extra.pt")
    if prepare:
        prepare(resumed)
    fault_free = [train(TrainingStory(), 1, 6) for _ in range(2)]
    return judged(killed.killed(), train(resumed, 3, 6), fault_free=fault_free, resumes=True)


def tensor(kind, value):
    return kind, digest(value), [value + 1, value]


def counting(kind, *, is_lost=True, name="v"):
    """Return variables in which one counts the steps before this one, from 0 again if it is lost."""

    def variables(step, is_resumed):
        value = step - 1 - 2 * (is_resumed and is_lost)
        return {
            name: tensor(kind, 10 * value) if kind in ("tensor", "near weights", "buffer") else (kind, value)
        }

    return variables


def saving(kind, *, is_lost=True):
    def saves(story, step, is_resumed):
        value = step - 2 * (is_resumed and is_lost)
        entries = {"kept": 10 * value} if kind == "tensor" else {"other": "a"}
        story.write(f"ckpt-{step}/extra.pt", numbers={"count": value if kind != "tensor" else 0}, **entries)

    return saves


@pytest.mark.parametrize("samples", [None, RANDOM])
@pytest.mark.parametrize(
    ("kind", "is_saved", "text"),
    [
        ("near weights", False, "without restoring `v`"),
        ("buffer", False, "without restoring the buffers `v`"),
        ("scaler", False, "without restoring the state of its GradScaler"),
        ("tensor", True, "`kept` in extra.pt was saved and read, but never put back"),
        ("running", True, "`count` in extra.pt was saved and read"),
    ],
)
def test_a_lost_variable_is_found_even_if_the_generators_are_lost_too(kind, is_saved, text, samples):
    def judged_if(*, is_lost):
        keys = {"saves": saving(kind, is_lost=is_lost)} if is_saved else {}
        return with_variables(counting(kind, is_lost=is_lost), samples=samples, **keys)

    finding = only(judged_if(is_lost=True), "resume")
    assert finding.code == "state-not-restored"
    assert text in "\n".join([finding.message, *finding.detail])
    assert passes(judged_if(is_lost=False))


@pytest.mark.parametrize("kind", ["running", "number", "tensor"])
def test_a_variable_that_is_not_saved_counts_only_if_the_weights_depart(kind):
    assert passes(with_variables(counting(kind)))
    assert "without restoring `v`" in only(with_variables(counting(kind), samples=DEPARTS), "resume").message


def test_a_count_of_this_launch_is_not_taken_for_the_saved_step_that_it_equals():
    judgement = with_variables(counting("running"), saves=saving("running", is_lost=False))
    assert (judgement.verdict, judgement.warnings) == ("pass", ())


def test_the_position_of_a_loader_is_left_to_the_samples():
    judgement = with_variables(counting("position"), saves=saving("position"))
    assert (judgement.verdict, [warning.code for warning in judgement.warnings]) == (
        "pass",
        ["checkpoint-differs"],
    )


@pytest.mark.parametrize(
    ("kind", "scores", "is_restored", "verdict"),
    [
        ("number", (0.5, 0.7, 0.4), False, "fail"),  # A worse model replaces the best.
        ("best", (0.5, 0.4, 0.3), False, "fail"),  # One would, if the score got worse.
        ("best", (0.5, 0.7, 0.4), True, "pass"),
        ("number", (0.5, 0.4, 0.3), False, "pass"),  # This may be the latest score, and a plain export.
    ],
)
def test_a_best_score_is_known_by_the_file_that_it_decides_on(kind, scores, is_restored, verdict):
    def best_before(step, is_resumed):
        first = 1 if is_resumed and not is_restored else 0
        return min(scores[first : (step - 1) // 2], default=float("inf"))

    def saves(story, step, is_resumed):
        if scores[step // 2 - 1] < best_before(step, is_resumed):
            story.write("kept.pt", w=step)

    judgement = with_variables(lambda *when: {"v": (kind, best_before(*when))}, saves=saves, samples=RANDOM)
    assert judgement.verdict == verdict
    assert all(
        "`v`, which decides when kept.pt is written" in finding.message for finding in judgement.findings
    )


def test_a_scheduler_that_starts_anew_fails_before_the_rate_shows_it():
    finding = only(with_variables(counting("schedule", name="s.last_epoch")), "resume")
    assert (finding.code, finding.hint[:26]) == ("learning-rate", "Save the scheduler's state")
    assert passes(with_variables(counting("custom schedule", name="s.last_epoch")))


def test_a_rate_that_the_constructor_of_a_restored_scheduler_set_is_blamed_on_it():
    variables = counting("schedule", name="s.last_epoch", is_lost=False)
    judgement = with_variables(
        variables, samples={"rates": "0.5"}, prepare=lambda story: story.restore("new scheduler", 20)
    )
    finding = only(judgement, "resume")
    assert (finding.code, line_of(finding)) == ("learning-rate", 20)
    assert "Build the scheduler before" in finding.hint
