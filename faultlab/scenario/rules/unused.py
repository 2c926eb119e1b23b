"""Keys that are valid, but have no effect where they stand.

None of them stops a file from loading. Each gives a warning, and one that makes a case claim something
that it did not test also makes its runs invalid.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from faultlab.scenario.base import under
from faultlab.scenario.check_table import CHECKS, TABLE
from faultlab.scenario.problems import Flaw, KeyPath, Problem, explain

if TYPE_CHECKING:
    from faultlab.scenario.expect import Expect
    from faultlab.scenario.fault import Fault
    from faultlab.scenario.model import Scenario

_CHECK_OF_KEY = {key: check.name for check in TABLE for key in check.keys}
_CHECKS_ON_REQUEST = {check.name for check in TABLE if check.on_request}
_ASKS_NOTHING: tuple[object, ...] = (None, (), {}, "forced")


def reasons_invalid(scenario: Scenario) -> list[str]:
    """Why no run of this case can pass."""
    return [explain(flaw) for flaw in _untested(scenario)]


def warnings_of(scenario: Scenario) -> list[Problem]:
    """With file and line where the key was read from a file."""
    return [scenario._origin.places.get(flaw) or Problem(explain(flaw)) for flaw in flaws(scenario)]


def flaws(scenario: Scenario) -> Iterator[Flaw]:
    yield from _untested(scenario)
    yield from (name.flaw for name in scenario._origin.unused_names if not name.contradicts)
    for path, launch, written in _launches(scenario):
        yield from under(path, (flaw for flaw in _without_effect(launch) if flaw.path[0] in written))
    for index, entry in enumerate(scenario.then):
        for key in sorted({"name", "tags"} & entry.model_fields_set):
            yield _no_effect(("then", index, key), "in `then`", "set it at the top of the scenario")
    if scenario.known_bug and not scenario.then:
        off = _CHECKS_ON_REQUEST - {check for _, check in _expectations(scenario.expect)}
        for check in sorted(off.intersection(scenario.known_bug.fails)):
            message = f"`{check}` cannot fail, as `expect` asks nothing of it; add the expectation"
            yield Flaw(("known_bug", "fails"), message)


def _launches(scenario: Scenario) -> Iterator[tuple[KeyPath, Scenario, set[str]]]:
    """Each launch with its place, and the keys that are written there and not only inherited."""
    first, *later = scenario.written_launches()
    yield (), first, first.model_fields_set - _used_later(first, later)
    for index, (entry, launch) in enumerate(zip(scenario.then, later, strict=True)):
        yield ("then", index), launch, entry.model_fields_set


def _used_later(first: Scenario, later: list[Scenario]) -> set[str]:
    return {
        key
        for launch in later
        for key in {"preload", "store"} - {flaw.path[0] for flaw in _without_effect(launch)}
        if getattr(launch, key) == getattr(first, key)
    }


def _untested(scenario: Scenario) -> Iterator[Flaw]:
    yield from (name.flaw for name in scenario._origin.unused_names if name.contradicts)
    for path, launch, _ in _launches(scenario):
        yield from under((*path, "expect"), _ignored(launch.expect))


def _expectations(expect: Expect) -> Iterator[tuple[KeyPath, str]]:
    """The keys that ask something of the run, each with the check that judges it."""
    for key, value in expect._given().items():
        if key in _CHECK_OF_KEY and value is not False and value not in _ASKS_NOTHING:
            yield (key,), _CHECK_OF_KEY[key]
    for rank, asked in expect.ranks.items():
        for key, value in asked._given().items():
            if value not in (None, ()):
                yield ("ranks", rank, key), "dump" if key == "dump" else "outcome"


def _ignored(expect: Expect) -> Iterator[Flaw]:
    if set(CHECKS) <= set(expect.ignore):
        yield Flaw(("ignore",), "leaves out every check, so nothing is tested; remove one")
    for path, check in _expectations(expect):
        if check in expect.ignore:
            message = f"is not checked, because `expect.ignore` leaves out `{check}`; remove one of the two"
            yield Flaw(path, message, in_key=True)


def _no_effect(path: KeyPath, where: str, remedy: str = "remove it") -> Flaw:
    return Flaw(path, f"has no effect {where}; {remedy}", in_key=True)


def _without_effect(launch: Scenario) -> Iterator[Flaw]:
    if launch.command:
        where = "with `command`, which starts its own ranks"
        if launch.preload:
            yield _no_effect(("preload",), where)
        if launch.store == "external":
            yield _no_effect(("store",), "with `command`, which decides who hosts the store")
    elif launch.preload and launch.start_method == "cold":
        yield _no_effect(("preload",), "with `start_method: cold`")
    for index, fault in enumerate(launch.faults):
        yield from under(("faults", index), _in_fault(launch, fault))
    if "leak_grace" in launch.expect.model_fields_set and "leak" in launch.expect.ignore:
        yield _no_effect(("expect", "leak_grace"), "while `expect.ignore` leaves out `leak`")
    if launch.expect.ranks.keys() >= {"all", "victims", "survivors"}:
        every, *roles = (launch.expect.ranks[who].model_fields_set for who in ("all", "victims", "survivors"))
        for key in sorted(every.intersection(*roles)):
            yield _no_effect(("expect", "ranks", "all", key), "as `victims` and `survivors` both replace it")


def _in_fault(launch: Scenario, fault: Fault) -> Iterator[Flaw]:
    if "grace" in fault.model_fields_set and not fault.cleanup:
        yield _no_effect(("grace",), "with `cleanup: false`")
    ends_rank = fault.effect.ends_process and fault.target in ("self", "tree") and not fault.later
    if ends_rank and fault.times != 1 and not launch.command:
        yield _no_effect(("times",), f"as {fault.do} ends the rank, and only a `command` restarts one")
