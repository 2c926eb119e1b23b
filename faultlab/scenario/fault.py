"""A fault: an action on ranks at a point."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import create_model

from faultlab.protocol.actions import ACTIONS, KEYS, Action, Effect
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


if TYPE_CHECKING:
    _ActionName = str
else:
    _ActionName = fields.choice("action", tuple(ACTIONS))


class _Trigger(Model):
    do: _ActionName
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


# In the order in which a fault is written out.
_OWN_KEYS = sorted(
    dict.fromkeys(key.name for action in ACTIONS.values() for key in action.keys), key="duration".__eq__
)

if TYPE_CHECKING:

    class _WithOwnKeys(_Trigger):
        def __getattr__(self, key: str) -> Any: ...

else:
    _WithOwnKeys = create_model(
        "_WithOwnKeys",
        __base__=_Trigger,
        **{name: (fields.type_of(KEYS[name]), KEYS[name].default) for name in _OWN_KEYS},
    )


class Fault(_WithOwnKeys):
    """An action (`do`) on ranks (`rank`) at a point (`at`). Durations are seconds and sizes bytes."""

    bytes: fields.Size | None = None

    if TYPE_CHECKING:

        def __init__(self, **keys: Unpack[FaultKeys]) -> None: ...

    def model_post_init(self, context: object, /) -> None:
        if self.follows is not None and "at" not in self.model_fields_set:
            self.__dict__["at"] = None
        for key in ACTIONS[self.do].keys if self.do in ACTIONS else ():
            if key.name not in self.model_fields_set:
                self.__dict__[key.name] = key.default

    @property
    def action(self) -> Action:
        return ACTIONS[self.do]

    @property
    def effect(self) -> Effect:
        # Read through getattr, so that a key that is already reported stops the rule that asked.
        options = {key.name: getattr(self, key.name) for key in self.action.keys}
        return self.action.effect_with(options, self.target)

    @property
    def makes_victim(self) -> bool:
        """Whether the process that it hits, which `target` chooses, counts as a victim."""
        return self.effect.makes_victim

    @property
    def is_benign(self) -> bool:
        """Whether it only slows things down, so that every rank should still exit 0."""
        return self.effect.harmless

    @property
    def is_network(self) -> bool:
        return self.effect.links is not None

    def describe(self) -> str:
        """The keys that were set, as one line of YAML."""
        return writer.flow(writer.to_data(self))

    def _flaws(self) -> Iterable[Flaw]:
        return fault_rules.flaws(self)
