"""Finds the keys and matrix names that are valid, but have no effect where they stand.

None of them stops a file from loading. Each gives a warning. If it makes a case claim something that the case
does not test, it also makes the case's runs invalid. For example, `matrix: {ranks: [4]}` names a case
`[ranks=4]`, but without `ranks: ${ranks}` that case runs on two ranks.
"""

from collections.abc import Iterator
from typing import Any

from faultlab.scenario import writer
from faultlab.scenario.base import Model, examine, under
from faultlab.scenario.check_table import CHECKS, TABLE
from faultlab.scenario.expansion import Expansion
from faultlab.scenario.expect import DEFAULT_CHECKS, Expect
from faultlab.scenario.fault import Fault
from faultlab.scenario.model import Origin, Scenario, UnusedName
from faultlab.scenario.problems import Flaw, KeyPath, Problem, explain, shown

_CHECK_OF_KEY = {key: check.name for check in TABLE for key in check.keys}
_CHECKS_ON_REQUEST = {check.name for check in TABLE if check.on_request}
_VALUES_THAT_ASK_NOTHING: tuple[object, ...] = (None, (), {}, "forced")

# These keys do not affect a run, so a matrix name cannot contradict them.
_LABEL_KEYS = ("version", "name", "description", "tags", "id", "matrix")
# With numbers for values, these matrix names only ask for several equal cases.
_COUNTER_NAMES = ("run", "repeat", "attempt")


def reasons_invalid(scenario: Scenario) -> list[str]:
    """Return the reasons why no run of this case can pass."""
    return [explain(flaw) for flaw in _untested_claims(scenario)]


def warnings_of(scenario: Scenario) -> list[Problem]:
    """Return the case's warnings. Each has a file and a line if its key was read from a file."""
    return [scenario._origin.places.get(flaw) or Problem(explain(flaw)) for flaw in flaws(scenario)]


def flaws(scenario: Scenario) -> Iterator[Flaw]:
    """Yield all that deserves a warning, starting with what also makes the runs invalid."""
    yield from _untested_claims(scenario)
    yield from (name.flaw for name in scenario._origin.unused_names if not name.contradicts)
    for path, launch, written_keys in _launches(scenario):
        yield from under(path, (flaw for flaw in _idle_keys(launch) if flaw.path[0] in written_keys))
    for index, entry in enumerate(scenario.then):
        for key in sorted({"name", "tags"} & entry.model_fields_set):
            yield _no_effect(("then", index, key), "in `then`", "set it at the top of the scenario")
    if scenario.storage != "shared" and not any(launch.is_on_nodes for launch in scenario.launches()):
        yield _no_effect(("storage",), "on one node", "add `nodes: 2`")
    if scenario.known_bug and not scenario.then:
        idle_checks = _CHECKS_ON_REQUEST - asked_checks(scenario.expect)
        idle_checks |= {check for key, check in DEFAULT_CHECKS.items() if not getattr(scenario.expect, key)}
        for check in sorted(idle_checks.intersection(scenario.known_bug.fails)):
            message = f"`{check}` cannot fail, as `expect` asks nothing of it; add the expectation"
            yield Flaw(("known_bug", "fails"), message)


def _launches(scenario: Scenario) -> Iterator[tuple[KeyPath, Scenario, set[str]]]:
    """Yield each launch's path, the launch, and the keys that were written for it and serve no other."""
    first, *later = scenario.written_launches()
    yield (), first, first.model_fields_set - _keys_used_later(first, later)
    for index, (entry, launch) in enumerate(zip(scenario.then, later, strict=True)):
        yield ("then", index), launch, entry.model_fields_set


def _keys_used_later(first: Scenario, later: list[Scenario]) -> set[str]:
    """Return the keys that may be idle in the first launch, but act in a launch that inherits them."""
    return {
        key
        for launch in later
        for key in {"preload", "store"} - {flaw.path[0] for flaw in _idle_keys(launch)}
        if getattr(launch, key) == getattr(first, key)
    }


def _untested_claims(scenario: Scenario) -> Iterator[Flaw]:
    yield from (name.flaw for name in scenario._origin.unused_names if name.contradicts)
    for path, launch, _ in _launches(scenario):
        yield from under((*path, "expect"), _ignored_expectations(launch.expect))


def asked_checks(expect: Expect) -> set[str]:
    """Return the checks of which the scenario itself asks something."""
    return {check for _, check in _expectations(expect)}


def _expectations(expect: Expect) -> Iterator[tuple[KeyPath, str]]:
    """Yield each key that asks something of the run, with the check that judges it."""
    for key, value in expect.given_keys().items():
        if key in _CHECK_OF_KEY and value is not False and value not in _VALUES_THAT_ASK_NOTHING:
            yield (key,), _CHECK_OF_KEY[key]
    for rank, rank_expect in expect.ranks.items():
        for key, value in rank_expect.given_keys().items():
            if value not in (None, ()):
                yield ("ranks", rank, key), "dump" if key == "dump" else "outcome"


