"""Matrix names that no placeholder uses. `matrix: {ranks: [4]}` names a case, but sets no key."""

from collections.abc import Iterator
from typing import Any

from faultlab.scenario.base import Model
from faultlab.scenario.model import Scenario
from faultlab.scenario.origin import Origin, UnusedName
from faultlab.scenario.problems import Flaw, KeyPath, shown
from faultlab.scenario.validation import examine
from faultlab.scenario.yaml import writer
from faultlab.scenario.yaml.expansion import Expansion

_LABELS = ("version", "name", "description", "tags", "id", "matrix")
_COUNTERS = ("run", "repeat", "attempt")  # with numbers for values, these only ask for several equal cases


def noted(scenario: Scenario, expansion: Expansion) -> Scenario:
    """The scenario, knowing which of its matrix names were not used."""
    unused = [name for name in expansion.names if name not in expansion.used]
    found = []
    for name in unused:
        key = "ranks" if name == "world_size" else name
        values = list(_values(scenario, key, expansion.names[name], expansion))
        if key == "ranks" and values and scenario.command and key not in scenario.model_fields_set:
            # Only the run can show how many ranks a command starts, and `ranks` is compared with that.
            scenario, values = scenario.model_copy(update={key: values[0][0]}), []
        if values and not any(agrees for _, agrees in values):
            message = (
                f"the case's name says {shown(values[0][0])}, but `{key}` has another value, because a "
                f"matrix sets no key by itself; write `{key}: ${{{name}}}`, or choose another name"
            )
            found.append(UnusedName(name, values[0][0], True, Flaw(("matrix", name), message, in_key=True)))
        else:
            message = (
                f"is not used, so each of its values runs the same case; write ${{{name}}} where it goes"
            )
            found.append(UnusedName(name, None, False, Flaw(("matrix", name), message, in_key=True)))
    scenario._origin = Origin(tuple(found))
    return scenario


def _values(scenario: Scenario, key: str, value: Any, expansion: Expansion) -> Iterator[tuple[Any, bool]]:
    """For each key of this name that could take the value: the value as data, and whether the key has it."""
    if key in _LABELS or (key in _COUNTERS and str(value).isdigit()):
        return
    literal = Expansion(expansion.here, {}, expansion.budget)
    for launch in scenario.launches():
        if key in launch.env:
            yield str(value), launch.env[key] == literal.value(str(value), ("env", key))
        parts: list[tuple[KeyPath, Model]] = [((), launch), (("expect",), launch.expect)]
        parts += [(("faults", index), fault) for index, fault in enumerate(launch.faults)]
        for path, part in parts:
            # Most keys of a fault belong to one action, and a program's options may have the same names.
            is_key = key in (part.model_fields_set if path[:1] == ("faults",) else type(part).model_fields)
            if is_key:
                meant, _ = examine(type(part), part._given() | {key: literal.value(value, (*path, key))})
                if key in meant._given():
                    data = writer.to_data(getattr(meant, key), (*path, key))
                    yield data, getattr(meant, key) == getattr(part, key)
