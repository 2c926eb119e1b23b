"""Which calls a run leaves unordered, and which pause is chosen for them."""

import pytest

from faultlab.scenario import Fault
from faultlab.search.flakes.happens_before import HappensBefore
from faultlab.search.flakes.leads import Clues, Kind, leads_in
from faultlab.search.flakes.pauses import Pauses
from faultlab.search.flakes.races import race_in
from tests.flakes.scripted import result_of
from tests.history.builder import Story


def call(story, p, op, line=31, thread=None, **detail):
    """Make a whole call in the main thread of a process."""
    made = story.call(p, op, line=line, thread=thread or 1000 + p, **detail)
    story.emit("done", p, call=made.n)
    return made


def look_up(story, p, path, line=31, is_listing=False):
    call(story, p, "look_up", line, path=path, is_listing=is_listing)


def meet(story, op, ps=(0, 1, 2), **detail):
    story.finish(*[story.block(p, op, thread=1000 + p, **detail) for p in ps])


def transfer(story, source, target):
    send = story.block(source, "send", peer=target, thread=1000 + source)
    story.finish(story.block(target, "recv", peer=source, thread=1000 + target), send)


def signal(story, source, target, method):
    call(story, source, "store.set", keys=["ready"])
    story.finish(story.block(target, "store.get", keys=["ready"], method=method, thread=1000 + target))


def leads_of(story):
    (launch,) = story.history().launches
    return leads_in(launch, HappensBefore(launch))


def first_pause(story):
    return Pauses(result_of(story, "passed"), 0).systematic()[0][0].describe()


@pytest.mark.parametrize(
    ("between", "is_ordered"),
    [
        (lambda story: None, False),
        (lambda story: meet(story, "barrier"), True),
        (lambda story: meet(story, "all_reduce"), True),
        (lambda story: meet(story, "broadcast", root=0), True),
        (lambda story: meet(story, "broadcast", root=2), False),
        (lambda story: meet(story, "reduce", root=1), True),
        (lambda story: meet(story, "reduce", root=0), False),
        (lambda story: meet(story, "barrier", (1, 2), group=story.pair), False),
        (lambda story: [story.call(p, "barrier", thread=1000 + p) for p in range(3)], False),
        (lambda story: transfer(story, 0, 1), True),
        (lambda story: transfer(story, 1, 0), False),
        (lambda story: (transfer(story, 0, 2), transfer(story, 2, 1)), True),
        (lambda story: (transfer(story, 2, 1), transfer(story, 0, 2)), False),
        (lambda story: signal(story, 0, 1, "get"), True),
        (lambda story: signal(story, 0, 1, "check"), False),
        (lambda story: signal(story, 2, 1, "get"), False),
    ],
)
def test_a_write_and_a_read_are_a_lead_unless_something_orders_them(between, is_ordered):
    story = Story(3)
    story.pair = story.new_group([1, 2])
    call(story, 0, "write:data", 10)
    between(story)
    call(story, 1, "read:data", 20)
    on_file = [(lead.kind, lead.first.op) for lead in leads_of(story) if lead.second.op == "read:data"]
    assert on_file == ([] if is_ordered else [(Kind.USE, "write:data")])


def test_a_file_that_is_closed_after_the_barrier_is_not_ordered_by_it():
    story = Story(3)
    write = call(story, 0, "write:data")
    meet(story, "barrier")
    story.emit("file_closed", 0, call=write.n, size=1)
    call(story, 1, "read:data")
    assert len(leads_of(story)) == 1


@pytest.mark.parametrize("has_polled", [True, False])
def test_polling_for_a_file_orders_what_follows(has_polled):
    story = Story(2)
    if has_polled:
        look_up(story, 1, "done")
    call(story, 0, "write:data")
    call(story, 0, "write:done")
    look_up(story, 1, "done")
    call(story, 1, "read:data")
    assert any(lead.second.op == "read:data" for lead in leads_of(story)) is not has_polled


def test_a_process_follows_what_its_parent_did_and_what_the_parents_earlier_children_did():
    story = Story(0)
    parent = story.launcher()
    call(story, parent, "write:input")
    for attempt in (1, 2):
        child = story.rank(0, 1, parent=parent, attempt=attempt)
        call(story, child, "read:input")
        call(story, child, "write:output")
        story.exit(child)
    assert leads_of(story) == []


