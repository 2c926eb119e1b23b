"""What is known of a case from the place where it was written, beyond its keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from faultlab.scenario.problems import Flaw, Problem


@dataclass(frozen=True)
class UnusedName:
    """A matrix name that no placeholder uses."""

    name: str
    value: object  # plain data; kept only if it contradicts
    contradicts: bool  # it is also the name of a key, and that key has another value
    flaw: Flaw


@dataclass(frozen=True)
class Origin:
    unused_names: tuple[UnusedName, ...] = ()
    places: Mapping[Flaw, Problem] = field(default_factory=dict)  # of the warnings
