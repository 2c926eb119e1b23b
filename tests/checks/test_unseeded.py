"""How a job that sets no seed is judged under `fixed_entropy`, on built histories."""

import pytest

from faultlab.checks import judge
from faultlab.history.model import History
from faultlab.protocol.entropy import UNSEEDED, UNUSED
from faultlab.scenario import Scenario
from tests.checks.judging import only, passes
from tests.checks.training import KILL, STEPS, TrainingStory, judged

SEEDED = {UNSEEDED: UNUSED, "Python": UNUSED, "torch": "0"}


class Launch(TrainingStory):
    """A launch with the given generators. `rows` returns the samples of a step, which come with no index."""

    def __init__(self, number=1, generators=None, *, seed="", rows=None, **fields):
        super().__init__(number, seed=seed)
        self.generators = generators or SEEDED | {UNSEEDED: f"launch {number}"}
        self.rows, self.fields = rows, fields

    def step(self, step, **samples):
        super().step(step, **{"generators": self.generators} | samples)
        for p in self.world if self.rows else ():
            batch = {"rows": self.rows(step, p), "is_fed": True, "is_drawn": False}
            self.emit("trained", p, batches=[batch | {k: new(step, p) for k, new in self.fields.items()}])


def resumed(first, second, after=2, last=STEPS):
    """Judge a relaunch that has the right weights, and departs from those of `first` in its first step."""
    second.load(after).seed = "other"
    second.step(after + 1, between=[str(after), "x"], optimizer=[str(after), "x"])
    fault_free = [first().train(last=last) for _ in range(2)]
    killed = first().train(last=after + 1).killed()
    return judged(killed, second.train(after + 2, last), fault_free=fault_free, resumes=True)


def made_up(launch):
    return lambda step, p: [1000 * launch + 10 * step + p]


def test_samples_that_each_launch_makes_up_are_a_warning_unless_the_job_has_seeded_them():
    judgement = resumed(lambda: Launch(rows=made_up(1)), Launch(2, rows=made_up(2)))
    assert passes(judgement)
    assert [warning.code for warning in judgement.warnings] == ["random-state"]
    judgement = resumed(lambda: Launch(1, SEEDED, rows=made_up(1)), Launch(2, SEEDED, rows=made_up(2)))
    assert only(judgement, "resume").code == "samples"


def test_unseeded_initial_weights_do_not_explain_a_departure_on_the_same_samples():
    judgement = resumed(lambda: Launch(rows=made_up(1)), Launch(2, rows=made_up(1)))
    assert only(judgement, "resume").code == "state-not-restored"


def epochs_of(samples):
    """Divide 16 samples among two ranks, in epochs of four steps."""
    return lambda step, p: list(samples)[p::2][(step - 1) % 4 * 2 :][:2]


@pytest.mark.parametrize("fields", [{}, {"indices": epochs_of(range(16))}])
def test_a_split_that_is_made_by_hand_and_drawn_anew_fails(fields):
    def judged_with(samples):
        second = Launch(2, rows=epochs_of(samples), **fields)
        return resumed(lambda: Launch(rows=epochs_of(range(100, 116)), **fields), second, after=4, last=8)

    finding = only(judged_with([*range(120, 124), *range(111, 99, -1)]), "resume")
    assert (finding.code, "split its data set anew" in finding.message) == ("samples", True)
    assert passes(judged_with(range(115, 99, -1)))  # Only the order is new.
    assert passes(judged_with(range(116, 100, -1)))  # `drop_last` has left out another sample.
    assert passes(judged_with(range(200, 216)))  # The job makes its samples up.


def test_a_list_that_is_shuffled_anew_within_an_epoch_fails_although_the_indices_are_right():
    def judged_with(samples):
        keys = {"indices": epochs_of(range(16))}
        second = Launch(2, rows=epochs_of(samples), **keys)
        return resumed(lambda: Launch(rows=epochs_of(range(100, 116)), **keys), second, after=2, last=8)

    shuffled = [108, 109, 110, 111, 112, 113, 114, 115, 102, 101, 104, 103, 106, 105, 100, 107]
    assert "shuffled its data set anew" in only(judged_with(shuffled), "resume").message
    assert passes(judged_with(range(200, 216)))


def started_over(first, second, last=STEPS):
    fault_free = [first().train() for _ in range(2)]
    return judged(
        first().train(last=1).killed(), second.train(last=last), fault_free=fault_free, resumes=True
    )


def test_a_job_that_starts_over_may_have_other_weights_only_if_it_has_other_numbers():
    assert passes(judgement := started_over(Launch, Launch(2, seed="other")))
    assert "started over and sets no seed" in judgement.notes[0]
    assert passes(started_over(lambda: Launch(1, SEEDED), Launch(2, SEEDED | {"torch": "1"}, seed="other")))
    finding = only(started_over(lambda: Launch(1, SEEDED), Launch(2, SEEDED, seed="other")), "resume")
    assert "started over; against an uninterrupted run" in finding.message


def test_a_job_that_starts_over_with_other_numbers_and_stops_earlier_is_not_judged():
    judgement = started_over(Launch, Launch(2, seed="other"), last=2)
    assert (judgement.verdict, judgement.findings) == ("invalid", ())


def test_a_result_of_unseeded_numbers_that_the_job_never_reads_is_only_a_warning():
    def judged_with(generators):
        def ending(story, word):
            story.write("samples.pt", images=word)
            return story

        fault_free = [ending(Launch(1, generators).train(), "a") for _ in range(2)]
        second = ending(Launch(2, generators).load(2).train(3), "b")
        return judged(
            Launch(1, generators).train(last=3).killed(), second, fault_free=fault_free, resumes=True
        )

    assert passes(judgement := judged_with(None))
    assert [warning.code for warning in judgement.warnings] == ["checkpoint-differs"]
    assert only(judged_with(SEEDED), "resume").code == "state-not-restored"


def test_a_slip_after_a_second_resume_is_not_also_blamed_on_the_numbers_of_the_first():
    rows = made_up(1)
    third = Launch(3, rows=lambda step, p: rows(step - 2, p)).load(4)
    third.seed = "other"
    third.step(5, between=["4", "x"], optimizer=["4", "x"])
    launches = Launch(rows=rows).train(last=3).killed(), Launch(2, rows=rows).load(2).train(3, 5).killed()
    fault_free = [Launch(rows=rows).train(last=8).history() for _ in range(2)]
    history = History([story.launch() for story in (*launches, third.train(6, 8))], fault_free)
    second = {"faults": [KILL], "expect": {"resumes": True}}
    judgement = judge(Scenario(run="train.py", faults=[KILL], then=[second]), history)
    assert (only(judgement, "resume").code, judgement.warnings) == ("samples", ())
