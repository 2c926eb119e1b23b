import pytest

from faultlab.checks.final_state import NOTHING_TO_RESUME, RELAUNCH_SKIPPED
from tests.checks.judging import only, passes, why_invalid
from tests.checks.training import TrainingStory, judged


def killed_in_step_4():
    return TrainingStory().train(last=3).killed()


def relaunch(step=2, **keys):
    return TrainingStory(2, **keys).load(step)


def with_ending(ending):
    """Fault-free runs, and a sound resume, that all call `ending(story, is_resumed)` last."""
    fault_free, resumed = [TrainingStory().train(), TrainingStory().train()], relaunch().train(3)
    for story in (*fault_free, resumed):
        ending(story, story is resumed)
    return judged(killed_in_step_4(), resumed, fault_free=fault_free, resumes=True)


def test_an_exact_resume_passes_with_its_cost():
    resumed = relaunch()
    resumed.sleep(3)
    judgement = judged(killed_in_step_4(), resumed.train(3), resumes={"max_lost": 1})
    assert passes(judgement)
    assert judgement.recovery == (1, pytest.approx(3, abs=0.01), 2)


def test_more_repeated_steps_than_allowed_fail():
    finding = only(judged(killed_in_step_4(), relaunch().train(3), resumes={"max_lost": 0}), "resume")
    assert finding.message == "the relaunch resumed after step 2, and repeated 1 step (allowed: 0)"


@pytest.mark.parametrize(
    ("samples", "what"),
    [
        ({"optimizer": ["0", "x"]}, "optimizer state"),
        ({"between": ["0", "x"]}, "weights"),
        ({"rates": "0.5"}, "scheduler state"),
        ({"batch": "1"}, "data position"),
        ({"generators": {"torch": "1"}}, "random state"),
    ],
)
def test_what_was_not_restored_is_named(samples, what):
    resumed = relaunch()
    resumed.step(3, weights="xx", **samples)
    resumed.step(4, weights="yy", between=["x", "y"])
    resumed.save(4, weight="y")
    finding = only(judged(killed_in_step_4(), resumed, resumes=True), "resume")
    assert finding.message == (
        f"the relaunch resumed after step 2 without restoring its {what}; "
        "against an uninterrupted run, Net.weight on rank 0 first differs after step 3"
    )
    assert any("ranks 0, 1 read ckpt-2/model.pt: rank 0 wrote" in line for line in finding.detail)


def test_a_skipped_step_fails():
    resumed = relaunch()
    resumed.step(4, between=["2", "4"])
    resumed.save(4)
    assert (
        "did 3 steps, and not 4" in only(judged(killed_in_step_4(), resumed, resumes=True), "resume").message
    )


def killed_in_a_save():
    story = TrainingStory().train(last=1)
    story.step(2)
    story.save(2, ranks=[0])
    return story.killed("write:ckpt-2/rng_1.pt")


def test_a_resume_from_a_save_that_lacks_a_file_blames_its_writer():
    resumed = TrainingStory(2).load(2, ranks=[0])
    resumed.step(3, weights="xx", generators={"torch": "0"})
    resumed.step(4, weights="yy", between=["x", "y"])
    finding = only(judged(killed_in_a_save(), resumed, resumes=True), "resume")
    assert "so ckpt-2 lacks rng_1.pt; the relaunch resumed after step 2 without" in finding.message
    assert (finding.culprits, finding.signature) == ((1,), "resume|||incomplete save")


@pytest.mark.parametrize(("message", "is_blamed"), [("no weights in ckpt-2", True), ("bad flag", False)])
def test_an_error_is_blamed_on_an_unfinished_save_only_if_it_names_it(message, is_blamed):
    failing = TrainingStory(2)
    failing.crash(0, "ValueError", message)
    failing.crash(1, "ValueError", message)
    finding = only(judged(killed_in_a_save(), failing, resumes=True), "resume")
    assert ("ckpt-2 lacks rng_1.pt" in finding.message) == is_blamed


