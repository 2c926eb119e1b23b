"""The table of actions.

Validation, the schema, the harness, the checks, the reports and the searches all read this table. They ask
for an action's `Effect` and never compare its name, so a new action needs only an entry and a function.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

Options = Mapping[str, Any]  # a fault's own keys, by name

KeyType = Literal[
    "choice", "duration", "exception", "exit code", "flag", "peers", "period", "rate", "signal", "text"
]


@dataclass(frozen=True)
class Key:
    """A key that only some actions take. A `period` is a duration above zero."""

    name: str
    type: KeyType
    default: object = None
    choices: tuple[str, ...] = ()
    noun: str = ""  # the word for one of the choices in an error message
    example: str | None = None  # If set, the key is required, and the error message suggests this value.


@dataclass(frozen=True)
class Effect:
    """What a fault does to the processes that it hits."""

    harmless: bool = False  # It only slows the program down, so every rank should still exit 0.
    makes_victim: bool = False
    ends_process: bool = False
    signal: str | None = None  # the signal that it sends
    raises: bool = False
    pauses: Literal["thread", "gil", "process"] | None = None  # "gil" is a thread that keeps the GIL.
    indefinitely: bool = False  # The pause has no duration.
    aborts: bool = False
    preempts: bool = False  # SIGKILL follows the signal, and also reaches the target's descendants.
    holds: bool = False  # The pause ends early, once everything else is blocked.
    corrupts: bool = False
    on_children: Effect | None = None  # the effect on the descendants, with `target: children`
    replaces_call: Literal["skip", "timeout"] | None = None
    fails_call: bool = False  # The file operation reports an error.
    links: Literal["partitioned", "reset", "slow"] | None = None  # the state that it puts links in

    @property
    def freezes(self) -> bool:
        return self.pauses == "process"

    @property
    def hangs(self) -> bool:
        return self.indefinitely and not self.freezes

    @property
    def resumes(self) -> bool:
        """Whether the fault ends a freeze."""
        return self.signal == "SIGCONT"

    @property
    def is_final(self) -> bool:
        """Whether the process does nothing more afterwards."""
        return self.ends_process or self.indefinitely

    @property
    def needs_its_thread(self) -> bool:
        """Whether only the thread that reached the point can carry out the fault."""
        return self.raises or self.pauses == "thread"


@dataclass(frozen=True)
class Action:
    """One value of a fault's `do`.

    `module` is in `rank/actions` or `harness/actions`, as `runs_in` says, and has the function `act`.
    It may name another function instead, as `module:function`.
    """

    name: str
    runs_in: Literal["rank", "harness"]
    module: str
    effect: Effect | Callable[[Options], Effect]
    # What it did to a rank, as in "rank 1 was killed". `{was}` is was or were, and `{KEY}` a key's value.
    wording: str
    label: str  # the same words for a timeline, which adds the duration
    keys: tuple[Key, ...] = ()
    has_target: bool = False  # `target` may aim it at another process.
    hits_all_at_once: bool = False  # With `rank: all`, the first rank to arrive fires it for every rank.
    counts_link_bytes: bool = False  # `bytes` lets that many bytes through first.
    points: tuple[str, ...] = ()  # If any are given, it can act only at these points.
    moments: tuple[str, ...] = ("before", "after")  # the values of `when` that a search tries
    # Returns the keys that a search gives it, from the longest harmless delay in seconds.
    search_keys: Callable[[float], Options] = lambda delay_s: {}
    default_in: tuple[Literal["sweep", "hunt"], ...] = ()  # the searches that use it even without `--do`

    @property
    def function(self) -> str:
        """The function that carries out the action, as `module:function`."""
        return self.module if ":" in self.module else f"{self.module}:act"

    @property
    def is_harmless(self) -> bool:
        """Whether the action is harmless whatever its keys are."""
        return isinstance(self.effect, Effect) and self.effect.harmless

    def effect_with(self, options: Options, target: str = "self") -> Effect:
        effect = self.effect if isinstance(self.effect, Effect) else self.effect(options)
        if target == "children":
            return Effect(makes_victim=effect.makes_victim, on_children=effect)
        return effect


def _hang(options: Options) -> Effect:
    return Effect(makes_victim=True, pauses="gil" if options["gil"] else "thread", indefinitely=True)


def _freeze(options: Options) -> Effect:
    indefinitely = options["duration"] is None
    return Effect(makes_victim=indefinitely, pauses="process", indefinitely=indefinitely)


def _signal(options: Options) -> Effect:
    stops = options["signal"] == "SIGSTOP"
    return Effect(
        makes_victim=True, signal=options["signal"], pauses="process" if stops else None, indefinitely=stops
    )


def _preempt(options: Options) -> Effect:
    return Effect(makes_victim=True, signal=options["signal"], preempts=True)


_SIGNAL = Key("signal", "signal", "SIGTERM")
_DURATION = Key("duration", "duration")
_PEERS = Key("peers", "peers")
_DIRECTION = Key("direction", "choice", "both", ("both", "in", "out"), "direction")
_ERRNOS = (
    "ENOSPC", "EDQUOT", "EIO", "EROFS", "EACCES", "EPERM", "ESTALE", "ETIMEDOUT", "EBUSY", "EFBIG", "EMFILE",
    "ENOENT", "ENOTCONN", "EXDEV",
)  # fmt: skip
_VIA_EXAMPLE = "torch (the group's own abort()) or via: faultlab"

_TABLE = (
    Action(
        "kill", "harness", "builtin:send_signal",
        Effect(makes_victim=True, ends_process=True, signal="SIGKILL"),
        wording="{was} killed", label="killed",
        has_target=True, default_in=("sweep", "hunt"),
    ),
    Action(
        "exit", "rank", "builtin:forced_exit", Effect(makes_victim=True, ends_process=True),
        wording="{was} made to exit", label="forced to exit",
        keys=(Key("code", "exit code", 1), Key("grace", "period", 5.0), Key("cleanup", "flag", True)),
    ),
    Action(
        "signal", "harness", "builtin:send_signal", _signal,
        wording="got {signal}", label="got {signal}",
        keys=(_SIGNAL,), has_target=True,
    ),
    Action(
        "preempt", "harness", "builtin:preempt", _preempt,
        wording="{was} pre-empted", label="pre-empted ({signal}, {grace} of grace)",
        keys=(Key("grace", "period", 30.0), _SIGNAL, Key("children", "flag", True)),
        has_target=True, hits_all_at_once=True,
    ),
    Action(
        "raise", "rank", "builtin:raise_error", Effect(makes_victim=True, raises=True),
        wording="raised an injected {error}", label="raised {error}",
        keys=(Key("error", "exception", "RuntimeError"), Key("message", "text")),
    ),
    Action(
        "io_error", "rank", "builtin:io_error", Effect(makes_victim=True, raises=True, fails_call=True),
        wording="got an injected {errno}", label="got {errno}",
        keys=(Key("errno", "choice", "ENOSPC", _ERRNOS, "errno"),),
        points=("file", "read:"), moments=("before",),
    ),
    Action(
        "hang", "rank", "builtin:hang", _hang,
        wording="hung", label="hung",
        keys=(Key("gil", "flag", False),), default_in=("sweep", "hunt"),
    ),
    Action(
        "delay", "rank", "builtin:delay", Effect(harmless=True, pauses="thread"),
        wording="{was} delayed by {duration}", label="delayed",
        keys=(replace(_DURATION, example="2s"),),
        search_keys=lambda delay_s: {"duration": delay_s}, default_in=("hunt",),
    ),
    Action(
        "hold", "rank", "builtin:hold", Effect(harmless=True, pauses="thread", holds=True),
        wording="{was} held", label="held",
        keys=(replace(_DURATION, default=2.0),),
    ),
    Action(
        "freeze", "harness", "builtin:send_signal", _freeze,
        wording="{was} frozen", label="frozen",
        keys=(_DURATION,), has_target=True,
    ),
    Action(
        "timeout", "rank", "builtin:replace_call", Effect(replaces_call="timeout"),
        wording="{was} made to time out", label="made to time out",
        points=("collective", "store", "init", "new_group"),
    ),
    Action(
        "skip", "rank", "builtin:replace_call", Effect(replaces_call="skip"),
        wording="skipped", label="made to skip",
        points=("collective", "step", "destroy", "call:"),
    ),
    Action(
        "corrupt", "rank", "builtin:corrupt", Effect(corrupts=True),
        wording="had an element corrupted ({value})", label="corrupted ({value})",
        keys=(Key("value", "choice", "nan", ("nan", "inf", "bitflip"), "value"),),
        points=("collective", "step", "batch", "forward"),
    ),
    Action(
        "abort", "rank", "builtin:abort", Effect(aborts=True),
        wording="aborted", label="aborted",
        keys=(
            Key("via", "choice", None, ("torch", "faultlab"), "way to abort", _VIA_EXAMPLE),
            Key("scope", "choice", "group", ("group", "work"), "scope"),
        ),
        moments=("blocked",), search_keys=lambda delay_s: {"via": "faultlab"},
    ),
    Action(
        "partition", "harness", "builtin:change_links", Effect(links="partitioned"),
        wording="{was} cut off", label="partitioned",
        keys=(_PEERS, _DIRECTION, _DURATION), counts_link_bytes=True,
    ),
    Action(
        "reset", "harness", "builtin:change_links", Effect(links="reset"),
        wording="had connections reset", label="connections reset",
        keys=(_PEERS,), counts_link_bytes=True,
    ),
    Action(
        "latency", "harness", "builtin:change_links", Effect(harmless=True, links="slow"),
        wording="{was} given slow links", label="links slowed",
        keys=(
            _PEERS, _DIRECTION, Key("by", "duration", example="50ms"), Key("jitter", "duration", 0.0),
            _DURATION,
        ),
        search_keys=lambda delay_s: {"by": round(delay_s / 5, 4), "duration": delay_s},
    ),
    Action(
        "throttle", "harness", "builtin:change_links", Effect(harmless=True, links="slow"),
        wording="{was} given slow links", label="links throttled",
        keys=(_PEERS, _DIRECTION, Key("rate", "rate", example="1MB/s"), _DURATION),
        search_keys=lambda delay_s: {"rate": 1e6, "duration": delay_s},
    ),
)  # fmt: skip

ACTIONS = {action.name: action for action in _TABLE}
# Each key as the first action that takes it defines it. A later action may give it another default.
KEYS = {key.name: key for action in reversed(_TABLE) for key in action.keys}


def default_actions(search: str) -> tuple[str, ...]:
    return tuple(action.name for action in _TABLE if search in action.default_in)
