"""Generated programs, played by a model of gloo's matching, with one rank at fault."""

from collections import defaultdict

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.checks.judging import judged, only, passes
from tests.history.builder import CLOSED, TIMED_OUT, WORLD, Story

QUICK = settings(max_examples=100, derandomize=True, deadline=None, database=None)


@st.composite
def programs(draw, smallest=2):
    """The world size, the groups, and steps as (op, group, members)."""
    size = draw(st.integers(smallest, 6))
    subsets = st.lists(st.integers(0, size - 1), min_size=smallest, unique=True).map(sorted)
    groups = [list(range(size)), *draw(st.lists(subsets, max_size=3))]
    ops = st.sampled_from(["all_reduce", "all_gather", "barrier"])
    collective = st.tuples(ops, st.integers(0, len(groups) - 1)).map(lambda step: (*step, groups[step[1]]))
    transfer = st.permutations(groups[WORLD]).map(lambda order: ("p2p", WORLD, order[:2]))
    steps = draw(st.lists(collective | transfer, max_size=10))
    return size, groups, [*steps, ("all_reduce", WORLD, groups[WORLD])]


def calls_of(rank, steps):
    for line, (op, group, members) in enumerate(steps):
        if rank in members and op == "p2p":
            sends = rank == members[0]
            yield tuple(members), 2, {"op": "send" if sends else "recv", "peer": members[sends], "line": line}
        elif rank in members:
            yield group, len(members), {"op": op, "group": group, "line": line}


def play(program, fault=None, culprit=None, nth=None):
    """Gives the story, and the waits that nothing will end."""
    size, groups, steps = program
    story = Story(size)
    for members in groups[1:]:
        story.new_group(members)
    scripts = {rank: enumerate(calls_of(rank, steps)) for rank in story.world}
    meeting, ready = defaultdict(list), list(story.world)
    while ready:
        rank = ready.pop()
        for count, (place, needed, call) in scripts[rank]:
            here = fault if (rank, count) == (culprit, nth) else None
            if here in ("hang", "skip"):
                story.fault(0, rank, call=story.call(rank, **call), left_out=here == "skip")
                if here == "skip":
                    continue
                break
            meeting[place].append(story.block(rank, **call, **{"dtype": "int32"} if here else {}))
            if len(meeting[place]) == needed:
                story.finish(*meeting[place])
                ready += [wait.p for wait in meeting.pop(place)]
            break
        else:
            story.exit(rank)
    return story, [wait for waits in meeting.values() for wait in waits]


def place_in(program, data, ops=("all_reduce", "all_gather", "barrier", "send", "recv")):
    size, _, steps = program
    rank = data.draw(st.integers(0, size - 1))
    places = [nth for nth, (_, _, call) in enumerate(calls_of(rank, steps)) if call["op"] in ops]
    return rank, data.draw(st.sampled_from(places))


@QUICK
@given(programs())
def test_without_a_fault_nothing_is_found(program):
    story, blocked = play(program)
    assert not blocked
    assert passes(judged(story, unblocked_within=1))


@QUICK
@given(programs(), st.data())
def test_exactly_the_hung_rank_is_blamed(program, data):
    rank, nth = place_in(program, data)
    fault = {"do": "hang", "rank": rank, "at": "collective"}
    story, _ = play(program, "hang", rank, nth)
    story.stuck()
    assert only(judged(story, fault), "hang").culprits == (rank,)
    # And if the others time out instead, one after another.
    story, blocked = play(program, "hang", rank, nth)
    for count, wait in enumerate(data.draw(st.permutations(blocked))):
        story.sleep(2)
        story.fail(wait, error=CLOSED if count else TIMED_OUT)
    story.exit(rank, signal="SIGKILL", ended_as="stopped")
    findings = judged(story, fault, unblocked_within=1, ranks={"survivors": {"exit": 0}}).findings
    assert {finding.culprits for finding in findings} == {(rank,)}


@QUICK
@given(programs(), st.data())
def test_exactly_the_skipping_rank_is_blamed(program, data):
    rank, nth = place_in(program, data)
    story, _ = play(program, "skip", rank, nth)
    story.stuck()
    findings = judged(story, {"do": "skip", "rank": rank, "at": "collective"}).findings
    assert {finding.culprits for finding in findings} == {(rank,)}


@QUICK
@given(programs(smallest=3), st.data())
def test_exactly_the_rank_with_a_wrong_dtype_is_blamed(program, data):
    rank, nth = place_in(program, data, ops=("all_reduce", "all_gather"))
    story, _ = play(program, "dtype", rank, nth)
    assert [(f.check, f.culprits) for f in judged(story).findings] == [("mismatch", (rank,))]
