"""A fault, which is an action on ranks at a point, and the rules about which of its keys go together.

The keys that say where and when a fault fires are declared here. The keys that belong to one action, such as
`code` for `exit`, come from the table in `protocol/actions.py`, so a new action needs no new field here.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict

from pydantic import create_model

from faultlab.protocol.actions import ACTIONS, KEYS, Action, Effect
from faultlab.protocol.points import POINTS, Point, counts_bytes, point_of
from faultlab.scenario import fields, vocabulary, writer
from faultlab.scenario.base import Model, apply
from faultlab.scenario.fields import DurationLike, ErrorLike, between, one_of
from faultlab.scenario.problems import Flaw

if TYPE_CHECKING:
    from typing_extensions import Unpack

    _ActionName = str
else:
    _ActionName = fields.choice("action", tuple(ACTIONS))

# `corrupt` finds data both before and after any point but these.
_MOMENTS_WITH_DATA = {
    **dict.fromkeys(("step", "batch", "forward", "send"), ("before",)),
    **dict.fromkeys(("barrier", "monitored_barrier"), ()),
    "recv": ("after",),
}


class _RequiredFaultKeys(TypedDict):
    do: str


class FaultKeys(_RequiredFaultKeys, total=False):
    """The keywords of `Fault(...)`, for type checkers and editors."""

    rank: int | Sequence[int] | Literal["all"] | None
    launcher: int | None
    at: str | None
    key: str | None
    nth: int
    when: vocabulary.When
    times: int | Literal["always"]
    later: DurationLike
    id: str | None
    follows: str | None
    group: Sequence[int] | None
    attempt: int | None
    target: str
    code: int
    grace: DurationLike
    cleanup: bool
    signal: str | int
    children: bool
    error: ErrorLike
    message: str | None
    errno: str
    gil: bool
    value: Literal["nan", "inf", "bitflip"]
    via: Literal["torch", "faultlab"] | None
    scope: Literal["group", "work"]
    peers: int | Literal["store"] | Sequence[int | Literal["store"]] | None
    direction: Literal["both", "in", "out"]
    by: DurationLike | None
    jitter: DurationLike
    rate: float | str | None
    duration: DurationLike | None
    bytes: int | str | None


class _Trigger(Model):
    do: _ActionName
    rank: fields.Ranks | None = None
    launcher: Annotated[int, between(0)] | None = None
    at: fields.Point | None = "start"
    key: fields.Name | None = None
    nth: Annotated[int, between(1)] = 1
    when: Annotated[vocabulary.When, one_of("moment", vocabulary.When)] = "before"
    times: fields.Times = 1
    later: fields.Duration = 0.0
    id: fields.Name | None = None
    follows: fields.Name | None = None
    group: fields.Group | None = None
    attempt: Annotated[int, between(1)] | None = None
    target: fields.Target = "self"


if TYPE_CHECKING:

    class _WithActionKeys(_Trigger):
        def __getattr__(self, key: str) -> Any: ...

else:
    # A fault is written out in this order: that of the table, but with `duration` last.
    _names = dict.fromkeys(key.name for action in ACTIONS.values() for key in action.keys)
    _WithActionKeys = create_model(
        "_WithActionKeys",
        __base__=_Trigger,
        **{
            name: (fields.type_of(KEYS[name]), KEYS[name].default)
            for name in sorted(_names, key=lambda name: name == "duration")
        },
    )


class Fault(_WithActionKeys):
    """An action (`do`) on ranks (`rank`) at a point (`at`). Durations are in seconds, and sizes in bytes."""

    bytes: fields.Size | None = None

    if TYPE_CHECKING:

        def __init__(self, **keys: Unpack[FaultKeys]) -> None: ...

    def model_post_init(self, context: object, /) -> None:
        """Set the defaults that depend on other keys. Two actions may give one key different defaults."""
        if self.follows is not None and "at" not in self.model_fields_set:
            self.__dict__["at"] = None
        if self.do in ACTIONS:  # It is not, while a model with a wrong action is being salvaged.
            for key in self.action.keys:
                if key.name not in self.model_fields_set:
                    self.__dict__[key.name] = key.default

    @property
    def action(self) -> Action:
        return ACTIONS[self.do]

    @property
    def effect(self) -> Effect:
        """What the action does, given this fault's keys and target."""
        # getattr ends the calling rule at a key that was wrong; see `base.apply`.
        options = {key.name: getattr(self, key.name) for key in self.action.keys}
        return self.action.effect_with(options, self.target)

    @property
    def makes_victim(self) -> bool:
        """Whether the process that the fault hits, which `target` chooses, counts as a victim."""
        return self.effect.makes_victim

    @property
    def is_harmless(self) -> bool:
        """Whether the fault only slows things down, so that every rank should still exit with 0."""
        return self.effect.harmless

    @property
    def is_network(self) -> bool:
        return self.effect.links is not None

    def describe(self) -> str:
        """Return the keys that were set as one line of YAML, which `--fault` accepts."""
        return writer.one_line(writer.to_data(self))

    def _flaws(self) -> Iterable[Flaw]:
        return apply(
            self,
            _names_a_process,
            _keys_belong_to_action,
            _required_keys_are_given,
            _filters_fit_point,
            _bytes_can_be_counted,
            _moment_fits_point,
            _point_fits_action,
            _replacement_comes_before_call,
            _corruption_finds_data,
            _target_fits_action,
            _children_can_be_targeted,
            _warning_is_not_final,
            _work_can_be_aborted,
        )


