"""The key `stop_after`, which says where faultlab stops a job that would go on for long."""

from collections.abc import Iterable, Iterator
from typing import Annotated

from pydantic import BeforeValidator

from faultlab.scenario.base import Model, apply
from faultlab.scenario.fields import between
from faultlab.scenario.problems import Flaw, shown

_COUNTS = ("steps", "iterations", "saves")

_Count = Annotated[int, between(1)] | None


class StopAfter(Model):
    """Where a job is stopped. The counts are the whole job's, so a relaunch goes on from where it resumed."""

    steps: _Count = None  # optimizer steps
    iterations: _Count = None  # turns of the main loop, for a job with no optimizer
    saves: _Count = None
    of_at_least: _Count = None  # The job is known to take so many steps or iterations, if nothing stops it.
    unless_short: bool = False

    @property
    def turns(self) -> int | None:
        return self.steps or self.iterations

    def _flaws(self) -> Iterable[Flaw]:
        return apply(self, _has_one_count, _options_fit_the_count)


def _has_one_count(stop: StopAfter) -> Iterator[Flaw]:
    given = [key for key in _COUNTS if getattr(stop, key)]
    if not given:
        yield Flaw((), "needs one of `steps`, `iterations` and `saves`, as in {steps: 100}")
    for key in given[1:]:
        yield Flaw((key,), f"cannot be combined with `{given[0]}`; keep one of them", in_key=True)


def _options_fit_the_count(stop: StopAfter) -> Iterator[Flaw]:
    if stop.unless_short and not stop.saves:
        yield Flaw(("unless_short",), "goes only with `saves`", in_key=True)
    if stop.of_at_least and not stop.turns:
        yield Flaw(("of_at_least",), "goes only with `steps` or `iterations`", in_key=True)
    elif stop.of_at_least and stop.turns and stop.of_at_least <= stop.turns:
        yield Flaw(("of_at_least",), f"must be more than the {stop.turns:,} after which the job is stopped")


def _has_a_unit(value: object) -> object:
    if not isinstance(value, dict | StopAfter):
        raise ValueError(f"expected a count with its unit, as in {{steps: 100}}, not {shown(value)}")
    return value


StopSetting = Annotated[StopAfter, BeforeValidator(_has_a_unit)] | None
