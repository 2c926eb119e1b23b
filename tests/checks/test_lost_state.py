"""What a resumed job is found to have lost, with the remedy and the line that follow from the evidence."""

import pytest

from faultlab.checks import judge
from faultlab.history.model import History
from faultlab.scenario import Scenario
from tests.checks.judging import only, passes
from tests.checks.training import KILL, STEPS, TrainingStory, digest, judged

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
                story.write(
                    f"ckpt-{step}/rng_1.pt", 1, state="", more={"tensors": {"state": "uint8[5056] 0"}}
                )
        return story

    judgement = resumed_with(relaunch(), first=sharded, optimizer=["2/0", "x"])
    finding = only(judgement, "resume")
    assert (finding.code, finding.culprits) == ("state-of-another-rank", (1,))
    assert "gave rank 1 the optimizer state of rank 0" in finding.message
    assert "save that of each rank" in finding.hint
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


@pytest.mark.parametrize(("field", "is_same_bug"), [("last_epoch", True), ("count", False)])
def test_a_saved_scheduler_that_is_behind_is_the_same_bug_as_a_wrong_rate(field, is_same_bug):
    def saves(story, step, is_resumed):
        story.write(f"ckpt-{step}/extra.pt", numbers={f"s.{field}": step - 2 * is_resumed}, other="a")

    [warning] = with_variables(counting("position"), saves=saves).warnings
    assert (warning.signature == only(resumed_with(rates="0.5"), "resume").signature) == is_same_bug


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


def test_a_librarys_count_of_the_schedulers_steps_is_no_second_finding():
    scheduler, count = counting("schedule", name="s.last_epoch"), counting("running")
    judgement = with_variables(lambda *when: scheduler(*when) | count(*when), saves=saving("running"))
    assert only(judgement, "resume").code == "learning-rate"


@pytest.mark.parametrize(("value", "verdict"), [(1, "pass"), (0.5, "fail")])
def test_a_flag_that_changes_once_does_not_decide_on_a_file(value, verdict):
    def saves(story, step, is_resumed):
        if step == (4 if is_resumed else 2):
            story.write("kept.pt", w=step)

    def variables(step, is_resumed):
        return {"v": ("number", value if step > 2 and not is_resumed else 0)}

    assert with_variables(variables, saves=saves, samples=RANDOM).verdict == verdict


def test_a_rate_that_the_constructor_of_a_restored_scheduler_set_is_blamed_on_it():
    variables = counting("schedule", name="s.last_epoch", is_lost=False)
    judgement = with_variables(
        variables, samples={"rates": "0.5"}, prepare=lambda story: story.restore("new scheduler", 20)
    )
    finding = only(judgement, "resume")
    assert (finding.code, line_of(finding)) == ("learning-rate", 20)
    assert "Build the scheduler before" in finding.hint


def saving_twice(story, step, is_resumed):
    """Save an average with its count of updates, under one key."""
    value = step - 2 * is_resumed
    story.write(f"ckpt-{step}/extra.pt", numbers={"ema.updates": value}, **{"ema.w": 10 * value})


@pytest.mark.parametrize(
    ("more", "saves"),
    [
        (counting("near weights", name="train:shadow"), lambda *when: None),
        (counting("running", name="ema.updates"), saving_twice),
    ],
)
def test_an_average_is_one_finding_with_its_other_names_and_its_count(more, saves):
    average = counting("near weights", name="ema")
    finding = only(with_variables(lambda *when: average(*when) | more(*when), saves=saves), "resume")
    assert "without restoring `ema`" in finding.message


def test_an_average_that_is_saved_in_another_form_is_one_finding_and_need_not_be_saved():
    def saves(story, step, is_resumed):
        story.write(f"ckpt-{step}/extra.pt", numbers={"step": step}, ema=f"rounded {step - 2 * is_resumed}")

    finding = only(with_variables(counting("near weights", name="ema"), saves=saves), "resume")
    assert finding.hint.startswith("The checkpoint has `ema`")


@pytest.mark.parametrize(
    ("later", "verdict"), [("tensor", "fail"), ("near weights", "fail"), ("copy", "pass")]
)
def test_an_average_is_known_wherever_the_kill_falls(later, verdict):
    """It is a copy of the weights at the kill, and then falls behind them, follows them, or stays a copy."""

    def variables(step, is_resumed):
        if is_resumed or step == 1:
            return {"v": ("near weights", digest("a new model"), [1, 0])}
        word = step - 1 if later == "copy" or step <= 3 else f"mean {step}"
        kind = "tensor" if later == "tensor" and step >= 3 else "near weights"
        return {"v": (kind, digest(word), [step, step])}

    assert with_variables(variables, samples=RANDOM).verdict == verdict