def _ignored_expectations(expect: Expect) -> Iterator[Flaw]:
    if set(CHECKS) <= set(expect.ignore):
        yield Flaw(("ignore",), "leaves out every check, so nothing is tested; remove one")
    for path, check in _expectations(expect):
        if check in expect.ignore:
            message = f"is not checked, because `expect.ignore` leaves out `{check}`; remove one of the two"
            yield Flaw(path, message, in_key=True)


def _no_effect(path: KeyPath, where: str, hint: str = "remove it") -> Flaw:
    return Flaw(path, f"has no effect {where}; {hint}", in_key=True)


def _idle_keys(launch: Scenario) -> Iterator[Flaw]:
    """Yield a flaw for each key that another key of the launch makes pointless."""
    if launch.command:
        if launch.preload:
            yield _no_effect(("preload",), "with `command`, which starts its own ranks")
        if launch.store == "external":
            yield _no_effect(("store",), "with `command`, which decides who hosts the store")
    elif launch.preload and launch.start_method == "cold":
        yield _no_effect(("preload",), "with `start_method: cold`")
    if launch.hosts and not launch.is_on_nodes:
        yield _no_effect(("hosts",), "without `nodes`")
    for index, fault in enumerate(launch.faults):
        yield from under(("faults", index), _idle_keys_of_fault(launch, fault))
    if "leak_grace" in launch.expect.model_fields_set and "leak" in launch.expect.ignore:
        yield _no_effect(("expect", "leak_grace"), "while `expect.ignore` leaves out `leak`")
    roles = ("all", "victims", "survivors")
    if launch.expect.ranks.keys() >= set(roles):
        for key in sorted(set.intersection(*(launch.expect.ranks[role].model_fields_set for role in roles))):
            yield _no_effect(("expect", "ranks", "all", key), "as `victims` and `survivors` both replace it")


def _idle_keys_of_fault(launch: Scenario, fault: Fault) -> Iterator[Flaw]:
    if "grace" in fault.model_fields_set and not fault.cleanup:
        yield _no_effect(("grace",), "with `cleanup: false`")
    ends_rank = fault.effect.ends_process and fault.target in ("self", "tree") and not fault.later
    if ends_rank and fault.times != 1 and not launch.command:
        yield _no_effect(("times",), f"as {fault.do} ends the rank, and only a `command` restarts one")


def with_unused_names(scenario: Scenario, expansion: Expansion) -> Scenario:
    """Return the scenario with a record of the matrix names that no placeholder used."""
    unused = []
    for name in expansion.names:
        if name in expansion.used:
            continue
        key = "ranks" if name == "world_size" else name
        readings = list(_readings_as_key(scenario, key, expansion.names[name], expansion))
        claimed = readings[0][0] if readings else None
        contradicts = bool(readings) and not any(agrees for _, agrees in readings)
        if key == "ranks" and readings and scenario.command and key not in scenario.model_fields_set:
            # Only the run can show how many ranks a command starts, and `ranks` is compared with that.
            scenario = scenario.model_copy(update={key: claimed})
            contradicts = False
        if contradicts:
            message = (
                f"the case's name says {shown(claimed)}, but `{key}` has another value, because a "
                f"matrix sets no key by itself; write `{key}: ${{{name}}}`, or choose another name"
            )
        else:
            message = (
                f"is not used, so each of its values runs the same case; write ${{{name}}} where it goes"
            )
        flaw = Flaw(("matrix", name), message, in_key=True)
        unused.append(UnusedName(name, claimed if contradicts else None, contradicts, flaw))
    scenario._origin = Origin(tuple(unused))
    return scenario


def _readings_as_key(
    scenario: Scenario, key: str, value: Any, expansion: Expansion
) -> Iterator[tuple[Any, bool]]:
    """Try a matrix's value as the value of each key or variable named `key`.

    Wherever it would be valid, yield the value as plain data, and whether the scenario has that value there.
    """
    if key in _LABEL_KEYS or (key in _COUNTER_NAMES and str(value).isdigit()):
        return
    expand = Expansion(expansion.here, {}, expansion.budget).expand
    for launch in scenario.launches():
        if key in launch.env:
            yield str(value), launch.env[key] == expand(str(value), ("env", key))
        parts: list[tuple[KeyPath, Model]] = [((), launch), (("expect",), launch.expect)]
        parts += [(("faults", index), fault) for index, fault in enumerate(launch.faults)]
        for path, part in parts:
            # Most keys of a fault belong to one action, and a program's options may have the same names.
            keys = part.model_fields_set if isinstance(part, Fault) else type(part).model_fields
            if key not in keys:
                continue
            meant, _ = examine(type(part), part.given_keys() | {key: expand(value, (*path, key))})
            if key in meant.given_keys():
                data = writer.to_data(getattr(meant, key), (*path, key))
                yield data, getattr(meant, key) == getattr(part, key)
