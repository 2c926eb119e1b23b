"""The types of a scenario's values.

Each type accepts what people write, in YAML or in Python, and gives one canonical form. The functions that
read the values come first, and raise a ValueError that says what to write instead. The `Annotated` types at
the end pair each function with a JSON schema, and the models declare their keys with those types.
"""

import re
import shlex
import warnings
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import lru_cache
from os import PathLike
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    WithJsonSchema,
)

from faultlab.protocol.actions import Key
from faultlab.scenario import limits, vocabulary
from faultlab.scenario.check_table import CHECKS
from faultlab.scenario.problems import shown, unknown

# What a Python caller may pass for each kind of value. The `...Keys` classes give these to type checkers.
Keys = Mapping[str, Any]
DurationLike = float | str | timedelta
RegexLike = str | re.Pattern[str]
NamesLike = str | Sequence[str]
WordLike = str | float | PathLike[str]
CommandLike = WordLike | Sequence[WordLike]
ErrorLike = str | type[BaseException]

JsonSchema = dict[str, Any]

_STRING: JsonSchema = {"type": "string"}
_NUMERIC: JsonSchema = {"type": ["number", "string"]}
_SCALAR: JsonSchema = {"type": ["string", "number", "boolean"]}
_WORDS: JsonSchema = {"anyOf": [_STRING, {"type": "array", "items": _SCALAR}]}

_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_SHELL_OPERATORS = ("&&", "||", "|", "&", ";", ">", ">>", "<", "2>", "2>&1")


class _Schema(WithJsonSchema):
    """A JSON schema of which each key gets a copy, because pydantic 2.9 writes the key's default into it."""

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: Any) -> JsonSchema:
        return dict(super().__get_pydantic_json_schema__(core_schema, handler))


def one_or_list(item: JsonSchema) -> _Schema:
    """Return the JSON schema for one item, or a list of such items."""
    return _Schema({"anyOf": [item, {"type": "array", "items": item}]})


def one_of(noun: str, literal: object) -> BeforeValidator:
    """Return a validator that accepts any spelling of the choices in a `Literal` type."""
    return BeforeValidator(lambda value: vocabulary.choose(noun, value, get_args(literal)))


def switch_or_keys(model: type) -> BeforeValidator:
    """Return a validator for a model that may also be `true`, for its defaults, or `false`, for None."""

    def read(value: object) -> object:
        if isinstance(value, Mapping | model):
            return value
        return {} if is_on(value, "true, false or keys") else None

    return BeforeValidator(read, json_schema_input_type=bool | model)


def is_on(value: object, expected: str) -> bool:
    """Read any spelling of true or false. `expected` names the forms that the key takes, for the error."""
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError(f"expected {expected}, not {shown(value)}") from None