@pytest.mark.parametrize(
    ("first", "second", "kind"),
    [
        (("read:a", {}), ("read:a", {}), None),
        (("write:d/a", {}), ("write:d/b", {}), None),
        (("write:log", {"mode": "append"}), ("write:log", {"mode": "append"}), Kind.SHARED),
        (("mkdir:d", {}), ("mkdir:d", {}), Kind.SHARED),
        (("write:a", {}), ("write:a", {}), Kind.OVERWRITE),
        (("mkdir:d", {}), ("write:d/a", {}), Kind.USE),
        (("read:d/e/a", {}), ("remove:d", {}), Kind.USE),
        (("rename:a.tmp", {"to": "a"}), ("read:a", {}), Kind.USE),
        (("write:d/a", {}), ("look_up", {"path": "d", "is_listing": True}), Kind.USE),
        (("write:d/a", {}), ("look_up", {"path": "d", "is_listing": False}), None),
        (("store.set", {"keys": ["k"]}), ("store.get", {"keys": ["k"]}), None),
        (("store.set", {"keys": ["k"]}), ("store.get", {"keys": ["k"], "method": "check"}), Kind.USE),
        (("store.get", {"keys": ["k"]}), ("store.delete", {"keys": ["k"]}), Kind.USE),
        (("store.get", {"keys": ["k"]}), ("store.delete", {"keys": ["other"]}), None),
    ],
)
def test_kinds_of_lead(first, second, kind):
    story = Story(2)
    for p, (op, detail) in enumerate((first, second)):
        call(story, p, op, **detail)
    assert [lead.kind for lead in leads_of(story)] == ([] if kind is None else [kind])


def test_a_line_that_has_lived_with_either_order_comes_after_one_that_has_not():
    story = Story(2)
    look_up(story, 1, "first beat", line=11)
    for name in ("first beat", "second beat"):
        call(story, 0, f"write:{name}", line=10)
    look_up(story, 1, "second beat", line=11)
    call(story, 0, "write:data", line=20)
    call(story, 1, "read:data", line=21)
    assert [(lead.kind, lead.second.site.line) for lead in leads_of(story)] == [
        (Kind.USE, 21),
        (Kind.SHARED, 10),
        (Kind.SHARED, 11),
    ]


def test_a_store_call_races_with_the_exit_of_the_stores_host():
    story = Story(2)
    call(story, 1, "store.get", keys=["k"])
    call(story, 0, "exit")
    assert first_pause(story) == "{do: hold, rank: 1, at: store.get}"


def test_a_check_then_act_holds_all_ranks_at_the_act():
    story = Story(2)
    look_up(story, 1, "d/out", line=19)
    call(story, 1, "mkdir:d/out", line=20)
    look_up(story, 0, "d/out", line=19)
    assert first_pause(story) == "{do: hold, rank: all, at: 'mkdir:*/out'}"


def test_a_look_up_is_delayed_from_the_point_before_it():
    story = Story(3)
    meet(story, "all_reduce")
    look_up(story, 0, "input")
    call(story, 1, "remove:input")
    meet(story, "barrier")
    assert first_pause(story) == "{do: hold, rank: 0, at: all_reduce, when: after}"


def test_a_record_points_to_the_lead_that_came_the_other_way_round_in_it():
    def story_of(order):
        story = Story(2)
        for p, op, line in [
            (0, "write:a", 10),
            (1, "read:a", 11),
            *order([(0, "write:b", 20), (1, "read:b", 21)]),
        ]:
            call(story, p, op, line)
        return story

    clues = Clues.of(story_of(reversed).history().launches[0])
    assert [clues.point_to(lead) for lead in leads_of(story_of(list))] == [False, True]


@pytest.mark.parametrize("has_failed", [True, False])
def test_a_race_says_whether_one_of_its_calls_has_failed(has_failed):
    story = Story(2)
    held = story.fault(0, 0, at="write:data", holds=1000, thread=1000)
    read = call(story, 1, "read:data")
    if has_failed:
        story.emit("file_failed", 1, call=read.n, error="ENOENT")
    story.go_on(0, held)
    run = result_of(story, "failed", (Fault(do="hold", rank=0, at="write:data"),))
    race = race_in(run, Pauses(result_of(Story(2), "passed"), 0))
    assert (race.early.op, race.has_failed_call) == ("read:data", has_failed)


def test_the_other_side_is_a_thread_of_the_rank_that_failed_and_not_a_file_with_a_similar_name():
    story = Story(2)
    sleep = story.call(0, "call:time.sleep", thread=1000, line=22)
    held = story.fault(0, 0, at="write:0.pt", holds=2, thread=2)
    call(story, 1, "write:1.pt")
    story.emit("done", 0, call=sleep.n)
    call(story, 1, "call:time.sleep", line=22)
    story.go_on(0, held)
    story.crash(0, "AssertionError")
    run = result_of(story, "failed", (Fault(do="hold", rank=0, at="write:*.pt"),))
    early = race_in(run, Pauses(result_of(Story(2), "passed"), 0)).early
    assert (early.process.rank, early.op) == (0, "call:time.sleep")
