"""`${name}` in a scenario's text, and the part of it that is known only at run time."""

import re
from collections.abc import Callable, Iterable

from faultlab.scenario.problems import KeyPath

# Either the escape `$${`, or a placeholder with its name in group 1 and its brace, if closed, in group 2.
PATTERN = re.compile(r"\$\$\{|\$\{([^${}]*)(\}?)")
RUN_TIME_NAME = re.compile(r"workdir|rank|port(\.[\w-]+)?")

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
    """Fill in `${workdir}`, `${rank}` (if there is one) and the ports, and turn `$${` into `${`.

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
        return match[0] if (port_name := _port_name(name)) is None else str(port(port_name))

    return PATTERN.sub(value, text)


def port_names(words: Iterable[str]) -> list[str]:
    """The ports that the words name, in order and once each; "" stands for `${port}`."""
    names = (_port_name(match[1] or "") for word in words for match in PATTERN.finditer(word))
    return [name for name in dict.fromkeys(names) if name is not None]


def _port_name(placeholder: str) -> str | None:
    kind, _, name = placeholder.partition(".")
    return name if kind == "port" else None
