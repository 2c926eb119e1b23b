"""Collects what a job lost in its restarts, with one `Loss` for each thing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from faultlab.grouping import grouped
from faultlab.training import lost_generators, lost_rates, lost_variables, lost_weights
from faultlab.training.changes import Change, changes_in
from faultlab.training.model import Training
from faultlab.training.restarts import Loss, Restart, restarts_of
from faultlab.training.trajectory import Trajectory

_LIKELIEST_FIRST = ("running", "tensor", "near weights", "best", "number", "position")


def losses_of(
    training: Training,
    fault_free: Sequence[Training],
    trajectory: Trajectory,
    ends_differing: Callable[[str], bool],
    *,
    is_miscounted: bool,
) -> list[Loss]:
    """Return the losses, the most basic first.

    `ends_differing` says whether an entry of the last checkpoint differs from that of the fault-free runs.
    """
    restarts = restarts_of(training, fault_free, trajectory)
    found: list[Loss] = []
    for restart in restarts:
        # A loss on some ranks drives the replicas apart. The next restart then gives all the state of one.
        has_diverged = any(_is_of_some_ranks(loss) for loss in found)
        lost = _losses_in(restart, ends_differing, is_miscounted)
        found += [loss for loss in lost if not (has_diverged and loss.code == "state-of-another-rank")]
    return [
        replace(
            first,
            ranks=sorted({key for loss in (first, *rest) for key in loss.ranks}),
            may_skip_steps=any(loss.may_skip_steps for loss in (first, *rest)),
            claims=[c for loss in (first, *rest) for c in loss.claims],
        )
        for first, *rest in grouped(found, lambda loss: (loss.code, loss.subject))
    ]


def _is_of_some_ranks(loss: Loss) -> bool:
    return loss.severity == "failure" and loss.moves_weights and len(loss.ranks) < len(loss.attempt.processes)


def _losses_in(
    restart: Restart, ends_differing: Callable[[str], bool], is_miscounted: bool
) -> Iterator[Loss]:
    trained = list(lost_weights.losses(restart))
    yield from trained
    lacks_weights = any(loss.subject == "weights" for loss in trained)
    # A job that has lost count of its steps is at another point of whatever it derives from them.
    if not is_miscounted:
        lacks_optimizer = any(
            loss.code == "state-not-restored" and loss.subject != "weights" for loss in trained
        )
        rates = list(lost_rates.losses(restart, lacks_optimizer=lacks_optimizer))
        yield from rates if rates or lacks_optimizer else lost_variables.hyperparameters(restart)
    variables = list(lost_variables.losses(restart, ends_differing))
    for loss in variables:
        if not (lacks_weights and loss.subject == lost_variables.BUFFERS):  # One call loads both.
            yield loss
    if not is_miscounted:
        yield from lost_generators.losses(
            restart, lacks_variable=any(loss.moves_weights for loss in variables)
        )


def may_stop_early(training: Training, fault_free: Sequence[Training], trajectory: Trajectory) -> bool:
    """Return whether the job keeps a best score and resumed with its counters in place.

    Its score may then be why it ended at another step. A counter that only grows may begin anew, as that of
    this launch's steps does. If that one ended the training, the launch would be as long as a whole run.
    """
    restarts = restarts_of(training, fault_free, trajectory)
    changes = (change for each in restarts for change in changes_in(each) if change.is_whole)
    return (
        any(restart.attempt is training.attempts[-1] for restart in restarts)
        and all(any(v.kind == "best" for v in each.expected(each.ranks[0]).values()) for each in restarts)
        and training.steps - restarts[-1].step != fault_free[0].steps
        and all(change.began_anew and _only_grows(change) for change in changes if not change.is_tensor)
    )


def _only_grows(change: Change) -> bool:
    counts = (int(value.text) for value in change.usual.values(change.name) if value.text.isdigit())
    return all(one <= other for one, other in pairwise(counts))


def suspects(training: Training, fault_free: Sequence[Training], trajectory: Trajectory) -> list[Change]:
    """Return the variables that began anew, or with another rank's value, before the weights departed."""
    restarts = restarts_of(training, fault_free, trajectory)
    restart = next((each for each in reversed(restarts) if trajectory.holds_until(each.step + 1)), None)
    changed = changes_in(restart) if restart else []
    lost = (item for item in changed if item.began_anew or (item.is_tensor and item.owner))
    likely = [item for item in lost if item.expected.kind in _LIKELIEST_FIRST]
    first_ranks = (alike[0] for alike in grouped(likely, lambda item: item.name))
    return sorted(first_ranks, key=lambda item: _LIKELIEST_FIRST.index(item.expected.kind))
