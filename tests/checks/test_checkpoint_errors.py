import pytest
from torch.distributed.checkpoint.api import CheckpointException, _wrap_exception

from tests.checks.judging import KILL, judged, killed, only, passes
from tests.history.builder import CLOSED, Story

RAISE = {"do": "raise", "rank": 1, "at": "write:*.distcp"}
INJECTED = RuntimeError("injected by faultlab")


def message_for(*errors):
    failures = {}
    for rank, error in enumerate(errors):
        try:
            raise error
        except Exception as caught:
            failures[rank] = _wrap_exception(caught)
    return str(CheckpointException("write", failures))


def failed_save(*errors, **fault):
    story = Story()
    story.fault(0, 1, at="write:0.distcp")
    for rank in story.world:
        story.crash(rank, "CheckpointException", message_for(*errors))
    return judged(story, RAISE | fault)


def test_an_injected_error_may_come_back_on_every_rank():
    assert passes(failed_save(INJECTED))
    assert passes(failed_save(OSError("disk full"), error="OSError", message="disk full"))


@pytest.mark.parametrize(
    "errors", [[KeyError("lr")], [INJECTED, KeyError("lr")], [ValueError("injected by faultlab")]]
)
def test_any_other_error_inside_fails_and_is_named(errors):
    finding = only(failed_save(*errors), "outcome")
    assert f"{type(errors[-1]).__name__}: {errors[-1]}" in finding.message


def test_the_error_of_a_failed_wait_may_be_inside():
    story, waits = killed()
    story.finish(*waits, error=CLOSED)
    story.crash(0, "CheckpointException", message_for(RuntimeError(CLOSED)))
    assert passes(judged(story, KILL))


def test_different_errors_inside_are_different_failures():
    first, again, other = (
        only(failed_save(*errors), "outcome").signature
        for errors in ([OSError("shard 0")], [OSError("shard 0"), OSError("shard 1")], [KeyError("lr")])
    )
    assert first == again != other
