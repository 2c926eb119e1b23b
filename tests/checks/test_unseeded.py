"""How a job that sets no seed is judged under `fixed_entropy`, on built histories."""

import pytest

from faultlab.protocol.entropy import UNSEEDED, UNUSED
from tests.checks.judging import only, passes
from tests.checks.training import STEPS, TrainingStory, judged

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
    assert only(judgement, "resume").code == "state-not-restored"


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
