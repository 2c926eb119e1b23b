"""What a run recorded of a job's training state: digests of its weights, and of the files that it wrote."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from faultlab.protocol import events
from faultlab.protocol.events import DIGEST_LENGTH, Format, NonFinite, Samples

if TYPE_CHECKING:
    from faultlab.history.model import Call, Group


@dataclass(frozen=True, eq=False)
class Parameters:
    """Those of one optimizer, or those of a DDP wrapper that no optimizer has."""

    names: tuple[str, ...]
    groups: tuple[Group | None, ...]  # for each, the group over which DDP replicates it


@dataclass(frozen=True, eq=False, slots=True)
class Weights:
    t: float
    parameters: Parameters
    digests: str  # one after the other, as there is a record for every step
    non_finite: dict[str, NonFinite]  # by name
    step: Samples | None  # None if no optimizer step led to it

    @property
    def by_name(self) -> dict[str, str]:
        starts = range(0, len(self.digests), DIGEST_LENGTH)
        digests = (self.digests[start : start + DIGEST_LENGTH] for start in starts)
        return dict(zip(self.parameters.names, digests, strict=True))


@dataclass(frozen=True, eq=False)
class Content:
    """A written file when it was closed."""

    t: float
    format: Format
    tensors: dict[str, str]  # name -> "float32[4, 2] DIGEST"
    numbers: dict[str, str]
    non_finite: dict[str, NonFinite]

    def shape_of(self, name: str) -> str:
        """With the dtype. Empty if there is no such tensor."""
        return self.tensors.get(name, "").rpartition(" ")[0]

    def holds(self, weights: Weights) -> bool:
        """Whether it has one of these parameters, by its value or by its name in a state_dict."""
        if not {text[-DIGEST_LENGTH:] for text in self.tensors.values()}.isdisjoint(weights.by_name.values()):
            return True
        splits = [name.split(".") for name in self.tensors]
        ends = {".".join(parts[start:]) for parts in splits for start in range(len(parts))}
        return any(name.partition(".")[2] in ends for name in weights.parameters.names if "." in name)


@dataclass(eq=False)
class State:
    """One process's records. They are empty unless `Launch.records_state`."""

    weights: list[Weights] = field(default_factory=list)
    contents: dict[Call, Content] = field(default_factory=dict)  # by the `write:`
    generators: dict[str, str] = field(default_factory=dict)  # digests of the random generators at its exit
    _parameters: dict[int, Parameters] = field(default_factory=dict)  # by the event's number

    def add_parameters(self, event: events.Parameters, group_of: Callable[[int], Group]) -> None:
        groups = tuple(None if n is None else group_of(n) for n in event["groups"])
        self._parameters[event["n"]] = Parameters(tuple(event["names"]), groups)

    def add_weights(self, event: events.Weights, t: float) -> None:
        parameters = self._parameters[event["parameters"]]
        non_finite = {parameters.names[index]: value for index, value in event["non_finite"]}
        self.weights.append(Weights(t, parameters, event["digests"], non_finite, event.get("step")))

    def add_content(self, event: events.FileContent, write: Call, t: float) -> None:
        parts = event["tensors"], event["numbers"], event["non_finite"]
        self.contents[write] = Content(t, event["format"], *parts)