def _as_list(value: object) -> Sequence[object]:
    """Return the value as a sequence. A single item stands for a list of one."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return value if isinstance(value, list | tuple | range) else [value]


def _whole(value: object, least: int = 0, most: int = 2**64, expected: str = "a whole number") -> int:
    """Return a whole number within the bounds. It may be written as `4`, `'4'`, `4.0` or `4_000`."""
    if isinstance(value, str) and re.fullmatch(r"[-+]?[0-9]{1,30}(_[0-9]{3}){0,9}(\.0*)?", value.strip()):
        value = int(value.partition(".")[0])
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise ValueError(f"expected {expected}, not {shown(value)}")
    if value < least:
        raise ValueError(f"{shown(value)} is too small; the least is {least}")
    if value > most:
        raise ValueError(f"{shown(value)} is too large; the limit is {most}")
    return int(value)


def between(least: int, most: int = 2**64) -> PlainValidator:
    """Return a validator for a whole number from `least` to `most`."""
    return PlainValidator(lambda value: _whole(value, least, most), json_schema_input_type=int | str)


def _whole_or(noun: str, value: object, words: tuple[str, ...], least: int = 0) -> int | str:
    """Return a whole number, or one of `words`."""
    if word := vocabulary.respell(value, words):
        return word
    if isinstance(value, str) and value.isalpha():
        raise ValueError(unknown(noun, value, ["a number", *words]))
    return _whole(value, least, expected=" or ".join(["a whole number", *words]))


def _items(value: object, read: Callable[[object], Any]) -> tuple[Any, ...]:
    """Read each item of a list that must not be empty, and drop the duplicates."""
    items = _as_list(value)
    if not 0 < len(items) <= limits.RANKS:
        raise ValueError(f"the list must have 1 to {limits.RANKS} items, not {len(items)}")
    return tuple(dict.fromkeys(read(item) for item in items))


def _ranks(value: object) -> object:
    items = _items(value, lambda item: _whole_or("rank", item, ("all",)))
    return "all" if "all" in items else items


def _peers(value: object) -> object:
    return _items(value, lambda item: _whole_or("peer", item, ("store",)))


def _exit_status(value: object) -> int | str:
    if vocabulary.respell(value, ("nonzero",)):
        return "nonzero"
    if hasattr(value, "name") or (isinstance(value, str) and value.strip()[:1].isalpha()):
        try:
            return vocabulary.signal_name(value)
        except ValueError as error:
            raise ValueError(f"expected an exit code, nonzero or a signal's name: {error}") from None
    code = _whole(value, -64, 255, "an exit code, nonzero or a signal's name")
    return vocabulary.signal_name(-code) if code < 0 else code  # subprocess reports a signal as its negative.


def text(value: object) -> str:
    """Return a scalar or a path as text that can be passed to a program."""
    if isinstance(value, bool):
        return str(value).lower()
    if not (isinstance(value, str | int | float) or hasattr(value, "__fspath__")):
        raise ValueError(f"expected text, not {shown(value)}; put it in quotes if it is text")
    result = str(value)
    # U+DC80 to U+DCFF are allowed, since Python uses them for the bytes of a path that are not UTF-8.
    if re.search("[\0\ud800-\udc7f\udd00-\udfff]", result):
        raise ValueError(f"{shown(result)} holds a NUL or half a surrogate pair; remove it")
    return result


def _name(value: object) -> str:
    name = text(value)
    if not name.strip() or re.search("[\x00-\x1f\x7f-\x9f]", name):
        raise ValueError(f"{shown(name)} is empty or holds a control character; write one line of text")
    return name


def _matching(pattern: str, complaint: str) -> PlainValidator:
    """Return a validator for text that must match `pattern`."""

    def read(value: object) -> str:
        word = text(value)
        if not re.fullmatch(pattern, word):
            raise ValueError(f"{shown(word)} {complaint}")
        return word

    return PlainValidator(read, json_schema_input_type=str)


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        hint = "put a backslash before ( ) [ * + ? to match them as text"
        raise ValueError(f"{shown(pattern)} is not a regular expression: {error}; {hint}") from None


def _regex(value: object) -> str:
    """Return a regular expression as text. The flags of a compiled one are written into the text."""
    if isinstance(value, re.Pattern):
        flags = "".join(flag for flag in "aimsx" if value.flags & getattr(re, flag.upper()))
        value = f"(?{flags}){value.pattern}" if flags else value.pattern
    return _compiled(text(value)).pattern


def _capturing(pattern: str) -> str:
    if not _compiled(pattern).groups:
        raise ValueError(f"{shown(pattern)} has no group; put the value in parentheses, as in 'loss=(\\S+)'")
    return pattern


def _dotted(value: object) -> str:
    name = text(value).strip()
    if not vocabulary.is_dotted_name(name):
        raise ValueError(f"{shown(name)} is not a Python name; write it as in package.module or ValueError")
    return name


def _is_exception(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


def _caught(value: Any) -> str:
    """Return the name by which an exception class is recognized in a rank's history."""
    return _dotted(value.__name__ if _is_exception(value) else value)


def _raised(value: Any) -> str:
    """Return the name by which a rank can import an exception class."""
    if _is_exception(value):
        value = f"{value.__module__}.{value.__qualname__}".removeprefix("builtins.")
    return _dotted(value)


def split(value: object) -> tuple[str, ...]:
    """Return the words of a command. A line is split as a shell would split it, and a list stays as it is."""
    if isinstance(value, str):
        value = _split_line(value)
    words = tuple(map(text, value)) if isinstance(value, list | tuple) else (text(value),)
    if not words or not words[0]:
        raise ValueError("the command is empty; name a program")
    return words


@lru_cache(maxsize=128)  # shlex is slow, and every case of a matrix has the same line.
def _split_line(line: str) -> tuple[str, ...]:
    if len(line) > limits.COMMAND_CHARACTERS:
        raise ValueError(f"the command is too long; the limit is {limits.COMMAND_CHARACTERS} characters")
    try:
        words = shlex.split(line.replace("\\\n", ""))
    except ValueError as error:
        raise ValueError(f"cannot split {shown(line)}: {str(error).lower()}; check its quotes") from None
    for word in _QUOTED.sub("_", line).split():
        if word in _SHELL_OPERATORS:
            raise ValueError(
                f"there is no shell to read {word}; use bash -c '...', or quote it to pass it on"
            )
    return tuple(words)


def _as_json(value: object) -> object:
    """Turn tuples into lists and keys into text, as happens to the values that a rank reports."""
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    return [_as_json(item) for item in value] if isinstance(value, list | tuple) else value


