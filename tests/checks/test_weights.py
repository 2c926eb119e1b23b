"""The checks `divergence` and `finite`."""

from types import SimpleNamespace

import pytest

from faultlab.history.model import Weights
from tests.checks.judging import only, passes, why_invalid
from tests.checks.training import KILL, TrainingStory, digest, judged
from tests.history.builder import WORLD, Story, site

AGREE = {"faults": (), "replicas_agree": True}


class Job(TrainingStory):
    """Ranks that each hold one parameter. A word such as "ab" gives each rank's value as one letter."""

    def __init__(self, number=1, *, ddp=False, ranks=2):
        super().__init__(number, ranks=ranks)
        self.weights = "0" * ranks
        self.layouts = [self.layout(p, groups=[WORLD if ddp else None]) for p in self.world]

    def layout(self, p, **fields):
        n = next(self._numbers)
        described = {"shapes": [[2, 2]], "sites": [site(7)], "buffers": ["Net.running_var"]}
        self.emit("parameters", p, n=n, names=["Net.weight"], **described, **fields)
        return n

    def exchange(self, *, becomes=None, shape=(2, 2), **detail):
        self.collective(shapes=[list(shape)], **detail)
        self.weights = becomes or self.weights
        return self

    def update(self, after, gradients="xyzw", *, non_finite=None, rates="1111"):
        """Take a step on each rank whose letter in `after` is not a dash."""
        for p, old, new, gradient in zip(self.world, self.weights, after, gradients, strict=False):
            if new == "-":
                continue
            self.done(p, "step", line=12)
            samples = {"weights": [old, new], "optimizer": ["", ""], "gradients": [1, ord(gradient)]}
            samples |= {"epsilon": 1e-7, "rates": f"0.{rates[p]}", "generators": {}}
            found = [[0, non_finite]] if non_finite else []
            fields = {"digests": digest(new), "gradients": digest(gradient), "non_finite": found}
            self.emit("weights", p, parameters=self.layouts[p], step=samples, **fields)
        self.weights = "".join(
            old if new == "-" else new for old, new in zip(self.weights, after, strict=True)
        )
        return self

    def reduced(self, *steps, **detail):
        for after in steps:
            self.exchange(**detail).update(after, "gggg")
        return self

    def ends(self):
        for p, word in zip(self.world, self.weights, strict=True):
            self.emit(
                "weights", p, parameters=self.layout(p, groups=[None]), digests=digest(word), non_finite=[]
            )
        return self


def stepped(*weights):
    story = TrainingStory()
    for step, words in enumerate(weights, 1):
        story.step(step, weights=words)
    return story


def test_replicas_that_differ_are_named_with_the_step():
    finding = only(judged(stepped("aa", "bc", "de"), **AGREE), "divergence")
    assert "from step 2 on: Net.weight is not the same on rank 0 and rank 1" in finding.message
    assert finding.code == "replicas-differ"


def test_replicas_that_are_averaged_in_the_end_agree():
    assert passes(judged(stepped("aa", "bc", "dd"), **AGREE))


@pytest.mark.parametrize("key", ["replicas_agree", "finite"])
def test_a_job_with_no_weights_is_not_tested(key):
    assert f"`{key}` was not tested" in why_invalid(judged(Story(), faults=(), **{key: True}))


def test_weights_with_one_reduced_gradient_are_replicas():
    assert "replicas agree" in judged(Job().reduced("aa", "bb"), **AGREE).checked
    job = Job(ranks=3)
    job.weights = "001"
    finding = only(judged(job.reduced("aab", "ccd"), **AGREE), "divergence")
    assert (finding.culprits, finding.site.line) == ((2,), 7)
    assert "Broadcast the weights" in finding.hint


@pytest.mark.parametrize(
    ("shape", "gradients"),
    [((2, 2), "xy"), ((1,), "gg"), ((8, 2), "gg")],
    ids=["shards", "an ensemble that reduces its loss", "a bias beside reduced activations"],
)
def test_other_weights_of_one_name_and_shape_are_no_replicas(shape, gradients):
    job = Job().exchange(shape=shape).update("ab", gradients).exchange(shape=shape).update("cd", gradients)
    assert "was not tested" in why_invalid(judged(job, **AGREE))


@pytest.mark.parametrize(("scatters", "verdict"), [(True, "invalid"), (False, "fail")])
def test_shards_whose_gradients_are_equal_by_chance_are_no_replicas(scatters, verdict):
    job = Job()
    job.weights = "pq"
    if scatters:
        job.collective("reduce_scatter")
    assert judged(job.reduced("ab", "cd"), **AGREE).verdict == verdict


@pytest.mark.parametrize("steps", [("aa", "b-", "cd"), ("aa", "b-")], ids=["in the middle", "at the end"])
def test_a_step_that_one_rank_skips_is_blamed(steps):
    finding = only(judged(Job().reduced(*steps), **AGREE), "divergence")
    assert (finding.detail, finding.site.line) == (("rank 1 had skipped a step",), 12)


def test_a_kill_between_the_steps_of_two_ranks_is_no_difference():
    assert passes(judged(Job().reduced("aa", "b-").killed(), replicas_agree=True))


def test_a_load_on_one_rank_is_blamed():
    job = Job(2, ddp=True)
    job.done(0, "read:ckpt-2/model.pt", line=9)
    job.weights = "20"
    first = TrainingStory().train(last=2).killed()
    judgement = judged(first, job.reduced("ab", native=True), resumes=True, replicas_agree=True)
    assert only(judgement, "divergence").site.line == 9


@pytest.mark.parametrize(("becomes", "verdict"), [("mm", "pass"), (None, "fail")])
def test_the_weights_count_as_they_are_after_a_last_averaging(becomes, verdict):
    job = Job(ddp=True).update("ab").exchange(becomes=becomes).ends()
    assert judged(job, **AGREE).verdict == verdict


