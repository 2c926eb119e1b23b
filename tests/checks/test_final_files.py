"""How the files that a resumed job leaves are compared with those of its fault-free runs."""

import pytest

from tests.checks.judging import only, passes, why_invalid
from tests.checks.training import TrainingStory, judged


def with_ending(ending, *, ranks=2, gradients=((2, 1), (2, 1))):
    """Judge a resume that ends with `ending(story, is_resumed)`, as the fault-free runs do.

    The weights differ from the first resumed step on, if its `gradients` do.
    """
    fault_free = [TrainingStory(ranks=ranks).train() for _ in range(2)]
    resumed = TrainingStory(2, ranks=ranks).load(2)
    if gradients[0] == (2, 1):
        resumed.train(3)
    else:
        resumed.step(3, weights="x" * ranks, between=["2", "x"], gradients=gradients[0])
        resumed.step(4, weights="y" * ranks, between=["x", "y"], gradients=gradients[1])
        resumed.save(4, weight="y")
    for story in (*fault_free, resumed):
        ending(story, story is resumed)
    killed = TrainingStory(ranks=ranks).train(last=3).killed()
    return judged(killed, resumed, fault_free=fault_free, resumes=True)


def write_tensor(path, name, *, off_by=0.0):
    def ending(story, is_resumed):
        sketch = [1, 1 + off_by * is_resumed, 1, 1, 1]
        story.write(path, more={"sketches": {name: sketch}}, **{name: "ab"[is_resumed]})

    return ending


@pytest.mark.parametrize(("path", "name"), [("ema.pt", "w"), ("metrics.pt", "loss_history")])
def test_a_tensor_that_differs_fails_whatever_it_is_called(path, name):
    finding = only(with_ending(write_tensor(path, name, off_by=0.1)), "resume")
    assert (finding.code, finding.site) == ("state-not-restored", None)
    assert f"at the end: {name} in {path} differs by about 5%" in finding.detail


def test_a_tensor_that_differs_by_rounding_passes():
    judgement = with_ending(write_tensor("ema.pt", "w", off_by=1e-7))
    assert passes(judgement)
    assert not judgement.warnings


@pytest.mark.parametrize(
    ("ending", "text"),
    [
        (
            lambda story, resumed: story.write("status.json", numbers={"n": 2 if resumed else 4}),
            "2, and not 4",
        ),
        (lambda story, resumed: story.write("series.npy", values="34" if resumed else "1234"), "series.npy"),
        (
            lambda story, resumed: story.write("plot.png", form="binary", numbers={"bytes": resumed}),
            "plot.png",
        ),
    ],
)
def test_what_leaves_training_as_it_was_is_a_warning(ending, text):
    judgement = with_ending(ending)
    [warning] = judgement.warnings
    assert (judgement.verdict, warning.code) == ("pass", "checkpoint-differs")
    assert text in warning.message


def test_text_is_left_out_and_listed():
    judgement = with_ending(
        lambda story, resumed: story.write("a.md", form="other", numbers={"bytes": resumed})
    )
    assert (judgement.verdict, judgement.warnings) == ("pass", ())
    assert "not compared, as they are text or are appended to: a.md" in judgement.notes


@pytest.mark.parametrize("keys", [{"w": "4"}, {"numbers": {"accuracy": 0.5}}])
def test_a_result_that_the_relaunch_never_writes_fails_at_its_line(keys):
    finding = only(with_ending(lambda story, resumed: resumed or story.write("result", **keys)), "resume")
    assert (finding.code, finding.message.rpartition("but ")[2]) == ("false-success", "result is missing")
    assert finding.site


def test_a_file_from_before_the_last_save_is_compared():
    def story_with_best(story, word):
        story.write("best.pt", w=word)
        return story

    fault_free = [story_with_best(TrainingStory().train(last=2), "a").train(3) for _ in range(2)]
    killed = story_with_best(TrainingStory().train(last=2), "a").killed()
    sound, overwriting = (TrainingStory(2).load(2).train(3) for _ in range(2))
    assert passes(judged(killed, sound, fault_free=fault_free, resumes=True))
    judgement = judged(killed, story_with_best(overwriting, "b"), fault_free=fault_free, resumes=True)
    assert "w in best.pt differs" in only(judgement, "resume").message


@pytest.mark.parametrize(
    ("ending", "text"),
    [
        (
            lambda story, resumed: story.write("ckpt-4/s.h5", form="binary", numbers={"bytes": resumed}),
            "format",
        ),
        (
            lambda story, _: story.write("ema.pt", w="a", more={"unreadable": ["q"]}),
            "cannot read q in ema.pt",
        ),
        (
            lambda story, _: story.emit("changed_files", paths=["out/__0_0.distcp"]),
            "cannot see the job write",
        ),
    ],
)
def test_what_could_not_be_compared_is_not_passed(ending, text):
    assert text in why_invalid(with_ending(ending))


@pytest.mark.parametrize(
    ("gradients", "off_by", "verdict"),
    [
        ([(2, 1 + 1e-7), (2, 1 + 1e-6)], 1e-6, "pass"),
        ([(2, 1 + 1e-7), (2, 1 + 1e-3)], 1e-3, "pass"),  # as under autocast
        ([(2, 1.001), (2, 1.001)], 0, "fail"),
        ([(2, 1 + 1e-7), (2, 1.5)], 0, "fail"),
        ([(2, 1 + 1e-7), (2, 1 + 1e-6)], 0.01, "fail"),
    ],
)
def test_rounding_excuses_only_differences_of_its_own_size(gradients, off_by, verdict):
    ending = write_tensor("ema.pt", "w", off_by=off_by)
    assert with_ending(ending, ranks=3, gradients=gradients).verdict == verdict


def test_rounding_does_not_excuse_a_count():
    def ending(story, is_resumed):
        story.write("ckpt-4/meta.json", numbers={"seen": 4_000_000 - is_resumed})

    [warning] = with_ending(ending, ranks=3, gradients=[(2, 1 + 1e-7), (2, 1 + 1e-6)]).warnings
    assert "is 3999999, and not 4000000" in warning.message
