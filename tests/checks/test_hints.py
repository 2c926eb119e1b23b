import pytest

from faultlab.checks import judge
from faultlab.checks.hints import clash_hint
from faultlab.history.model import History
from faultlab.scenario import Scenario
from tests.checks.judging import HANG, KILL, judged, killed, only
from tests.history.builder import CLOSED, TIMED_OUT, Story

STORE_CLOSED = "Failed to recv, got 0 bytes. Connection was likely closed."
SIGNAL = {"do": "signal", "rank": 0, "at": "all_reduce", "when": "blocked"}


@pytest.mark.parametrize("code", [0, 1])
def test_a_store_host_that_finished_too_soon(code):
    story = Story()
    wait = story.block(1, "store.get", keys=["answer"])
    story.exit(0, code)
    story.fail(wait, error=STORE_CLOSED)
    [finding] = [finding for finding in judged(story).findings if finding.ranks == (1,)]
    assert ("rank 0 hosts the store, and finished" in (finding.hint or "")) == (code == 0)


@pytest.mark.parametrize("during", [True, False])
def test_a_hang_says_why_the_signal_handler_did_not_run(during):
    story = Story()
    story.fault(0, 1, at="all_reduce")
    call = story.call(0, "all_reduce")
    steps = [lambda: story.wait(call), lambda: story.fault(1, 0, call=call)]
    for step in steps if during else reversed(steps):
        step()
    story.stuck()
    hint = only(judged(story, HANG, SIGNAL), "hang").hint
    assert hint.startswith("rank 0 got SIGTERM in all_reduce #1") if during else hint is None


@pytest.mark.parametrize("error", ["[/gloo/pair.cc:152] Connect timeout [none]", TIMED_OUT])
def test_an_operation_that_was_still_connecting(error):
    story, waits = killed()
    story.sleep(5 * story.timeout)
    story.fail(*waits, error=error)
    hint = only(judged(story, KILL, unblocked_within=1), "unblock").hint
    assert hint is None if error == TIMED_OUT else "TORCH_GLOO_LAZY_INIT" in hint


def last_calls(story):
    return [process.calls[-1] for process in story.launch().ranks]


@pytest.mark.parametrize(("threads", "named"), [((2, 1), True), ((1, 1), False), ((2, 2), False)])
def test_a_background_thread_that_shares_the_group(threads, named):
    story = Story()
    story.block(0, "all_gather", thread=threads[0])
    story.block(1, "all_reduce", thread=threads[1])
    hint = clash_hint(last_calls(story))
    assert hint.startswith("The all_gather of rank 0 came from a background") if named else hint is None


@pytest.mark.parametrize("native", [True, False])
def test_a_rank_that_ran_out_of_batches(native):
    story = Story()
    story.collective(native=native)
    story.block(0, "barrier")
    story.block(1, "all_reduce", native=native)
    hint = clash_hint(last_calls(story))
    assert hint.startswith("DDP was reducing gradients on rank 1, and not on rank 0") if native else not hint


@pytest.mark.parametrize("point", ["write:state.pt", "point:save"])
def test_a_crash_after_a_write_was_cut_short(point):
    first, second = Story(), Story(number=2)
    first.fault(0, 0, at=point)
    first.exit(0, signal="SIGKILL")
    second.crash(0, message="bad zip")
    kill = {"do": "kill", "rank": 0, "at": point} | ({"bytes": 10} if "write" in point else {})
    scenario = Scenario(run="train.py", faults=[kill], then=[{}])
    hint = only(judge(scenario, History([first.launch(), second.launch()])), "outcome").hint
    assert "the writing of state.pt" in hint if "write" in point else hint is None


@pytest.mark.parametrize("groups", [2, 6])
def test_groups_that_pile_up(groups):
    story = Story()
    for _ in range(groups):
        story.new_group([0, 1])
    for p in (0, 1):
        story.value(p, "descriptors", 50)
    hint = only(judged(story, values={"descriptors": {"max": 15}}), "values").hint
    assert "made 6 groups of ranks 0, 1" in hint if groups == 6 else hint is None


def test_a_job_that_renames_its_files_is_not_told_to():
    first, second = Story(), Story(number=2)
    first.call(0, "rename:state.tmp", to="state.pt", line=9)
    first.fault(0, 0, at="write:state.tmp")
    first.exit(0, signal="SIGKILL")
    second.crash(0, message="bad zip")
    scenario = Scenario(run="train.py", faults=[{**KILL, "rank": 0, "at": "write:*", "bytes": 10}], then=[{}])
    hint = only(judge(scenario, History([first.launch(), second.launch()])), "outcome").hint
    assert "renames at train.py:9" in hint
    assert "os.replace" not in hint


def test_a_store_host_that_ended_with_a_barrier_is_not_told_to():
    story = Story()
    story.collective("barrier")
    wait = story.block(1, "store.get", keys=["answer"])
    story.exit(0)
    story.fail(wait, error=STORE_CLOSED)
    assert "barrier #1 at train.py:31, must come after" in only(judged(story), "outcome").hint


@pytest.mark.parametrize("destroys", [True, False])
def test_a_peer_that_destroyed_its_group_is_not_told_to(destroys):
    story, (near, far) = killed(3)
    story.finish(near, error=CLOSED)
    if destroys:
        story.call(0, "destroy")
    story.sleep(5)
    story.fail(far, error=TIMED_OUT)
    hint = only(judged(story, KILL, unblocked_within=1), "unblock").hint
    assert ("exit, or call faultlab.recovery.abort()" in hint, "Drop those references" in hint) == (
        not destroys,
        destroys,
    )
