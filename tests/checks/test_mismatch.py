import pytest

from tests.checks.judging import KILL, judged, only, passes
from tests.history.builder import CLOSED, TIMED_OUT, Story


def issued(op, *details):
    story = Story(len(details))
    story.finish(*[story.block(rank, **{"op": op} | detail) for rank, detail in enumerate(details)])
    return story


@pytest.mark.parametrize(
    ("op", "usual", "odd", "kind"),
    [
        ("all_reduce", {}, {"op": "barrier"}, "operation"),
        ("barrier", {}, {"op": "monitored_barrier"}, "operation"),
        ("broadcast", {"root": 0}, {"root": 1}, "root"),
        ("all_reduce", {}, {"dtype": "int32"}, "dtype"),
        ("all_reduce", {}, {"shapes": [[2, 2]]}, "shape"),
        ("all_reduce", {"reduce": "sum"}, {"reduce": "max"}, "reduction"),
        ("all_to_all", {}, {"shapes": [[6]]}, "shape"),
        ("scatter", {"out_shapes": [[4]]}, {"out_shapes": [[5]]}, "shape"),
        ("all_gather", {"variant": "allgather_"}, {"variant": "_allgather_base_", "shapes": [[5]]}, "shape"),
    ],
)
def test_the_minority_is_blamed_although_all_exit_0(op, usual, odd, kind):
    finding = only(judged(issued(op, usual, odd, usual)), "mismatch")
    assert (finding.ranks, finding.culprits) == ((0, 1, 2), (1,))
    assert finding.signature.endswith(kind)


def test_a_tie_has_no_culprit():
    finding = only(judged(issued("all_reduce", {"dtype": "int32"}, {})), "mismatch")
    assert finding.culprits == ()
    assert finding.message == (
        "rank 0 issued all_reduce with dtype int32 at train.py:31 where rank 1 issued all_reduce with dtype "
        "float32 at train.py:31, as collective 1 of the group of ranks 0, 1"
    )


def exchange(splits, out_splits):
    return {
        "shapes": [[sum(splits), 3]],
        "splits": splits,
        "out_shapes": [[sum(out_splits), 3]],
        "out_splits": out_splits,
    }


@pytest.mark.parametrize(
    ("op", "first", "second"),
    [
        ("all_reduce", {"native": True}, {}),
        ("gather", {"root": 0, "out_shapes": [[4], [4]]}, {"root": 0}),
        (
            "scatter",
            {"shapes": [[4], [4]], "out_shapes": [[4]]},
            {"shapes": [], "dtype": None, "out_shapes": [[4]]},
        ),
        (
            "all_gather",
            {"shapes": [[1]], "out_shapes": [[1], [2]]},
            {"shapes": [[2]], "out_shapes": [[1], [2]]},
        ),
        ("all_gather", {"variant": "allgather_"}, {"variant": "_allgather_base_", "shapes": [[2, 2]]}),
        ("reduce_scatter", {"variant": "a", "shapes": [[2], [2]]}, {"variant": "b"}),
        ("all_to_all", exchange([1, 2], [1, 3]), exchange([3, 4], [2, 4])),
        (
            "all_to_all",
            {"shapes": [[1], [2]], "out_shapes": [[1], [3]]},
            {"shapes": [[3], [4]], "out_shapes": [[2], [4]]},
        ),
        ("send", {"peer": 1}, {"op": "recv", "peer": 0}),
    ],
)
def test_differences_that_are_right(op, first, second):
    assert passes(judged(issued(op, first, second)))


def test_an_uneven_all_to_all_whose_portions_do_not_fit():
    story = issued("all_to_all", exchange([1, 2], [1, 2]), exchange([1, 2], [1, 2]))
    assert "sending 6 elements to rank 1" in only(judged(story), "mismatch").message


def test_a_missing_call_alone_is_no_mismatch():
    story = Story()
    story.exit(1)
    story.fail(story.block(0, "barrier"))
    assert [finding.check for finding in judged(story).findings] == ["outcome"]


def test_the_errors_after_a_mismatch_are_its_consequences():
    story = Story()
    story.fail(story.block(0, "barrier"), story.block(1, "all_reduce"), error=TIMED_OUT)
    assert [(f.check, f.consequence) for f in judged(story).findings] == [
        ("mismatch", False),
        ("outcome", True),
    ]


