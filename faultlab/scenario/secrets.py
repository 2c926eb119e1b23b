"""Finds the values that are plainly secret in arguments and variables, and masks them in text.

A value is secret because of the name that it is given under, or because it is the password of a URL. Each
secret gets the name of an environment variable, and its mask is that name after `MASKED_`. A mask is one
word, so it needs no escaping in JSON, YAML, HTML or a regular expression, and two secrets never share one.

How widely a value is masked depends on how likely it is to occur by chance. A distinctive value is masked
wherever it occurs. One that may be an ordinary word is masked as a whole word, and only in free text. A short
one, such as 1234, is masked only right after its name.
"""

from __future__ import annotations

import html
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple
from urllib.parse import quote, quote_plus, unquote

MASK_PREFIX = "MASKED_"

# A name is secret by its last words. They are compared in lower case, joined by underscores.
_KINDS_OF_KEY = (
    "api|access|secret|private|auth|license|account|app|client|encryption|signing|subscription|service"
    "|wandb|openai|anthropic|comet|hf|aws"
)
_SECRET_NAME = re.compile(
    r"(password|passwd|passphrase|apikey|secretkey|accesskey|authtoken|accesstoken|apitoken"
    rf"|(^|_)(secret|token|credentials?|authorization|access_key_id|({_KINDS_OF_KEY})_key)"
    r"|(mysql|db|database|redis|smtp|proxy|ftp|user|admin)_(pwd|pass))(_?[0-9]+)?$"
)
_NOT_SECRET_NAME = re.compile(
    r"^(no|ask|prompt)_"
    r"|(^|_)(eos|bos|eot|eod|eol|eoi|boi|sos|pad|padding|unk|unknown|mask|sep|separator|cls|class|start|end"
    r"|stop|begin|special|per|max|min|num|first|last|next|new|image|img|video|audio|blank|prefix|suffix|middle"
    r"|placeholder|initializer|delimiter|sentinel|think|instance|by|to|of|text|turn)_token(_?[0-9]+)?$"
)
# These values are no secrets: switches, a tokenizer's special tokens, and the names of files.
# A file may follow a switch, or hold the real secret.
_NOT_SECRET_VALUE = re.compile(
    rf"(?i:true|false|yes|no|on|off|none|null|0|1|)|<\S*>|\[[A-Z]+\]|\S*\.(py|sh|ya?ml|json|pem)|{MASK_PREFIX}\w*"
)

_ASSIGNMENT = re.compile(r"([-+]*[\w./-]+)=(.*)", re.DOTALL)
_NAME_IN_TEXT = re.compile(
    r"""(?<![\w.-])(?:([\w.-]+)(?:=|\\?["']\s*:\s*(?=["']))|(-[\w.-]+)(?:\s|\\\n)+(?!-))"""
)
_VALUE_IN_TEXT = re.compile(r"""'([^']*)'|"((?:\\.|[^"\\])*)"|((?:\\.|[^\s;&|'"()<>`\\])+)""")
_URL_PASSWORD = re.compile(r"://(?:[^\s/:@]*:([^\s/]+)|([\w-]{20,}))@")
_BEARER = re.compile(r"\bBearer\s+([\w.~+/=-]{8,})")
_SHELL_OPTION = re.compile(r"-[a-z]*c")
_URL = "URL_PASSWORD"


class Found(NamedTuple):
    """A secret value, and the name of the option or variable under which it was given."""

    label: str
    value: str