def test_an_averaging_whose_result_was_not_seen_is_no_pass():
    assert "did not see whether" in why_invalid(judged(Job(ddp=True).update("ab").exchange(), **AGREE))


def test_loading_one_checkpoint_at_the_end_does_not_hide_a_difference():
    job = Job(ddp=True).update("ab")
    job.weights = "aa"
    assert "not its `.module`" in only(judged(job.ends(), **AGREE), "divergence").hint


@pytest.mark.parametrize("bypass", [{"bypass": site(9)}, {}])
def test_the_call_that_bypasses_ddp_is_blamed(bypass):
    job = Job(ddp=True).update("ab")
    job.emit("trained", 0, batches=[{"rows": [1], "is_fed": True, "is_drawn": False, **bypass}])
    finding = only(judged(job.ends(), **AGREE), "divergence")
    assert (finding.site and finding.site.line) == (9 if bypass else None)


@pytest.mark.parametrize(("ranks", "line"), [([0], 9), ([0, 1], None)])
def test_a_scheduler_that_only_some_ranks_step_is_blamed(ranks, line):
    job = Job(ddp=True).reduced("aa")
    for p in ranks:
        job.emit("restore", p, what="scheduler step", site=site(9))
    finding = only(judged(job.exchange().update("bc", "gg", rates="12").ends(), **AGREE), "divergence")
    assert "learning rate" in finding.hint
    assert (finding.site and finding.site.line) == line


def test_one_rank_may_change_its_weights_after_the_last_step():
    assert passes(judged(Job().reduced("aa").exchange(becomes="ha").ends(), **AGREE))


def test_local_sgd_may_end_between_two_averagings():
    job = Job(ddp=True).update("ab").exchange(becomes="mm").update("cd").update("ef").ends()
    judgement = judged(job, **AGREE)
    assert passes(judgement)
    assert "only now and then" in judgement.notes[0]


def test_local_sgd_that_is_killed_before_it_averages_does_not_fail():
    judgement = judged(Job(ddp=True).update("ab").killed(), faults=[KILL], replicas_agree=True)
    assert "did not see whether" in why_invalid(judgement)


def test_last_steps_without_a_reduction_are_a_warning():
    judgement = judged(Job().reduced("aa").update("bc"), **AGREE)
    assert [finding.code for finding in judgement.warnings] == ["replicas-differ"]
    assert not judgement.findings


@pytest.mark.parametrize(("savers", "warnings"), [("a", 1), ("ab", 0)])
def test_separate_copies_of_which_one_is_saved_are_a_warning(savers, warnings):
    job = Job().update("ab")
    for p, word in enumerate(savers):
        job.write(f"{p}.pt", p, weight=word)
    judgement = judged(job, **AGREE)
    assert (judgement.findings, len(judgement.warnings)) == ((), warnings)


def test_final_weights_must_be_finite_unless_the_job_fails():
    story, failing = TrainingStory().train(), TrainingStory().train()
    for each in (story, failing):
        each.step(5, non_finite="infinity")
    finding = only(judged(story, faults=(), finite=True), "finite")
    assert finding.detail == ("Net.weight on rank 0 was the first, after its step 5",)
    assert finding.code == "non-finite-weights"
    assert passes(judged(failing.killed(), finite=True))


def test_a_parameter_that_is_infinite_from_the_start_is_a_mask():
    job = Job().update("aa", non_finite="infinity")
    job.write("out.pt", non_finite={"weight": "infinity"}, weight="a")
    assert passes(judged(job, faults=(), finite=True))


@pytest.mark.parametrize(("entry", "verdict"), [("model.weight", "fail"), ("batch", "pass")])
def test_a_job_that_goes_back_to_finite_weights_must_not_have_saved_the_others(entry, verdict):
    job = Job().update("aa").update("nn", non_finite="NaN")
    job.write("out.pt", non_finite={entry: "NaN"}, **{entry: "x"})
    assert judged(job.ends(), faults=(), finite=True).verdict == verdict


@pytest.mark.parametrize(
    ("tensors", "non_finite", "verdict"),
    [
        ({"weight": "4", "running_var": "x"}, {"running_var": "NaN"}, "fail"),
        ({"weight": "4", "bias": "x"}, {"bias": "infinity"}, "pass"),
        ({"weight": "4", "losses": "x"}, {"losses": "NaN"}, "pass"),
        ({"weight": "4", "any_name": "x"}, {"any_name": "NaN"}, "pass"),
        ({"weight": "4", "gradients.weight": "x"}, {"gradients.weight": "NaN"}, "pass"),
        ({"batch": "x"}, {"batch": "NaN"}, "pass"),
    ],
)
def test_beside_finite_weights_only_a_nan_in_the_model_counts(tensors, non_finite, verdict):
    job = Job().update("44")
    job.write("out.pt", non_finite=non_finite, **tensors)
    assert judged(job, faults=(), finite=True).verdict == verdict


@pytest.mark.parametrize(
    ("saved", "holds"), [("state_dict.{}", True), ("optimizer.{}.exp_avg", False), ("teacher_{}", False)]
)
def test_the_weights_of_a_module_inside_others_are_known_in_a_file_by_their_names(saved, holds):
    names = ["fc.weight", "fc.bias"]
    parameters = SimpleNamespace(names=[f"Task.inner.module.{name}" for name in names])
    weights = Weights(0, parameters, digest(1) + digest(2), {}, None)
    tensors = {saved.format(name): f"float32[1] {digest(3)}" for name in names}
    content = SimpleNamespace(tensors=tensors, digests=dict.fromkeys(tensors, digest(3)))
    assert weights.are_in(content) is holds
