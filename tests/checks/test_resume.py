import pytest

from faultlab.checks.final_state import NOTHING_TO_RESUME, RELAUNCH_SKIPPED
from tests.checks.judging import only, passes, why_invalid
from tests.checks.training import TrainingStory, judged


def killed_in_step_4():
    return TrainingStory().train(last=3).killed()


def relaunch(step=2, **keys):
    return TrainingStory(2, **keys).load(step)


def test_an_exact_resume_passes_with_its_cost():
    resumed = relaunch()
    resumed.sleep(3)
    judgement = judged(killed_in_step_4(), resumed.train(3), resumes={"max_lost": 1})
    assert passes(judgement)
    assert judgement.recovery == (1, pytest.approx(3, abs=0.01), 2)


def test_more_repeated_steps_than_allowed_fail():
    finding = only(judged(killed_in_step_4(), relaunch().train(3), resumes={"max_lost": 0}), "resume")
    assert finding.message == "the relaunch resumed after step 2, and repeated 1 step (allowed: 0)"


def test_a_skipped_step_fails():
    resumed = relaunch()
    resumed.step(4, between=["2", "4"], optimizer=["2", "4"])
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
    resumed.save(4, weight="y")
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


@pytest.mark.parametrize(
    ("error", "path", "is_blamed"),
    [
        ("FileExistsError", "staging", True),
        ("FileExistsError", "ckpt-2", False),
        ("OSError", "staging", False),
        ("UnpicklingError", "Weights only load failed. This file can still be loaded", True),
        ("UnpicklingError", "invalid load key", False),
    ],
)
def test_a_line_is_blamed_only_if_it_should_accept_what_an_earlier_launch_left(error, path, is_blamed):
    failing = TrainingStory(2).load(2)
    failing.crash(0, error, path)
    finding = only(judged(killed_in_step_4(), failing, resumes=True), "resume")
    assert (finding.code, bool(finding.site)) == ("resume-fails", is_blamed)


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


def test_an_unseeded_job_that_takes_a_step_twice_fails():
    def ending(story):
        story.write("constants.pt", table="same")
        return story

    fault_free = [ending(TrainingStory(seed=seed).train()) for seed in "ab"]
    first, resumed = TrainingStory(seed="c").train(last=3).killed(), ending(relaunch(seed="c").train(3, 5))
    finding = only(judged(first, resumed, fault_free=fault_free, resumes=True), "resume")
    assert "did 5 steps, and not 4" in finding.message


def test_a_relaunch_that_was_not_judged_is_not_passed():
    assert why_invalid(judged(killed_in_step_4(), resumes=True)) == RELAUNCH_SKIPPED.message
    assert why_invalid(judged(TrainingStory().train(), faults=(), resumes=True)) == NOTHING_TO_RESUME.message
    failing = [TrainingStory().train().killed() for _ in range(2)]
    assert "did not end well" in why_invalid(
        judged(killed_in_step_4(), relaunch().train(3), fault_free=failing, resumes=True)
    )