def _words_of(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Return whether an option or variable of this name holds a secret, as `--hf-token` does."""
    words = "_".join(_words_of(name))
    return bool(_SECRET_NAME.search(words)) and not _NOT_SECRET_NAME.search(words)


def in_arguments(words: Sequence[str]) -> Iterator[Found]:
    """Yield the secrets in the words of a command, and in any shell command among them."""
    for before, word in pairwise(["", *words]):
        assignment = None if _SHELL_OPTION.fullmatch(before) else _ASSIGNMENT.fullmatch(word)
        if assignment and is_secret_name(assignment[1]):
            value = assignment[2]
            is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            yield Found(assignment[1], value[1:-1] if is_quoted else value)
        elif re.fullmatch(r"-[\w.-]+", before) and is_secret_name(before) and not word.startswith("-"):
            yield Found(before, word)
        else:
            yield from in_text(word)


@lru_cache(maxsize=1024)  # Each run asks about every variable of the environment.
def in_text(text: str) -> tuple[Found, ...]:
    """Return the secrets in a line of shell, a URL or a piece of JSON, as they are written there."""
    found = [Found(_URL, match[1] or match[2]) for match in _URL_PASSWORD.finditer(text)]
    found += [Found("BEARER_TOKEN", match[1]) for match in _BEARER.finditer(text)]
    for named in _NAME_IN_TEXT.finditer(text):
        name = named[1] or named[2]
        if is_secret_name(name) and (value := _VALUE_IN_TEXT.match(text, named.end())):
            found.append(Found(name, value[value.lastindex or 0]))
    # A value that starts with $ or ` is no secret itself, because a shell fills it in.
    return tuple(secret for secret in found if not secret.value.startswith(("$", "`")))


def _is_distinctive(value: str) -> bool:
    """Return whether the value is too unusual to occur by chance, even as part of a longer word."""
    if re.fullmatch(r"[0-9.e+-]*", value) and len(value) < 20:
        return False
    return len(value) >= 12 or (len(value) >= 8 and bool(re.search("[0-9]", value)))


def _is_a_rare_word(value: str) -> bool:
    """Return whether the value is unlikely to occur by chance as a whole word."""
    if re.fullmatch(r"[0-9.e+-]*", value):
        return len(value) >= 10
    return len(value) >= 8 or (len(value) >= 6 and bool(re.search("[0-9]", value)))


@lru_cache(maxsize=256)
def _spellings(value: str) -> str:
    """Return a pattern for the value as a program may print it: plain, escaped, or a line at a time."""
    forms = {value, json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1], repr(value)[1:-1]}
    forms |= {html.escape(value), re.escape(value), value.replace("'", "'\"'\"'")}
    forms |= {encode(value, safe="", errors="surrogateescape") for encode in (quote, quote_plus)}
    if _is_a_rare_word(unquote(value)):
        forms.add(unquote(value))
    forms |= {line for line in value.splitlines() if _is_distinctive(line)}
    return "|".join(map(re.escape, sorted(forms, key=lambda form: (-len(form), form))))


@dataclass
class Secret:
    """One secret value, with all the names (`labels`) under which it was given."""

    variable: str  # A reproducer takes the value from this environment variable.
    value: str
    # The value is also part of a path that the run needs, so it is secret only after a label.
    is_in_path: bool
    labels: set[str] = field(default_factory=set)

    def replace(self, text: str, spellings: str, replacement: str, *, words: bool) -> str:
        """Replace the value in `text`. With `words`, do so also where it may be an ordinary word."""
        if _is_distinctive(self.value) and not self.is_in_path:
            return re.sub(spellings, replacement, text)
        is_in_label = any(self.value.lower() in label.lower() for label in self.labels)
        if words and _is_a_rare_word(self.value) and not (self.is_in_path or is_in_label):
            return re.sub(rf"(?<![^\W_])(?<![0-9]\.)(?:{spellings})(?![^\W_])", replacement, text)
        before = "|".join(map(_pattern_before, sorted(self.labels)))
        return re.sub(rf"((?i:{before}))(?:{spellings})(?!\w)", rf"\g<1>{replacement}", text)

    def needles(self) -> set[str]:
        """Return pieces of text of which each spelling of the value holds at least one."""
        lines = [line for line in self.value.splitlines() if _is_distinctive(line)] or [self.value]
        plain = (re.sub("%[0-9A-Fa-f]{2}", " ", line) for line in lines)
        return {max(re.findall("[A-Za-z0-9]+", line), key=len, default="") for line in plain}


def _pattern_before(label: str) -> str:
    """Return a pattern for what leads up to a value in arguments, a printed Namespace, JSON or YAML."""
    if label == _URL:
        return r"://[^\s/:@]*:"
    name = "[-_.]?".join(_words_of(label.rpartition(".")[2]) or _words_of(label))
    return rf"""(?<![a-z]){name}[\\"']*(?:[\s\0=:,]|\\\n)+[\\"']*"""


class Secrets:
    """The secrets of a run. A value that occurs in `paths` is masked only after its name."""

    def __init__(self, found: Iterable[Found] = (), paths: str = "") -> None:
        self._by_value: dict[str, Secret] = {}
        self._paths = paths
        self.needles: set[str] = set()  # A text that holds none of these holds no secret.
        self.add(found)

    def __iter__(self) -> Iterator[Secret]:
        """Yield the longest secret first, because one value may be part of another."""
        return iter(sorted(self._by_value.values(), key=lambda secret: -len(secret.value)))

    def __bool__(self) -> bool:
        return bool(self._by_value)

    def add(self, found: Iterable[Found]) -> None:
        """Add the values, except for those that are plainly switches, special tokens or files."""
        for label, value in found:
            is_file = value.startswith(("/", "~/", "./")) and os.path.exists(os.path.expanduser(value))
            if is_file or _NOT_SECRET_VALUE.fullmatch(value.strip()):
                continue
            if value not in self._by_value:
                self._by_value[value] = Secret(self._variable_for(label, value), value, value in self._paths)
                self.needles |= self._by_value[value].needles()
            self._by_value[value].labels.add(label)

    def _variable_for(self, label: str, value: str) -> str:
        """Choose a variable that holds the value already, or else one that is free."""
        is_usable = os.environ.get(label) == value and re.fullmatch(r"[A-Za-z_]\w*", label, re.ASCII)
        first = label if is_usable else re.sub("^(?=[0-9])", "_", "_".join(_words_of(label)).upper())
        taken = {secret.variable for secret in self._by_value.values()}
        name, number = first, 1
        while name in taken or os.environ.get(name, value) != value:
            number += 1
            name = f"{first}_{number}"
        return name

    def mask(self, text: str, *, words: bool = True) -> str:
        """Return `text` with each secret masked. For names and paths, turn `words` off."""
        if not any(needle in text for needle in self.needles):
            return text
        for secret in self:
            text = secret.replace(text, _spellings(secret.value), MASK_PREFIX + secret.variable, words=words)
        return text


def on_words(change: Callable[[str], str], words: Sequence[str]) -> list[str]:
    """Apply `change` to the words of a command as one text, so that it sees the option before a value."""
    changed = change("\0".join(words)).split("\0")
    return changed if len(changed) == len(words) else [change(word) for word in words]