def _actions_where(condition: Callable[[Action], bool]) -> list[str]:
    return [action.name for action in ACTIONS.values() if condition(action)]


def _listed(names: list[str], conjunction: str) -> str:
    return f"{', '.join(names[:-1])} {conjunction} {names[-1]}"


def _point(fault: Fault) -> Point:
    """Return the fault's point. A fault that only `follows` has none, and is allowed as little as `start`."""
    return point_of(fault.at) or POINTS["start"]


def _names_a_process(fault: Fault) -> Iterator[Flaw]:
    if fault.rank is None and fault.launcher is None:
        yield Flaw((), "the fault has no rank; add `rank:` with a number, a list or all")


def _keys_belong_to_action(fault: Fault) -> Iterator[Flaw]:
    for name in fault.given_keys():
        if name not in KEYS:
            continue
        owners = [action.name for action in ACTIONS.values() if any(key.name == name for key in action.keys)]
        if fault.do not in owners:
            message = f"does not apply to {fault.do}, only to {', '.join(owners)}; remove it"
            yield Flaw((name,), message, in_key=True)


def _required_keys_are_given(fault: Fault) -> Iterator[Flaw]:
    for key in fault.action.keys:
        if key.example and getattr(fault, key.name) is None:
            yield Flaw((), f"{fault.do} needs `{key.name}`; add {key.name}: {key.example}")


def _filters_fit_point(fault: Fault) -> Iterator[Flaw]:
    if fault.at is None:
        for key in ("nth", "times"):
            if getattr(fault, key) != 1:
                yield Flaw((key,), "counts arrivals at a point; add `at`, or remove it", in_key=True)
    if fault.key is not None and _point(fault).filter != "key":
        yield Flaw(("key",), "applies only to store points; use `at: store`, or remove it", in_key=True)
    if fault.group is not None and _point(fault).filter != "group":
        message = "applies only to communication operations, init, new_group and destroy; remove it"
        yield Flaw(("group",), message, in_key=True)


def _bytes_can_be_counted(fault: Fault) -> Iterator[Flaw]:
    if fault.bytes is not None and not counts_bytes(fault.at) and not fault.action.counts_link_bytes:
        actions = _listed(_actions_where(lambda action: action.counts_link_bytes), "and")
        yield Flaw(("bytes",), f"applies only at a write: point, or to {actions}; remove it", in_key=True)


