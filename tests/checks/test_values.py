"""The checks on what a run leaves behind: values, baseline, dump and store."""

import pytest

from faultlab.checks import judge, values_of
from faultlab.history.model import History
from tests.checks.judging import KILL, judged, killed, only, passes, scenario_for, under_torchrun, why_invalid
from tests.history.builder import Story


def having(*values):
    story = Story(len(values))
    for rank, value in enumerate(values):
        if value is not ...:
            story.value(rank, "x", value)
    return story


def stating(story, baselines=(), regexes=None, **expect):
    scenario = scenario_for(story, expect=expect, values=regexes or {})
    return judge(scenario, story.history(baselines=[baseline.history() for baseline in baselines]))


@pytest.mark.parametrize(
    ("text", "value"),
    [("5", 5), ("-0.50", -0.5), ("1e-05", 1e-5), ("12e345", "12e345"), ("0123", "0123"), ("ok", "ok")],
)
def test_the_last_match_becomes_a_value(text, value):
    story = having(1, 1)
    story.output(0, f"y=9\ny={text}\n")
    found = values_of(scenario_for(story, values={"y": r"y=(\S+)"}), story.launch().ranks[0])
    assert found == {"x": 1, "y": value}
    assert type(found["y"]) is type(value)


@pytest.mark.parametrize(
    ("value", "wanted", "fine"),
    [
        (6.0, {"equals": 6}, True),
        (6, {"equals": "6"}, True),
        ("007", {"equals": 7}, True),
        ("True", {"equals": True}, True),
        ([1, 2.0], {"equals": (1, 2)}, True),
        (0, {"equals": 1}, False),
        (5, {"min": 5, "max": 5}, True),
        (4, {"min": 5}, False),
        (6, {"max": 5}, False),
        (float("nan"), {"max": 5}, False),
        ("high", {"min": 5}, False),
    ],
)
def test_bounds(value, wanted, fine):
    judgement = stating(having(value, value), values={"x": wanted})
    assert passes(judgement) if fine else only(judgement, "values").ranks == (0, 1)


def test_a_recorded_value_is_asked_of_every_survivor_and_of_no_victim():
    assert only(stating(having(1, ...), values={"x": {"min": 0}}), "values").ranks == (1,)
    story, waits = killed(3)
    story.value(1, "x", "stale")
    for rank in (0, 2):
        story.value(rank, "x", 1)
    story.fail(*waits)
    assert passes(judged(story, KILL, agree="x"))


def test_a_printed_value_may_come_from_rank_0_alone_but_not_from_nobody():
    story, keys = Story(), {"regexes": {"x": r"x=(\d+)"}, "values": {"x": {"equals": 3}}}
    assert "missing on ranks 0, 1" in only(stating(story, **keys), "values").message
    story.output(0, "x=3")
    assert passes(stating(story, **keys))
    assert only(stating(story, agree="x", **keys), "values").ranks == (1,)


def test_disagreement_blames_the_minority():
    finding = only(stating(having("a", "b", "a"), agree="x"), "values")
    assert finding.message == "the ranks disagree on 'x': 'b' on rank 1 and 'a' on ranks 0, 2"
    assert finding.culprits == (1,)


def test_one_survivor_has_nobody_to_agree_with():
    story, waits = killed()
    story.value(0, "x", 1)
    story.fail(*waits)
    assert "nothing to compare" in why_invalid(judged(story, KILL, agree="x"))


def test_baseline_compares_rank_by_rank():
    baselines = [having(1, 2), having(1, 2)]
    assert passes(stating(having(1, 2), baselines, same_as_baseline="x"))
    finding = only(stating(having(1, 1), baselines, same_as_baseline="x"), "baseline")
    assert finding.message == "'x' is 1 on rank 1, but 2 without faults"
    assert "missing" in only(stating(having(1, ...), baselines, same_as_baseline="x"), "baseline").message


@pytest.mark.parametrize(
    ("baselines", "said"),
    [([], "no fault-free run"), ([(1, 1), (2, 2)], "disagree"), ([(..., ...)], "has no 'x'")],
)
def test_baselines_that_prove_nothing(baselines, said):
    assert said in why_invalid(
        stating(having(1, 1), [having(*one) for one in baselines], same_as_baseline="x")
    )


@pytest.mark.parametrize("op", ["step", "all_reduce"])
@pytest.mark.parametrize(("done", "verdict"), [(5, "pass"), (3, "pass"), (2, "invalid"), (0, "invalid")])
def test_a_baseline_that_found_its_work_done_proves_nothing(op, done, verdict):
    def working(count):
        story = having(1)
        for _ in range(count):
            story.call(0, op)
        return story

    assert stating(working(5), [working(done)], same_as_baseline="x").verdict == verdict


