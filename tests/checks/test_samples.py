"""Which samples a resume repeated or skipped, on built histories."""

import random

import pytest

from faultlab.checks import samples
from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.findings import Note
from faultlab.protocol.events import Site
from faultlab.scenario import Scenario
from faultlab.training.ledger import first_other_input
from faultlab.training.model import Training
from tests.checks.training import TrainingStory

BATCHES, EPOCHS = 4, 3  # A batch has two samples.
STEPS = BATCHES * EPOCHS


class Data:
    """Plans a launch's batches. A plan has an item for each step, and that has a batch for each rank."""

    def __init__(self, ranks=2, *, seed=0, has_indices=True, has_loader=True, **facts):
        self.ranks, self.seed, self.facts = ranks, seed, facts
        self.has_indices, self.has_loader = has_indices and has_loader, has_loader

    def epoch(self, order, skip=0, **facts):
        """Return one pass. `order` seeds its shuffle, and None leaves it unshuffled."""
        indices = list(range(2 * BATCHES * self.ranks))
        if order is not None:
            random.Random(f"{self.seed} {order}").shuffle(indices)
        shares = [indices[rank :: self.ranks] for rank in range(self.ranks)]
        loader_pass = {"dataset": "Images", **self.facts, **facts}
        return [
            [self.batch(share[2 * at : 2 * at + 2], loader_pass, at, at == skip) for share in shares]
            for at in range(skip, BATCHES)
        ]

    def batch(self, indices, loader_pass, position, is_drawn):
        batch = {"rows": [100 + index for index in indices], "is_fed": True, "is_drawn": is_drawn}
        if self.has_loader:
            batch |= {"loader_pass": loader_pass, "position": position}
        return batch | ({"indices": indices} if self.has_indices else {})

    def epochs(self, *orders):
        return [step for order in orders for step in self.epoch(order)]

    def numbered(self, first=0, skip=0, **facts):
        """Return the epochs from `first` on, of a sampler that is told its epoch."""
        facts = {"is_epoch_unset": False} | facts
        passes = (self.epoch(e, skip * (e == first), epoch=e, **facts) for e in range(first, EPOCHS))
        return [step for steps in passes for step in steps]

    def stream(self, first=0, *, is_drawn=False):
        """Return batches of which no two are alike."""
        source = {"dataset": "Stream", **self.facts}
        return [
            [self.batch([50 * rank + 2 * at, 50 * rank + 2 * at + 1], source, at - first, is_drawn)
             for rank in range(self.ranks)]
            for at in range(first, first + STEPS)
        ]  # fmt: skip


def launch(plan, after=0, last=STEPS, number=1):
    """Return a launch that resumes `after` a step, saves after every second step, and stops at `last`."""
    story, numbers = TrainingStory(number, ranks=len(plan[0])), {}
    if after:
        story.load(after)
    for step, batches in zip(range(after + 1, last + 1), plan, strict=False):
        story.step(step)
        for p, batch in zip(story.world, batches, strict=True):
            if source := batch.get("loader_pass"):
                source = source | {"number": numbers.setdefault(id(source), len(numbers))}
            story.emit("trained", p, batches=[batch | ({"loader_pass": source} if source else {})])
        if step % 2 == 0:
            story.save(step)
    return (story if last == STEPS else story.killed()).launch()


def job(usual, *resumes, fault_free=None):
    """Each of `resumes` is the step of a checkpoint, and the plan from there. One step is lost before it."""
    first = Training([launch((fault_free or [usual])[0])])
    runs = [first, Training([launch((fault_free or [usual])[-1])], first)]
    stages, ends = [(0, usual), *resumes], [*(after + 1 for after, _ in resumes), STEPS]
    launches = [
        launch(plan, after, last, number)
        for number, ((after, plan), last) in enumerate(zip(stages, ends, strict=True), 1)
    ]
    return Training(launches, first), runs


def results(usual, *resumes, **keys):
    training, runs = job(usual, *resumes, **keys)
    facts = LaunchFacts(Scenario(run="train.py"), training.launches[-1])
    return list(samples.findings(facts, training, runs))


def changed(plan, **fields):
    return [[batch | {key: new(batch) for key, new in fields.items()} for batch in step] for step in plan]


def augmented(plan, noise):
    return changed(plan, rows=lambda batch: [row + noise for row in batch["rows"]], is_drawn=lambda _: True)


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("after", [4, 6])
def test_a_job_that_goes_on_with_the_next_batch_is_sound(ranks, after):
    data = Data(ranks)
    assert results(data.numbered(), (after, data.numbered(*divmod(after, BATCHES)))) == []


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_a_restarted_epoch_repeats_its_first_samples(ranks):
    data = Data(ranks)
    [finding] = results(data.numbered(), (6, data.numbered(1)))
    assert (finding.check, finding.code, finding.site) == ("resume", "samples", None)
    assert finding.ranks == tuple(range(ranks))
    assert "trained on again: rank 0 goes back in step 7 to the batch of step 5" in finding.message
    a, b, c, d = (index for step in data.numbered(1)[:2] for index in step[0]["indices"])
    assert finding.detail[0] == f"rank 0 repeated 4 samples, by index: {a}, {b}, {c} and {d}"


def test_a_skipped_batch_is_named_and_has_the_same_signature():
    data = Data()
    [finding] = results(data.numbered(), (4, data.numbered(1, skip=1)))
    a, b = data.numbered(1)[0][0]["indices"]
    assert "skipped: rank 0 goes on in step 5 with the batch of step 6" in finding.message
    assert finding.detail[0] == f"rank 0 skipped 2 samples, by index: {a} and {b}"
    assert finding.signature == results(data.numbered(), (2, data.numbered()))[0].signature