def _moment_fits_point(fault: Fault) -> Iterator[Flaw]:
    if fault.at is None and fault.when != "before":
        yield Flaw(("when",), "needs a point; add `at`, or remove it")
    elif fault.when in ("blocked", "during") and fault.when not in _point(fault).moments:
        verb = "waits" if fault.when == "blocked" else "lasts"
        message = f"{fault.when} needs a point that {verb}, and {fault.at} does not; use before or after"
        yield Flaw(("when",), message)


def _point_fits_action(fault: Fault) -> Iterator[Flaw]:
    allowed = fault.action.points
    names = [name for point in allowed for name in (*POINTS[point].includes, point)]
    if not allowed or _point(fault).name in names:
        return
    if "file" in allowed:
        choices = _listed([name + POINTS[name].argument for name in names], "or")
        yield Flaw(("at",), f"{fault.do} needs a file operation; set `at` to {choices}")
    else:
        first, *rest = ["a communication operation" if point == "collective" else point for point in allowed]
        choices = f"{first} or {', '.join(rest)}" if rest else first
        yield Flaw(("at",), f"{fault.do} needs an operation; set `at` to {choices}")


def _replacement_comes_before_call(fault: Fault) -> Iterator[Flaw]:
    effect = fault.action.effect
    if callable(effect) or not (effect.replaces_call or effect.fails_call):
        return
    if fault.when != "before":
        yield Flaw(("when",), f"{fault.do} takes the operation's place, so it fires only before; remove it")
    if fault.later:
        yield Flaw(("later",), f"{fault.do} takes the operation's place, so it cannot fire later; remove it")


def _corruption_finds_data(fault: Fault) -> Iterator[Flaw]:
    if not fault.effect.corrupts:
        return
    moments = _MOMENTS_WITH_DATA.get(fault.at or "", ("before", "after"))
    if not moments:
        yield Flaw(("at",), f"{fault.at} has no data to corrupt; choose another point")
    elif fault.when not in moments:
        choices = " or ".join(f"`when: {moment}`" for moment in moments)
        yield Flaw(("when",), f"{fault.at} has no data to corrupt at `when: {fault.when}`; use {choices}")
    if fault.later:
        yield Flaw(("later",), f"{fault.do} changes the call's own data, so it cannot fire later; remove it")


def _target_fits_action(fault: Fault) -> Iterator[Flaw]:
    if fault.target != "self" and not fault.action.has_target:
        actions = _listed(_actions_where(lambda action: action.has_target), "or")
        yield Flaw(("target",), f"{fault.do} acts only on self; remove it, or use {actions}")


def _children_can_be_targeted(fault: Fault) -> Iterator[Flaw]:
    effect = fault.effect.on_children
    if not effect:
        return
    if effect.preempts:
        yield Flaw(("target",), f"{fault.do} reaches a rank's children too; remove it, or use signal")
    elif fault.rank is None:
        yield Flaw(("target",), "children means those of a rank; add `rank`, or use `target: tree`")


def _warning_is_not_final(fault: Fault) -> Iterator[Flaw]:
    if fault.effect.preempts and fault.signal in ("SIGKILL", "SIGSTOP", "SIGCONT"):
        yield Flaw(("signal",), f"{fault.signal} is no warning that a job can act on; use SIGTERM or SIGUSR1")


def _work_can_be_aborted(fault: Fault) -> Iterator[Flaw]:
    if fault.scope != "work" or KEYS["scope"] not in fault.action.keys:
        return
    if fault.at not in ("send", "recv") or fault.when not in ("during", "blocked") or fault.via == "torch":
        needs = "`via: faultlab`, `at: send` or recv, and `when: during` or blocked"
        yield Flaw(("scope",), f"work needs {needs}; or use group")