def test_a_schedule_of_another_hyperparameter_is_held_to_its_place():
    def judged_if(*, is_lost):
        variables = counting("number", name="param_groups.0.weight_decay", is_lost=is_lost)
        return with_variables(variables, samples=RANDOM)

    assert "with another `weight_decay` in its optimizer" in only(judged_if(is_lost=True), "resume").message
    assert judged_if(is_lost=False).verdict == "pass"


def test_a_record_of_the_best_step_does_not_decide_on_the_file():
    def variables(step, is_resumed):
        has_improved = step > 2
        best_step = 2 * (has_improved and not is_resumed)
        return {"best": ("best", 0.5 if has_improved else 9), "best_step": best_step}

    def saves(story, step, is_resumed):
        if step == 2 or is_resumed:
            story.write("kept.pt", w=step)

    assert with_variables(variables, saves=saves, samples=RANDOM).verdict == "pass"


@pytest.mark.parametrize(("latest", "verdict"), [(0.5, "fail"), (0.7, "pass")])
def test_a_file_that_is_written_without_a_better_score_is_the_best_model_only_in_a_tie(latest, verdict):
    def variables(step, is_resumed):
        return {"best": ("best", 9 if step <= 2 or is_resumed else 0.5), "latest": latest}

    judgement = with_variables(variables, saves=lambda story, step, _: story.write("kept.pt", w=step))
    assert judgement.verdict == verdict


def test_the_best_score_of_a_scheduler_does_not_stand_in_for_the_jobs_own():
    def variables(step, is_resumed):
        best = 9 if step <= 2 else 0.5
        return {"best_loss": ("best", 9 if is_resumed else best), "s.best": ("schedule", best)}

    def saves(story, step, is_resumed):
        if step == 2 or is_resumed:
            story.write("kept.pt", w=step)

    assert "`best_loss`" in only(with_variables(variables, saves=saves, samples=RANDOM), "resume").message


@pytest.mark.parametrize(("library", "verdict"), [(["checkpointing.py", 5], "pass"), (None, "fail")])
def test_a_library_that_restores_the_global_generators_makes_no_claim_about_others(library, verdict):
    def prepare(story):
        for p in story.world:
            story.emit("restore", p, what="generator", site=["train.py", 9], library=library)

    assert with_variables(counting("generator"), samples=DEPARTS, prepare=prepare).verdict == verdict


def test_a_scheduler_in_a_private_field_is_compared():
    assert only(with_variables(counting("schedule", name="self._s.last_epoch")), "resume")
    assert passes(with_variables(counting("schedule", name="s._step_count")))


def with_rates(rates, resumed_rates, variables, *, samples=None):
    """Judge a job of six steps that is killed as it enters step 3."""

    def train(story, steps, is_resumed=False):
        for step in steps:
            story.enter(variables(step, is_resumed))
            rate = resumed_rates[step - 3] if is_resumed else rates[step - 1]
            story.step(
                step, rates=str(rate), **({"weights": "xx"} | samples if is_resumed and samples else {})
            )
            if step % 2 == 0:
                story.save(step)
        return story

    killed = train(TrainingStory(), (1, 2))
    killed.enter(variables(3, False))
    fault_free = [train(TrainingStory(), range(1, 7)) for _ in range(2)]
    return judged(killed.killed(), train(relaunch(), range(3, 7), True), fault_free=fault_free, resumes=True)


@pytest.mark.parametrize(("field", "verdict"), [("best", "fail"), ("last_epoch", "pass")])
def test_a_new_scheduler_that_gave_the_right_rates_fails_only_if_it_follows_the_loss(field, verdict):
    rates = [8, 8, 4, 4, 2, 2]
    assert with_rates(rates, rates[2:], counting("schedule", name=f"s.{field}")).verdict == verdict


def test_optimizers_that_take_turns_may_follow_the_loss():
    assert with_rates([8, 2] * 3, [8, 2, 4, 2], lambda *when: {}, samples=RANDOM).verdict == "pass"


def test_the_rate_that_the_job_itself_had_is_right_whatever_other_runs_had():
    judgement = with_rates([8] * 6, [4] * 4, lambda *when: {"param_groups.0.lr": 4}, samples=RANDOM)
    assert judgement.verdict == "pass"


def use_optimizer_of(story, name):
    story._layouts = [next(story._numbers) for _ in story.world]
    for p, n in zip(story.world, story._layouts, strict=True):
        story.emit("parameters", p, n=n, names=[name], groups=[None])