def test_steps_that_are_taken_again_after_a_fault_say_nothing_of_the_baseline():
    story, baseline = having(1), having(1)
    baseline.call(0, "step")
    story.fault(0, 0, at="step")
    for _ in range(5):
        story.call(0, "step")
    retried = {"do": "raise", "rank": 0, "at": "step"}
    scenario = scenario_for(story, retried, expect={"same_as_baseline": "x"})
    assert passes(judge(scenario, story.history(baselines=[baseline.history()])))


@pytest.mark.parametrize("key", ["agree", "same_as_baseline"])
def test_what_was_not_read_or_not_returned_is_not_compared(key):
    story = having(*[{"model": "unreadable: Linear()"}] * 2)
    assert "could not be read" in why_invalid(stating(story, [story], **{key: "x"}))
    story = having(None, None)
    for rank in story.world:
        story.value(rank, "result", None)
    assert "returns None" in why_invalid(stating(story, [story], **{key: "result"}))
    assert passes(stating(story, [story], **{key: "x"}))


def test_a_baseline_that_crashed_proves_nothing():
    baseline = having(1, 1)
    baseline.crash(0)
    assert "did not end well" in why_invalid(stating(having(1, 1), [baseline], same_as_baseline="x"))


@pytest.mark.parametrize(
    ("state", "verdict"),
    [("whole", "pass"), ("torn", "fail"), ("stale", "fail"), ("missing", "fail"), (None, "invalid")],
)
def test_dump(state, verdict):
    story = Story()
    if state:
        story.emit("dump", 0, path="trace_0", state=state)
    judgement = judged(story, ranks={0: {"dump": "trace_${rank}"}})
    assert judgement.verdict == verdict
    assert all(finding.check == "dump" and "trace_0" in finding.message for finding in judgement.findings)


@pytest.mark.parametrize(
    ("bounds", "verdict"),
    [
        ({"key": "*role_info*", "by": "launchers", "min": 1, "max": 1}, "pass"),
        ({"key": "*role_info*", "max": 0}, "fail"),
        ({"key": "*assigned*", "max": 0}, "pass"),
        ({"min": 3}, "fail"),
        ({"by": "ranks", "max": 0}, "invalid"),
    ],
)
def test_store_ops(bounds, verdict):
    story, launcher = under_torchrun()
    for key in ("/job/role_info/0", "/job/barrier"):
        story.finish(story.block(launcher, "store.set", keys=[key]))
    judgement = judged(story, command="x", store_ops=bounds)
    assert judgement.verdict == verdict
    assert all(finding.check == "store" for finding in judgement.findings)


@pytest.mark.parametrize(
    ("bounds", "verdict"),
    [
        ({"max": 5}, "invalid"),
        ({"min": 5}, "invalid"),
        ({"max": 0}, "fail"),
        ({"key": "mine", "max": 5}, "pass"),
    ],
)
def test_store_ops_when_gloos_own_calls_were_not_seen(bounds, verdict):
    story = Story()
    story.emit("unseen_rendezvous", 0)
    story.finish(story.block(0, "store.set", keys=["mine"]))
    assert judged(story, store_ops=bounds).verdict == verdict


@pytest.mark.parametrize(
    ("keys", "resumed_to", "verdict"),
    [({}, 1, "pass"), ({}, 2, "fail"), ({"env": {"STEPS": "9"}}, 2, "pass"), ({"run": "more.py"}, 1, "fail")],
)
def test_a_plain_relaunch_is_compared_with_the_uninterrupted_launch(keys, resumed_to, verdict):
    def launches(*values):
        stories = [Story(number=number) for number in (1, 2)]
        for story, value in zip(stories, values, strict=True):
            for rank in story.world:
                story.value(rank, "x", value)
        return [story.launch() for story in stories]

    scenario = scenario_for(Story(), then=[{"expect": {"same_as_baseline": "x"}, **keys}])
    assert judge(scenario, History(launches(0, resumed_to), [History(launches(1, 2))])).verdict == verdict


@pytest.mark.parametrize(("second", "verdict"), [(1, "pass"), (2, "invalid")])
def test_jobs_that_share_rank_numbers_are_compared_only_if_they_agree(second, verdict):
    story = Story(0)
    for port, value in (("1", 1), ("2", second)):
        job = [story.rank(rank, 2, launcher=0) for rank in range(2)]
        story.init(job, store=port)
        for p in job:
            story.value(p, "x", value)
    scenario = scenario_for(story, command="both.sh", expect={"same_as_baseline": "x"})
    assert judge(scenario, story.history(baselines=[story.history()])).verdict == verdict
