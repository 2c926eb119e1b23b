"""Guesses from an option's name what it does to the length of a job. Only a trial run proves such a guess."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable

from faultlab.protocol.options import Option


class Role(enum.Enum):
    SAVE_INTERVAL = enum.auto()
    SAVE_STRATEGY = enum.auto()  # It chooses between saving by steps and by epochs.
    KEPT_SAVES = enum.auto()
    EVAL_INTERVAL = enum.auto()
    OTHER_INTERVAL = enum.auto()
    EVAL_SIZE = enum.auto()
    STEPS = enum.auto()
    EPOCHS = enum.auto()
    WARM_UP = enum.auto()
    EPOCH_BATCHES = enum.auto()
    EPOCH_SAMPLES = enum.auto()
    BATCH_SIZE = enum.auto()  # on one rank, in one forward pass
    TOTAL_BATCH_SIZE = enum.auto()
    ACCUMULATION = enum.auto()
    WORKERS = enum.auto()
    SEQUENCE_LENGTH = enum.auto()
    MODEL_SIZE = enum.auto()
    UNRELATED = enum.auto()
    UNKNOWN = enum.auto()


_SAVE = "saves?|saving|checkpoint(s|er|ing)?|ckpts?|chkpts?|snapshots?|recovery|dump"
_EVAL = "eval|evals|evaluat(e|ion)|val|valid|validat(e|ion)|test"
_EVERY = "every|interval|freq|frequency|period"
_STEP = "steps?|iters?|iterations?|updates?|batches|niters?|nsteps?"
_EPOCH = "n?epochs?"
_SAMPLES = "samples|examples|images|rows"
_BATCH = "batch|batchsize|bsz?|mbs"
_FILLER = "max|maximum|num|number|n|of|total|train|training|size|limit"
_UNRELATED = (
    "seed|port|rank|ranks|world|gpus?|nodes?|nproc|devices|timeout|seconds|secs?|minutes|mins|hours|time|ms|"
    "gc|profil(e|er|ing)|debug|memory|activation|start|resume|load|lr|degree|classes|patience"
)
_MODEL = "layers?|nlayers?|depth|hidden|width|dim|embd|embed|embedding|heads?|channels|experts|blocks|ffn"
_MODEL_NAMES = "model|arch|architecture|flavor|backbone|variant"

# The first role counts for which each pattern matches a word of the option's name or of its section.
_RULES: tuple[tuple[Role, tuple[str, ...]], ...] = (
    (Role.UNRELATED, (_UNRELATED,)),
    (Role.KEPT_SAVES, (_SAVE, "keep|kept|limit|hist|history|top|retain|max")),
    (Role.KEPT_SAVES, ("keep", "last|latest|k|n|max")),
    (Role.SAVE_INTERVAL, (_SAVE, f"{_EVERY}|{_STEP}|{_EPOCH}")),
    (Role.EVAL_INTERVAL, (_EVAL, _EVERY)),
    (Role.EVAL_SIZE, (_EVAL, f"iters?|iterations|batches|tokens|{_BATCH}|{_SAMPLES}")),
    (Role.UNRELATED, (_EVAL, "accumulation|delay")),
    (Role.EVAL_INTERVAL, (_EVAL, _STEP)),
    (Role.UNRELATED, (_EVAL,)),
    (Role.ACCUMULATION, ("acc|accum|accumulate|accumulation",)),
    (Role.OTHER_INTERVAL, (_EVERY,)),
    (Role.OTHER_INTERVAL, ("log|logging|sync", _STEP)),
    (Role.EPOCH_BATCHES, (_EPOCH, f"{_STEP}|len|length")),
    (Role.EPOCH_BATCHES, ("limit|max", "batches")),
    (Role.TOTAL_BATCH_SIZE, (_BATCH, "global|total|effective")),
    (Role.BATCH_SIZE, (_BATCH,)),
    (Role.EPOCH_SAMPLES, (_SAMPLES, "train|training|data|dataset|epoch|max|num|n")),
    (Role.WORKERS, ("workers",)),
    (Role.SEQUENCE_LENGTH, ("seq|sequence|context|ctx|block|max", "len|length")),
    (Role.SEQUENCE_LENGTH, ("block", "size")),
    (Role.MODEL_SIZE, ("img|image|input|crop|vocab|intermediate", "size")),
    (Role.MODEL_SIZE, (f"{_MODEL}|resolution",)),
)


def role_of(option: Option) -> Role:
    *sections, name = (_words(part) for part in option["name"].split("."))
    words = [*(sections[-1] if sections else []), *name]
    if not _is_number(option):
        if _has(words, _SAVE) and _has(name, "strategy") and "steps" in option.get("choices", ()):
            return Role.SAVE_STRATEGY
        names_model = _consists_of(name, f"{_MODEL_NAMES}|name|or|path|size|type") and _has(
            words, _MODEL_NAMES
        )
        return Role.MODEL_SIZE if names_model and option["kind"] == "text" else Role.UNRELATED
    if _has(name, "warm|warmup"):
        return Role.WARM_UP if _has(name, f"{_STEP}|{_EPOCH}") or number_of(option) > 2 else Role.UNRELATED
    for role, patterns in _RULES:
        if all(_has(words, pattern) for pattern in patterns):
            return role
    for role, unit in (
        (Role.STEPS, _STEP),
        (Role.EPOCHS, _EPOCH),
        (Role.EPOCH_SAMPLES, f"{_SAMPLES}|data(set)?"),
    ):
        if _has(name, unit) and _consists_of(name, f"{unit}|{_FILLER}"):
            return role
    return Role.UNKNOWN


class Options:
    """The options of a job by their roles. Among those of one role, the ones that are in use come first."""

    def __init__(self, options: Iterable[Option]) -> None:
        self.all = {option["name"]: option for option in options}
        self._by_role: dict[Role, list[Option]] = {role: [] for role in Role}
        for option in sorted(self.all.values(), key=lambda option: number_of(option) <= 0):
            self._by_role[role_of(option)].append(option)

    def __getitem__(self, role: Role) -> list[Option]:
        return self._by_role[role]

    def in_use(self, role: Role) -> list[Option]:
        """Leave out the options that have no value, or one such as 0 or -1, which turns them off."""
        return [option for option in self[role] if number_of(option) > 0 and not self._is_disabled(option)]

    def number(self, role: Role, default: int) -> int:
        return next((max(1, int(number_of(option))) for option in self.in_use(role)), default)

    def _is_disabled(self, option: Option) -> bool:
        section = option["name"].rpartition(".")[0]
        switches = (self.all.get(f"{section}.{word}") for word in ("enable", "enabled"))
        return any(switch and switch["value"] is False for switch in switches)


def number_of(option: Option) -> float:
    """Return the option's value, or 0 if that is not a number."""
    value = option["value"]
    if isinstance(value, str):
        return int(value) if value.isdecimal() else 0
    return value if type(value) in (int, float) else 0


def counts(option: Option, unit: str) -> bool:
    """Return whether the option's name or help speaks of a unit, such as "epoch" or "token"."""
    return unit in option["name"].lower() or (unit == "token" and unit in option.get("help", "").lower())


def _is_number(option: Option) -> bool:
    if "choices" in option or option["kind"] in ("flag", "bool"):
        return False
    if (
        option["kind"] == "text"
    ):  # A parser may leave numbers as text, and an option with no value has no type.
        return bool(number_of(option)) or (option["value"] is None and not _names_a_path(option))
    return option["kind"] in ("int", "float")


def _names_a_path(option: Option) -> bool:
    return _has(_words(option["name"]), f"path|dir|file|folder|name|strategy|type|mode|{_MODEL_NAMES}")


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)]


def _has(words: list[str], pattern: str) -> bool:
    return any(re.fullmatch(pattern, word) for word in words)


def _consists_of(words: list[str], pattern: str) -> bool:
    return all(re.fullmatch(pattern, word) for word in words)
