"""Known reasons for members of a group to issue different operations at one position."""

from __future__ import annotations

from collections.abc import Sequence

from faultlab.history.model import Call
from faultlab.wording import describe_ranks


def clash_hint(calls: Sequence[Call]) -> str | None:
    """`calls` are the operations that met, one for each member."""
    return _two_threads(calls) or _uneven_steps(calls)


def _two_threads(calls: Sequence[Call]) -> str | None:
    # A process's first call is the program's start, on its main thread.
    background = [call for call in calls if call.thread != call.process.calls[0].thread]
    if len(background) in (0, len(calls)) or any(call.detail.get("native") for call in background):
        return None  # autograd has threads of its own, and the main thread waits for them
    first = background[0]
    return (
        f"The {first.op} of {first.process.name} came from a background thread. Threads that share a group "
        "reach it in a different order on each rank: give that thread a group of its own."
    )


def _uneven_steps(calls: Sequence[Call]) -> str | None:
    training = [call for call in calls if call.op == "all_reduce" and call.detail.get("native")]
    others = [call for call in calls if not call.detail.get("native")]
    if not training or not others or not all(map(_has_reduced_gradients, others)):
        return None
    return (
        f"DDP was reducing gradients on {describe_ranks(call.process for call in training)}, and not on "
        f"{describe_ranks(call.process for call in others)}. If the ranks have unequal numbers of batches, "
        "train inside `with model.join():`."
    )


def _has_reduced_gradients(call: Call) -> bool:
    earlier = (other for other in call.process.calls if other.t < call.t and other.group is call.group)
    return any(other.op == "all_reduce" and other.detail.get("native") for other in earlier)
