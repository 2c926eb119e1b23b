"""Ranks that never met, and a `ranks` that is not what ran."""

import pytest

from faultlab.checks import judge
from tests.checks.judging import KILL, judged, passes, scenario_for, under_torchrun, why_invalid
from tests.history.builder import Story


def test_ranks_that_never_met_prove_nothing():
    assert "never met" in why_invalid(judged(Story(init=False)))
    assert passes(judged(Story(1, init=False)))


def test_groups_of_one_are_no_meeting_even_after_a_fault():
    story = Story(init=False)
    for rank in story.world:
        story.init([rank], store=str(29500 + rank))
    story.fault(0, 1, at="all_reduce", group=1)
    story.exit(1, signal="SIGKILL")
    assert "never met" in why_invalid(judged(story, KILL))


@pytest.mark.parametrize(("addresses", "verdict"), [(("/a", "/a"), "pass"), (("/a", "/b"), "invalid")])
def test_a_shared_store_is_a_meeting(addresses, verdict):
    story = Story(init=False)
    for rank, address in enumerate(addresses):
        story.emit("store", rank, kind="FileStore", address=address, hosted=False)
    assert judged(story).verdict == verdict


@pytest.mark.parametrize(("tried", "verdict"), [(True, "pass"), (False, "invalid")])
def test_a_fault_explains_no_meeting_only_if_a_rank_tried(tried, verdict):
    story = Story(init=False)
    story.fault(0, 1, at="start")
    story.exit(1, signal="SIGKILL")
    if tried:
        story.fail(story.block(0, "init"))
    assert judged(story, KILL | {"at": "start"}).verdict == verdict


@pytest.mark.parametrize(
    ("stated", "verdict"), [({}, "pass"), ({"ranks": 3}, "pass"), ({"ranks": 2}, "invalid")]
)
def test_ranks_beside_a_command_must_be_what_it_ran(stated, verdict):
    story, _ = under_torchrun(3)
    assert judge(scenario_for(story, command="torchrun", **stated), story.history()).verdict == verdict


def test_a_later_command_does_not_inherit_ranks():
    scenario = scenario_for(Story(2), then=[{"command": "torchrun"}])
    assert passes(judge(scenario.launches()[1], under_torchrun(3)[0].history()))