def test_a_step_after_the_end_fails_even_if_it_changes_nothing():
    assert passes(judged(TrainingStory().train().killed(), relaunch(4), resumes=True))
    resumed = relaunch(4)
    resumed.step(5, weights="44", between=["4", "4"])
    finding = only(judged(TrainingStory().train().killed(), resumed, resumes=True), "resume")
    assert "it took 1 more step, although it had finished after step 4" in finding.message


def test_a_step_before_the_checkpoint_is_loaded_does_not_count():
    resumed = TrainingStory(2)
    resumed.step(1)
    assert passes(judged(killed_in_step_4(), resumed.load(2).train(3), resumes={"max_lost": 1}))


def test_an_unseeded_job_is_held_to_its_own_state():
    def judged_with(**samples):
        resumed = relaunch(seed="c")
        resumed.step(3, **samples)
        first, fault_free = (
            TrainingStory(seed="c").train(last=3).killed(),
            [TrainingStory(seed=s).train() for s in "ab"],
        )
        return judged(first, resumed.train(4), fault_free=fault_free, resumes=True)

    assert passes(sound := judged_with())
    assert "two fault-free runs differ in them: the weights" in sound.notes[0]
    assert "its optimizer state" in only(judged_with(optimizer=["0", "c3"]), "resume").message


@pytest.mark.parametrize(
    "ending",
    [
        lambda story, resumed: story.write("status.json", numbers={"steps_here": 2 if resumed else 4}),
        lambda story, resumed: story.write("metrics.pt", values="b" if resumed else "a"),
        lambda story, resumed: story.write("series.npy", values="34" if resumed else "1234"),
        lambda story, resumed: story.write("ckpt-4/meta.json", numbers={"wallTime": int(resumed)}),
        lambda story, resumed: story.write("ckpt-4/notes.md", form="other", numbers={"bytes": int(resumed)}),
    ],
)
def test_what_describes_a_launch_is_no_part_of_the_state(ending):
    assert passes(with_ending(ending))


@pytest.mark.parametrize(
    ("ending", "text"),
    [
        (lambda story, resumed: story.write("ema.pt", w="b" if resumed else "a"), "w in ema.pt"),
        (
            lambda story, resumed: story.write("ckpt-4/meta.json", numbers={"seen": int(resumed)}),
            "is 1, and not 0",
        ),
        (lambda story, resumed: resumed or story.write("final.pt", w="4"), "final.pt is missing"),
    ],
)
def test_what_only_the_checkpoint_shows_is_compared(ending, text):
    assert text in only(with_ending(ending), "resume").message


def test_what_could_not_be_compared_is_not_passed():
    def opaque(story, resumed):
        story.write("ckpt-4/state.h5", form="binary", numbers={"bytes": int(resumed)})

    assert "a format that faultlab cannot read" in why_invalid(with_ending(opaque))
    assert "cannot see the job write" in why_invalid(
        with_ending(lambda story, _: story.emit("changed_files", paths=["out/__0_0.distcp"]))
    )
    assert why_invalid(judged(killed_in_step_4(), resumes=True)) == RELAUNCH_SKIPPED.message
    assert why_invalid(judged(TrainingStory().train(), faults=(), resumes=True)) == NOTHING_TO_RESUME.message
    failing = [TrainingStory().train().killed() for _ in range(2)]
    assert "did not end well" in why_invalid(
        judged(killed_in_step_4(), relaunch().train(3), fault_free=failing, resumes=True)
    )


@pytest.mark.parametrize(
    ("gradient", "seen", "verdict"), [(1 + 1e-7, 4, "pass"), (1.1, 4, "fail"), (1 + 1e-7, 2, "fail")]
)
def test_with_three_ranks_only_rounding_is_excused(gradient, seen, verdict):
    fault_free, resumed = [TrainingStory(ranks=3).train(), TrainingStory(ranks=3).train()], relaunch(ranks=3)
    resumed.step(3, weights="xxx", between=["2", "x"], gradients=[2, gradient])
    resumed.step(4, weights="yyy", between=["x", "y"])
    resumed.save(4, weight="y")
    for story in (*fault_free, resumed):
        story.write("ckpt-4/meta.json", numbers={"seen": seen if story is resumed else 4})
    first = TrainingStory(ranks=3).train(last=3).killed()
    assert judged(first, resumed, fault_free=fault_free, resumes=True).verdict == verdict
