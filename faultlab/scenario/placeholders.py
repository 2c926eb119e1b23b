"""`${name}` in a scenario's text, and the part of it that is known only at run time."""

import os
import re
from collections.abc import Callable, Iterable

from faultlab.scenario.problems import KeyPath

# Either the escape `$${`, or a placeholder with its name in group 1 and its brace, if closed, in group 2.
PATTERN = re.compile(r"\$\$\{|\$\{([^${}]*)(\}?)")
RUN_TIME_NAME = re.compile(r"workdir|rank|port(\.[\w-]+)?|env\.[A-Za-z_]\w*")
# The keys that take `${env.NAME}`: those that say how the job is started.
PROGRAM_KEYS = ("run", "args", "command", "services", "env")

# The keys whose text goes through `fill`. They keep the escape until then; all others hold literal text.
RUN_TIME_KEYS = (
    "run",
    "args",
    "command",
    "services",
    "env",
    "cwd",
    "at",
    "key",
    "files",
    "dump",
    "output",
    "match",
)


def key_of(path: KeyPath) -> str:
    """The scenario key that the value at `path` belongs to, whatever names and indices follow it."""
    if path[:1] == ("then",):
        return key_of(path[2:])
    if path[:1] == ("known_bug",):
        return ".".join(map(str, path[:2]))
    depth = 0
    if path[:1] == ("faults",):
        depth = 2
    elif path[:1] == ("expect",):
        depth = 3 if path[1:2] in (("ranks",), ("values",)) else 1
        depth = 2 if path[1:2] == ("resumes",) and path[2:] else depth
    return str(path[depth]) if depth < len(path) else ""


def escape(text: str) -> str:
    """`text`, written so that none of it is read as a placeholder."""
    return text.replace("${", "$${")


def literal(text: str) -> str | None:
    """What `text` will be, or None if that is known only at run time."""
    return (
        None if any(match[1] is not None for match in PATTERN.finditer(text)) else text.replace("$${", "${")
    )


def fill(text: str, *, workdir: str, rank: int | None, port: Callable[[str], int]) -> str:
    """Fill in `${workdir}`, `${rank}` (if there is one), ports and variables, and turn `$${` into `${`.

    `port` gets a port's name, or "" for `${port}`. Fill a text once: the result is no longer escaped.
    """

    def value(match: re.Match[str]) -> str:
        name = match[1]
        if name is None:
            return "${"
        if name == "workdir":
            return workdir
        if name == "rank" and rank is not None:
            return str(rank)
        if variable := _variable_name(name):
            return os.environ[variable]
        return match[0] if (port_name := _port_name(name)) is None else str(port(port_name))

    return PATTERN.sub(value, text)


def port_names(words: Iterable[str]) -> list[str]:
    """The ports that the words name, in order and once each; "" stands for `${port}`."""
    names = (_port_name(match[1] or "") for word in words for match in PATTERN.finditer(word))
    return [name for name in dict.fromkeys(names) if name is not None]


def variable_names(words: Iterable[str]) -> list[str]:
    """Return the environment variables that the words name as `${env.NAME}`, in order and once each."""
    names = (_variable_name(match[1] or "") for word in words for match in PATTERN.finditer(word))
    return list(dict.fromkeys(filter(None, names)))


def with_environment(text: str) -> str:
    """Fill in each `${env.NAME}` whose variable is set. The result is still a scenario's escaped text."""

    def value(match: re.Match[str]) -> str:
        name = _variable_name(match[1] or "")
        return escape(os.environ[name]) if name and name in os.environ else match[0]

    return PATTERN.sub(value, text)


def unset_variable(name: str) -> str:
    return f"${{env.{name}}} needs the environment variable {name}, which is not set; export it first"


def _variable_name(placeholder: str) -> str | None:
    kind, _, name = placeholder.partition(".")
    return name if kind == "env" else None


def _port_name(placeholder: str) -> str | None:
    kind, _, name = placeholder.partition(".")
    return name if kind == "port" else None
