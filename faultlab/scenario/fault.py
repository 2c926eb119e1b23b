"""A fault: an action on ranks at a point."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

from faultlab.scenario import fields
from faultlab.scenario import vocabulary as words
from faultlab.scenario.base import Model
from faultlab.scenario.fields import between, one_of
from faultlab.scenario.problems import Flaw
from faultlab.scenario.rules import fault_rules
from faultlab.scenario.yaml import writer

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from faultlab.scenario.keys import FaultKeys


class Fault(Model):
    """An action (`do`) on ranks (`rank`) at a point (`at`). Durations are seconds and sizes bytes."""

    do: Annotated[words.Action, one_of("action", words.Action)]
    rank: fields.Ranks | None = None
    launcher: Annotated[int, between(0)] | None = None
    at: fields.Point | None = "start"
    key: fields.Name | None = None
    nth: Annotated[int, between(1)] = 1
    when: Annotated[words.When, one_of("moment", words.When)] = "before"
    times: fields.Times = 1
    later: fields.Duration = 0.0
    id: fields.Name | None = None
    follows: fields.Name | None = None
    group: fields.Group | None = None
    attempt: Annotated[int, between(1)] | None = None
    target: fields.Target = "self"

    code: Annotated[int, between(0, 255)] = 1
    grace: fields.Period = 5.0
    cleanup: bool = True
    signal: fields.Signal = "SIGTERM"
    error: fields.Raised = "RuntimeError"
    message: fields.Text | None = None
    gil: bool = False
    via: Annotated[words.Via, one_of("way to abort", words.Via)] | None = None
    scope: Annotated[words.Scope, one_of("scope", words.Scope)] = "group"
    peers: fields.Peers | None = None
    direction: Annotated[words.Direction, one_of("direction", words.Direction)] = "both"
    by: fields.Duration | None = None
    jitter: fields.Duration = 0.0
    rate: fields.Rate | None = None
    duration: fields.Duration | None = None
    bytes: fields.Size | None = None

    if TYPE_CHECKING:

        def __init__(self, **keys: Unpack[FaultKeys]) -> None: ...

    def model_post_init(self, context: object, /) -> None:
        if self.follows is not None and "at" not in self.model_fields_set:
            self.__dict__["at"] = None

    @property
    def makes_victim(self) -> bool:
        """Whether the process that it hits, which `target` chooses, counts as a victim."""
        endless_freeze = self.do == "freeze" and self.duration is None
        return endless_freeze or self.do in ("kill", "exit", "signal", "raise", "hang")

    @property
    def freezes(self) -> bool:
        return self.do == "freeze" or (self.do == "signal" and self.signal == "SIGSTOP")

    @property
    def resumes(self) -> bool:
        return self.do == "signal" and self.signal == "SIGCONT"

    @property
    def is_benign(self) -> bool:
        """Whether it only slows things down, so that every rank should still exit 0."""
        return self.do in ("delay", "latency", "throttle")

    @property
    def is_network(self) -> bool:
        return self.do in words.NETWORK_ACTIONS

    def describe(self) -> str:
        """The keys that were set, as one line of YAML."""
        return writer.flow(writer.to_data(self))

    def _flaws(self) -> Iterable[Flaw]:
        return fault_rules.flaws(self)
