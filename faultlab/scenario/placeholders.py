"""The syntax of `${name}`, and the placeholders that are filled in at run time.

Those are `${workdir}`, `${rank}`, `${node}`, `${port}` and `${env.NAME}`, and in a later launch those of the
newest checkpoint, such as `${checkpoint}` and `${step}`. `expansion` fills in the others when a scenario is
loaded. `$${` is the escape for a literal `${`.
"""

import os
import re
from collections.abc import Callable, Iterable

from faultlab.scenario.problems import KeyPath

# This matches the escape `$${`, or a placeholder. Group 1 is its name, and group 2 its closing brace, if any.
PATTERN = re.compile(r"\$\$\{|\$\{([^${}]*)(\}?)")
# These describe the newest checkpoint.
CHECKPOINT_NAMES = ("checkpoint", "checkpoint.folder", "checkpoint.run", "step", "step.padded")
# A matrix may use the same names as these, and then its values are meant.
MATRIX_MAY_USE = (*CHECKPOINT_NAMES, "node")
RUN_TIME_NAME = re.compile(
    "|".join([r"workdir|rank|port(\.[\w-]+)?|env\.[A-Za-z_]\w*", *map(re.escape, MATRIX_MAY_USE)])
)
# These keys say how the job is started, and only they take `${env.NAME}`.
PROGRAM_KEYS = ("run", "args", "command", "services", "env")
# The text of these keys goes through `fill`, and stays escaped until then. All other keys hold literal text.
RUN_TIME_KEYS = (*PROGRAM_KEYS, "cwd", "at", "key", "files", "dump", "output", "match")


def key_of(path: KeyPath) -> str:
    """Return the scenario key that the value at `path` belongs to, whatever names and indices follow the key.

    For example, `faults[0].at` belongs to `at`, and `env.match` to `env`. The keys of `known_bug` keep that
    prefix, because its `match` takes no placeholders. So do those of `audit`, but `resume` belongs to `args`,
    and the `reason` of an accepted finding to `description`.
    """
    if path[:1] == ("then",):
        return key_of(path[2:])
    if path[:2] == ("audit", "resume"):
        return "args"
    if path[:2] == ("audit", "accept") and path[-1] == "reason":
        return "description"
    if path[:1] in (("known_bug",), ("audit",)):
        return ".".join(map(str, path[:2]))
    depth = 0
    if path[:2] in (("expect", "ranks"), ("expect", "values")):
        depth = 3
    elif path[:1] == ("faults",) or (path[:2] == ("expect", "resumes") and len(path) > 2):
        depth = 2
    elif path[:1] == ("expect",):
        depth = 1
    return str(path[depth]) if depth < len(path) else ""


def escape(text: str) -> str:
    """Return `text` written so that none of it is read as a placeholder."""
    return text.replace("${", "$${")


def literal(text: str) -> str | None:
    """Return what `fill` will make of `text`, or None if that is known only at run time."""
    if any(match[1] is not None for match in PATTERN.finditer(text)):
        return None
    return text.replace("$${", "${")


def fill(text: str, *, workdir: str, rank: int | None, port: Callable[[str], int], node: int = 0) -> str:
    """Fill in the placeholders, but `${rank}` only if there is a rank. Turn `$${` into `${`.

    `port` is called with a port's name, or with "" for `${port}`. Fill a text only once, because the result
    is no longer escaped.
    """

    def value(match: re.Match[str]) -> str:
        name = match[1]
        if name is None:
            return "${"
        if name == "workdir":
            return workdir
        if name == "rank" and rank is not None:
            return str(rank)
        if name == "node":
            return str(node)
        if variable := _name_after("env", name):
            return os.environ[variable]
        port_name = _name_after("port", name)
        return match[0] if port_name is None else str(port(port_name))

    return PATTERN.sub(value, text)


def names_checkpoint(words: Iterable[str]) -> bool:
    return any(match[1] in CHECKPOINT_NAMES for word in words for match in PATTERN.finditer(word))


def fill_checkpoint(text: str, *, path: str, run: str, digits: str) -> str:
    """Fill in the placeholders of a checkpoint. All of these texts are escaped, as in a scenario."""
    texts = path, os.path.dirname(path), run, str(int(digits)), digits
    values = dict(zip(CHECKPOINT_NAMES, texts, strict=True))
    return PATTERN.sub(lambda match: values.get(match[1], match[0]), text)


def without_checkpoint(words: tuple[str, ...], resume_args: tuple[str, ...] = ()) -> tuple[str, ...]:
    """Return a command without `resume_args` at its end, and without the options that name a checkpoint."""
    if resume_args and words[-len(resume_args) :] == resume_args:
        words = words[: -len(resume_args)]
    kept: list[str] = []
    for word in words:
        if not names_checkpoint([word]):
            kept.append(word)
        elif kept and re.fullmatch("-[a-z]*c", kept[-1]) and " " in word:  # This is a line for a shell.
            kept.append(" ".join(without_checkpoint(tuple(word.split(" ")))))
        elif kept and re.fullmatch("--?[a-zA-Z][^=]*", kept[-1]) and not re.match(r"-|[\w.+]+=", word):
            kept.pop()
    return tuple(kept)


def too_early(placeholder: str) -> str:
    """Return the message for a placeholder of a checkpoint that stands where no launch has come before."""
    return (
        f"{placeholder} describes an earlier launch's newest checkpoint, so it can stand only in "
        "`expect.resumes`, in an audit's `resume`, or in the arguments or `env` of a launch under `then`"
    )


def port_names(words: Iterable[str]) -> list[str]:
    """Return the ports that the words name, in order and once each. "" stands for `${port}`."""
    names = (_name_after("port", match[1]) for word in words for match in PATTERN.finditer(word))
    return [name for name in dict.fromkeys(names) if name is not None]


def variable_names(words: Iterable[str]) -> list[str]:
    """Return the environment variables that the words name as `${env.NAME}`, in order and once each."""
    names = (_name_after("env", match[1]) for word in words for match in PATTERN.finditer(word))
    return [name for name in dict.fromkeys(names) if name]


def with_environment(text: str) -> str:
    """Fill in each `${env.NAME}` whose variable is set. The result is still a scenario's escaped text."""

    def value(match: re.Match[str]) -> str:
        name = _name_after("env", match[1])
        return escape(os.environ[name]) if name and name in os.environ else match[0]

    return PATTERN.sub(value, text)


def unset_variable(name: str) -> str:
    """Return the message for a `${env.NAME}` whose variable is not set."""
    return f"${{env.{name}}} needs the environment variable {name}, which is not set; export it first"


def _name_after(kind: str, placeholder: str | None) -> str | None:
    """Return the NAME in the placeholder `kind.NAME`, "" for `kind` alone, and None for any other."""
    head, _, name = (placeholder or "").partition(".")
    return name if head == kind else None