def test_the_load_of_one_optimizer_is_not_taken_for_that_of_another():
    def alternating(story, steps, **samples):
        for step in steps:
            use_optimizer_of(story, "Net.weight" if step % 2 else "Critic.weight")
            story.step(step, **samples)
            if step % 2 == 0:
                story.save(step)
        return story

    resumed = alternating(relaunch().restore("optimizer", 9), [3], optimizer=["1", "x"])
    alternating(resumed, [4], optimizer=["1", "x"])
    fault_free = [alternating(TrainingStory(), range(1, 5), optimizer=["1", "1"]) for _ in range(2)]
    killed = alternating(TrainingStory(), [1], optimizer=["1", "1"])
    alternating(killed, [2], optimizer=["1", "2"])
    finding = only(judged(killed.killed(), resumed, fault_free=fault_free, resumes=True), "resume")
    assert "this concerns the optimizer of Critic.weight" in finding.detail
    assert "train.py:9" not in finding.hint


@pytest.mark.parametrize(
    ("kind", "behind", "last", "samples", "verdict"),
    [
        ("best", 0, 4, RANDOM, "invalid"),
        ("number", 0, 4, RANDOM, "fail"),
        ("best", 1, 4, RANDOM, "fail"),
        ("best", 0, 4, DEPARTS, "fail"),
        ("best", 2, 8, RANDOM, "fail"),
    ],
)
def test_a_job_that_drew_other_numbers_may_stop_early_unless_it_has_lost_count(
    kind, behind, last, samples, verdict
):
    def train(story, steps, behind=0, **samples):
        for step in steps:
            story.enter({"step": ("running", step - 1 - behind), "score": (kind, 0.5)})
            story.step(step, **samples)
            if step % 2 == 0:
                story.save(step)
        return story

    fault_free = [train(TrainingStory(), range(1, 7)) for _ in range(2)]
    resumed = train(relaunch(), range(3, last + 1), behind, weights="xx", **samples)
    killed = train(TrainingStory(), range(1, 4)).killed()
    assert judged(killed, resumed, fault_free=fault_free, resumes=True).verdict == verdict


def fed(variables, rows):
    """Judge a job whose relaunch trains on `rows(step)`, and departs. A first launch trains on `[step]`."""

    def train(story, first, last):
        for step in range(first, last + 1):
            story.enter(variables(step, first > 1))
            story.step(step, **{"weights": "xx"} | DEPARTS if first > 1 else {})
            for p in story.world:
                batch = {"rows": [100 * p + (rows(step) if first > 1 else step)], "is_fed": True}
                story.emit("trained", p, batches=[batch | {"is_drawn": False}])
            if step % 2 == 0:
                story.save(step)
        return story

    fault_free = [train(TrainingStory(), 1, 6) for _ in range(2)]
    killed = train(TrainingStory(), 1, 3).killed()
    return judged(killed, train(relaunch(), 3, 6), fault_free=fault_free, resumes=True)


@pytest.mark.parametrize(("field", "also"), [("_growth_tracker", ["samples"]), ("_scale", [])])
def test_a_lost_scaler_hides_wrong_samples_only_if_it_may_have_skipped_steps(field, also):
    judgement = fed(counting("scaler", name=f"scaler.{field}"), lambda step: step + 1)
    assert [finding.code for finding in judgement.findings] == ["state-not-restored", *also]


@pytest.mark.parametrize("make", [lambda value: tensor("tensor", value), int], ids=["tensor", "number"])
def test_a_scratch_variable_is_not_blamed_for_other_samples(make):
    def scratch(step, is_resumed):
        return {"v": make(0 if is_resumed and step == 3 else step - 1)}

    finding = only(fed(scratch, lambda step: 50 + step), "resume")
    assert finding.code == "samples"
    assert "from step 3 on, rank 0 trains on other samples" in finding.message
    assert "without restoring `v`" in only(fed(scratch, lambda step: step), "resume").message
    assert "without restoring `v`" in only(fed(counting("running"), lambda step: 50 + step), "resume").message


def test_replicas_that_a_loss_has_driven_apart_are_no_second_finding_at_the_next_resume():
    def apart(step):
        own = {"weights": ["2" if step == 3 else "x3", f"x{step}"], "optimizer": ["0", f"x{step}"]}
        return {"weights": [step, f"x{step}"], "by_rank": lambda p: own if p else {}}

    second = relaunch()
    for step in (3, 4):
        second.step(step, **apart(step))
    second.save(4)
    third = TrainingStory(3).load(4).train(5, 6)
    launches = [story.launch() for story in (TrainingStory().train(last=3).killed(), second.killed(), third)]
    history = History(launches, [TrainingStory().train(last=6).history() for _ in range(2)])
    scenario = Scenario(run="train.py", faults=[KILL], then=[{"faults": [KILL], "expect": {"resumes": True}}])
    assert "without restoring its optimizer state" in only(judge(scenario, history), "resume").message