def test_a_collision_after_a_skip_blames_the_skipper():
    story = Story()
    story.fault(0, 1, at="all_reduce")
    story.fail(story.block(0, "all_reduce"), story.block(1, "barrier"), error=TIMED_OUT)
    finding = only(judged(story, KILL | {"do": "skip"}), "mismatch")
    assert finding.culprits == (1,)
    assert finding.message.startswith(
        "rank 1 left out all_reduce #1 at train.py:31; then rank 1 issued barrier"
    )


def test_a_handlers_barrier_on_a_broken_group_is_no_mismatch():
    story = Story()
    waiting = story.block(0, "all_reduce")
    story.finish(story.wait(story.fault(0, 1, at="all_reduce")), error=TIMED_OUT)
    story.fail(story.block(1, "barrier"), waiting, error=CLOSED)
    assert passes(judged(story, KILL | {"do": "timeout"}))


def test_a_handlers_barrier_on_a_group_that_lost_a_member_is_no_mismatch():
    story = Story(3)
    pair = story.new_group([0, 1])
    waiting = story.block(2, "all_reduce")
    story.fault(0, 1, at="all_reduce", group=pair)
    story.finish(story.block(0, "all_reduce", group=pair), error=CLOSED)
    story.fail(story.block(0, "barrier"), waiting)
    story.exit(1, signal="SIGKILL")
    assert passes(judged(story, KILL))


def test_a_handlers_barrier_on_a_working_group_is_one():
    story = Story()
    waiting = story.block(0, "all_reduce")
    story.fault(0, 1, at="all_reduce")
    story.fail(story.block(1, "barrier"), waiting, error=TIMED_OUT)
    assert only(judged(story, KILL | {"do": "raise"}), "mismatch").culprits == (1,)


def test_a_call_that_an_injected_error_replaced_can_be_made_again():
    story = Story()
    story.fault(0, 1, at="all_reduce")
    story.collective()
    story.collective("barrier")
    assert passes(judged(story, KILL | {"do": "raise"}))


def test_a_call_whose_arguments_gloo_refused_holds_no_position():
    story = Story()
    story.finish(
        story.block(1, "broadcast", root=5), error="ProcessGroupGloo::broadcast: invalid root rank: 5"
    )
    story.collective()
    assert passes(judged(story))


def test_one_mistake_in_many_subgroups_is_one_finding():
    story = Story(4)
    for pair in ([0, 1], [2, 3]):
        group = story.new_group(pair)
        story.finish(
            story.block(pair[0], "barrier", group=group), story.block(pair[1], "all_reduce", group=group)
        )
    assert only(judged(story), "mismatch").ranks == (0, 1, 2, 3)


def test_groups_that_only_their_members_create():
    story = Story(3)
    story.new_group([0, 1], callers=[0, 1])
    story.new_group([1, 2], callers=[1, 2])
    finding = only(judged(story), "mismatch")
    assert finding.culprits == (2,)
    assert "Every rank must call new_group" in finding.hint


def test_groups_that_every_rank_creates_or_that_are_local():
    story = Story(3)
    story.new_group([0, 1])
    story.new_group([1, 2])
    for rank in story.world:
        story.finish(story.block(rank, "new_group", ranks=[rank], local=True))
    assert passes(judged(story))


def test_unequal_agents_disagree_on_the_world_size():
    story = Story(0)
    ps = [story.rank(0, 4, launcher=0), story.rank(1, 4, launcher=0), story.rank(1, 2, launcher=1)]
    waits = []
    for p, index, size in zip(ps, (0, 1, 1), (4, 4, 2), strict=True):
        call = story.call(p, "init", world_size=size)
        waits.append(story.wait(call))
        story.join(call, 0, ps, index=index, size=size, ranks=list(range(size)))
    story.fail(*waits, error=TIMED_OUT)
    finding = only(judged(story, command="x", env={"TORCH_ELASTIC_WORKER_IDENTICAL": 1}), "mismatch")
    assert [process.launcher for process in finding.culprit_processes] == [1]
    assert "TORCH_ELASTIC_WORKER_IDENTICAL" in finding.hint


def test_a_smaller_second_world_is_no_mismatch():
    story = Story(3)
    story.collective(group=story.init([0, 2]))
    assert passes(judged(story))
