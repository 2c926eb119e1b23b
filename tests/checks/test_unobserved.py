import pytest
import torch

from faultlab.checks import judge
from tests.checks.judging import DELAY, KILL, judged, passes, scenario_for, why_invalid
from tests.history.builder import CLOSED, WORLD, Story
from tests.support import launch_of, three_steps


def on_backend(backend):
    story = Story()
    for p in story.world:
        story.emit("group_ready", p, group=WORLD, backend=backend)
        story.finish(story.block(p, "store.set", keys=["a"]))
    story.collective()
    return story


@pytest.mark.parametrize("expect", [{"unblocked_within": 1}, {"store_ops": {"max": 9}}])
@pytest.mark.parametrize("backend", ["ucc", "gloo,ucc"])
def test_an_unknown_backend_cannot_pass_a_check_that_needs_every_wait(backend, expect):
    assert "the program uses ucc" in why_invalid(judged(on_backend(backend), **expect))
    assert passes(judged(on_backend("gloo"), **expect))
    assert passes(judged(on_backend(backend)))


@pytest.mark.parametrize(("backend", "verdict"), [("ucc", "invalid"), ("xccl", "invalid"), ("nccl2", "pass")])
def test_nor_can_a_run_pass_once_an_operation_has_used_it(backend, verdict):
    story = on_backend(f"gloo,{backend}")
    story.collective(backend=backend)
    assert judged(story).verdict == verdict


@pytest.mark.parametrize(("version", "is_noted"), [("2.13.0+cpu", False), ("2.100.0.dev20270101", True)])
def test_a_torch_that_is_newer_than_any_tested_gets_a_note(version, is_noted):
    story = Story()
    history = story.history()
    history.launches[0].ranks[0].torch = version
    notes = judge(scenario_for(story), history).notes
    assert any(f"torch {version} is newer than any" in note for note in notes) == is_noted


def test_a_rank_records_its_release_of_torch(lab):
    assert {rank.torch for rank in launch_of(lab.run(three_steps)).ranks} == {torch.__version__}


def test_nccls_waits_are_seen_but_not_its_store_calls():
    assert passes(judged(on_backend("gloo,nccl"), unblocked_within=1))
    assert "the program uses nccl" in why_invalid(judged(on_backend("nccl"), store_ops={"max": 9}))


@pytest.mark.parametrize("name", ["nccl", "a CUDA graph"])
def test_nor_are_its_waits_outside_torchs_groups_or_in_a_graph(name):
    story = on_backend("nccl")
    story.emit("transport", 0, name=name)
    assert f"the program uses {name}" in why_invalid(judged(story, unblocked_within=1))


@pytest.mark.parametrize(("backend", "verdict"), [("gloo", "pass"), ("nccl", "pass"), ("ucc", "invalid")])
def test_nor_can_another_pass_an_abort(backend, verdict):
    story = on_backend(backend)
    wait = story.block(0, "all_reduce")
    story.abort(0, wait)
    story.finish(wait, ended="aborted")
    assert judged(story).verdict == verdict
    assert passes(judged(story, ignore=["abort"]))


@pytest.mark.parametrize(("used", "verdict"), [("gloo", "invalid"), ("gloo,nccl", "pass"), (None, "pass")])
def test_a_scenario_for_nccl_needs_a_program_that_uses_it(used, verdict):
    story = on_backend(used)
    assert judge(scenario_for(story, backend="nccl"), story.history()).verdict == verdict


@pytest.mark.parametrize(("late_s", "verdict"), [(0.5, "pass"), (3, "invalid")])
def test_an_operation_with_no_wait_is_in_flight_until_its_peer_has_issued_it(late_s, verdict):
    story = Story()
    story.call(0, "all_reduce")
    held = story.fault(0, 1, at="all_reduce")
    story.sleep(late_s)
    story.finish(story.wait(story.go_on(0, held)))
    story.sleep(9)
    assert judged(story, DELAY, unblocked_within=1).verdict == verdict


@pytest.mark.parametrize(("is_told", "verdict"), [(True, "pass"), (False, "invalid")])
def test_a_rank_that_got_an_error_waits_for_nothing_else_on_that_group(is_told, verdict):
    story = Story()
    story.fault(0, 1, at="all_reduce")
    story.exit(1, signal="SIGKILL")
    first, _ = story.call(0, "all_reduce"), story.call(0, "all_reduce")
    if is_told:
        story.finish(story.wait(first), error=CLOSED)
    story.sleep(9)
    assert judged(story, KILL, unblocked_within=1).verdict == verdict


@pytest.mark.parametrize(("native", "verdict"), [(False, "pass"), (True, "invalid")])
def test_a_recv_that_nothing_waits_for_can_block_only_native_code(native, verdict):
    story = Story()
    story.call(0, "recv", peer=1, native=native)
    story.sleep(9)
    assert judged(story, unblocked_within=1).verdict == verdict