def _positive(seconds: float) -> float:
    if seconds <= 0:
        raise ValueError("must be longer than zero")
    return seconds


def _target(value: object) -> str:
    """Return a built-in target, or else the text as it is, which a rule will look for among the services."""
    return vocabulary.respell(value, vocabulary.TARGETS) or text(value)


def _reader(read: Callable[[Any], object]) -> PlainValidator:
    """Return a validator that calls `read` in place of pydantic's own validation."""
    return PlainValidator(lambda value: read(value), json_schema_input_type=str | float | bool)


_POINT: JsonSchema = {"anyOf": [{"enum": list(vocabulary.POINTS)}, _STRING]}
_PLAIN_NAME = r"[^\W\d][\w.-]*"

Json = BeforeValidator(_as_json)
Listed = BeforeValidator(_as_list)
Text = Annotated[str, _reader(text)]
Name = Annotated[str, _reader(_name)]
Tag = Annotated[str, _matching(r"[^\W\d_][\w-]*", "cannot be a pytest marker; use a letter, then [a-z0-9_-]")]
PlainName = Annotated[str, _matching(_PLAIN_NAME, "is not a name; use a letter, then [a-z0-9_.-]")]
Variable = Annotated[str, _matching("[^=]+", "cannot name an environment variable; write NAME: value")]
Module = Annotated[str, _reader(_dotted)]
Caught = Annotated[str, _reader(_caught)]
Regex = Annotated[str, _reader(_regex)]
CapturingRegex = Annotated[Regex, AfterValidator(_capturing)]
Point = Annotated[str, _reader(vocabulary.point_name), _Schema(_POINT)]
Target = Annotated[str, _reader(_target)]
Duration = Annotated[float, _reader(vocabulary.parse_duration), _Schema(_NUMERIC)]
Period = Annotated[Duration, AfterValidator(_positive)]
Budget = Annotated[float, _reader(vocabulary.parse_budget), _Schema(_NUMERIC)]
Size = Annotated[int, _reader(vocabulary.parse_size), _Schema(_NUMERIC)]
Words = Annotated[tuple[str, ...], _reader(split), _Schema(_WORDS)]
Commands = Annotated[tuple[Words, ...], Listed, one_or_list(_WORDS)]
Names = Annotated[tuple[Name, ...], Listed, one_or_list(_STRING)]
Tags = Annotated[tuple[Tag, ...], Listed, one_or_list(_STRING)]
Modules = Annotated[tuple[Module, ...], Listed, one_or_list(_STRING)]
Exceptions = Annotated[tuple[Caught, ...], Listed, one_or_list(_STRING)]
Checks = Annotated[
    tuple[Annotated[str, one_of("check", Literal[CHECKS])], ...],
    Listed,
    one_or_list({"enum": list(CHECKS)}),
]
Hosts = Annotated[
    tuple[int, ...], _reader(lambda value: tuple(map(_whole, _as_list(value)))), one_or_list(_NUMERIC)
]
Group = Annotated[
    tuple[int, ...], _reader(lambda value: tuple(sorted(_items(value, _whole)))), one_or_list(_NUMERIC)
]
ExitStatuses = Annotated[
    tuple[int | str, ...], _reader(lambda value: _items(value, _exit_status)), one_or_list(_NUMERIC)
]
RankKey = Annotated[int | str, _reader(lambda value: _whole_or("rank", value, vocabulary.ROLES))]
Ranks = Annotated[tuple[int, ...] | Literal["all"], _reader(_ranks), one_or_list(_NUMERIC)]
Times = Annotated[int | Literal["always"], _reader(lambda value: _whole_or("count", value, ("always",), 1))]

# The type for each value that `Key.type` can have in the table of actions.
_KEY_TYPES: dict[str, Any] = {
    "duration": Duration,
    "exception": Annotated[str, _reader(_raised)],
    "exit code": Annotated[int, between(0, 255)],
    "flag": bool,
    "peers": Annotated[tuple[int | Literal["store"], ...], _reader(_peers), one_or_list(_NUMERIC)],
    "period": Period,
    "rate": Annotated[float, _reader(vocabulary.parse_rate), _Schema(_NUMERIC)],
    "signal": Annotated[str, _reader(vocabulary.signal_name)],
    "text": Text,
}


def choice(noun: str, choices: tuple[str, ...]) -> Any:
    """Return the type of a value whose choices come from a table."""
    literal: Any = Literal[choices]
    return Annotated[literal, one_of(noun, literal)]


def type_of(key: Key) -> Any:
    """Return the type of a key that belongs to an action."""
    annotation = choice(key.noun, key.choices) if key.choices else _KEY_TYPES[key.type]
    return annotation | None if key.default is None else annotation