def test_a_job_may_not_drop_the_rest_of_its_epoch_or_skip_in_later_epochs():
    data = Data()
    [finding] = results(data.numbered(), (6, data.numbered(2)))
    assert "goes on in step 7 with the batch of step 9" in finding.message
    [finding] = results(data.numbered(), (6, data.numbered(1, 2)[:2] + data.numbered(2, 2)))
    assert "goes on in step 9 with the batch of step 11" in finding.message


def test_skipping_in_a_later_pass_is_told_from_resuming_at_the_wrong_batch():
    data = Data()
    assert samples.skips_in_later_pass(
        *job(data.numbered(), (6, data.numbered(1, 2)[:2] + data.numbered(2, 2)))
    )
    assert not samples.skips_in_later_pass(*job(data.numbered(), (4, data.numbered(1, skip=1))))


@pytest.mark.parametrize("skip", [0, 2])
def test_the_hint_for_a_wrong_epoch_follows_from_the_call_of_set_epoch(skip):
    data = Data()
    [never] = results(data.numbered(), (4 + skip, data.numbered(0, skip, is_epoch_unset=True)))
    [wrong] = results(data.numbered(), (4 + skip, data.numbered(0, skip, set_epoch=["train.py", 9])))
    assert f"is in epoch 0 in step {5 + skip}, and not in epoch 1" in never.message
    assert ("set_epoch" in never.hint, never.site) == (True, None)
    assert ("set_epoch" in wrong.hint, wrong.site) == (False, Site("train.py", 9))


@pytest.mark.parametrize(("skip", "site"), [(2, Site("train.py", 9)), (1, None)])
def test_set_epoch_is_not_blamed_if_the_job_also_skips_to_a_wrong_batch(skip, site):
    data = Data()
    [finding] = results(data.numbered(), (6, data.numbered(0, skip, set_epoch=["train.py", 9])))
    assert finding.site == site


def test_a_second_resume_that_rewinds_is_named():
    data = Data()
    [finding] = results(data.stream(), (4, data.stream(4)), (6, data.stream(2)))
    assert finding.message.startswith("after a second resume from step 6, samples are trained on again")
    assert "The first resume was right" in finding.hint
    assert results(data.stream(), (4, data.stream(4)), (6, data.stream(6))) == []


def test_ranks_may_not_take_the_position_of_rank_0():
    data = Data(3)
    [finding] = results(data.numbered(), (4, [[step[0]] * 3 for step in data.numbered(1)]))
    assert finding.ranks == (1, 2)
    assert "rank 1 trains on the samples of rank 0 from step 5 on" in finding.message


@pytest.mark.parametrize("keys", [{}, {"has_indices": False}, {"has_loader": False}])
@pytest.mark.parametrize("is_seeded", [True, False])
def test_another_shuffle_is_sound_only_at_the_start_of_an_epoch(keys, is_seeded):
    data = Data(**keys)
    usual, orders = data.epochs(0, 1, 2), (0, 1) if is_seeded else (7, 8)
    fault_free = [usual if is_seeded else Data(seed=seed, **keys).epochs(0, 1, 2) for seed in (1, 2)]
    assert results(usual, (4, data.epochs(*orders)), fault_free=fault_free) == []
    for skip in (0, 2):
        resumed = data.epoch(orders[0], skip) + data.epoch(orders[1])
        [finding] = results(usual, (6, resumed), fault_free=fault_free)
        assert "samples are trained on again" in finding.message


def test_the_rest_of_an_epoch_may_come_in_another_order():
    data = Data()
    assert results(data.epochs(0, 1, 2), (6, data.epoch(1, 2)[::-1] + data.epoch(2))) == []


def test_a_restarted_stream_is_found_unless_its_batches_are_drawn_at_random():
    data = Data(has_indices=False)
    [finding] = results(data.stream(), (4, data.stream()))
    assert finding.detail[0] == "rank 0 repeated 8 samples, known by their content"
    assert results(data.stream(is_drawn=True), (4, data.stream(is_drawn=True))) == []
    drawn = Data(with_replacement=True)
    assert results(drawn.stream(), (4, drawn.stream())) == []


def test_a_split_that_is_drawn_anew_is_found_and_a_subset_that_skips_ahead_is_not():
    usual = Data(split=[16, 1]).epochs(0, 1, 2)
    [finding] = results(usual, (4, Data(seed=1, split=[16, 2]).epochs(1, 2)))
    assert "trains on another subset of the data set" in finding.message
    assert results(usual, (6, Data(split=[8, 2]).epoch(1, 2) + usual[8:])) == []


def test_a_data_set_may_keep_an_offset_of_its_own():
    data = Data()
    resumed = changed(data.stream(4), indices=lambda batch: [index - 8 for index in batch["indices"]])
    assert results(data.stream(), (4, resumed)) == []


def test_augmentation_changes_the_input_but_not_the_samples():
    data = Data()
    usual, resumed = augmented(data.numbered(), 1000), augmented(data.numbered(1), 2000)
    assert results(usual, (4, resumed)) == []
    assert first_other_input(*job(usual, (4, resumed))) == (5, (0, 0), True)
    assert first_other_input(*job(usual, (6, resumed))) == (7, (0, 0), False)
    assert first_other_input(*job(usual, (4, usual[4:]))) is None
    assert first_other_input(*job(usual, (4, resumed), fault_free=[usual, augmented(usual, 1)])) is None
    assert results(usual, (6, resumed))


def test_batches_that_may_have_been_read_ahead_are_not_compared():
    data, fields = Data(), {"is_fed": lambda _: False, "is_ambiguous": lambda _: True}
    [note] = results(changed(data.numbered(), **fields), (6, changed(data.numbered(1), **fields)))
    assert isinstance(note, Note)
