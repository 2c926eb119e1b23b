"""From a file's bytes to YAML events, with errors that name their cause."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import Reader

from faultlab.scenario import limits
from faultlab.scenario.problems import Problem, ScenarioError

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# What ruamel says, and what the writer most likely has to do.
_REMEDIES = {
    "mapping values are not allowed": "check the indentation, and put text that contains `: ` in quotes",
    "unknown escape character": "put text with backslashes in single quotes",
    "scanning a quoted scalar": "close the quote",
    "alias": "put text that starts with * in quotes",
    "cannot start any token": "put that text in quotes",
    "flow": "close the bracket, put commas between items, and quote text that contains , [ ] { or }",
}


def read_text(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            data = stream.read(limits.FILE_BYTES + 1)
    except OSError as error:
        raise ScenarioError([Problem(f"cannot be read: {error.strerror}; check the path", file)]) from None
    if len(data) > limits.FILE_BYTES:
        message = f"the file is too large; the limit is {limits.FILE_BYTES // 1024} KiB, so split it"
        raise ScenarioError([Problem(message, file, 1, 1)])
    encoding = _encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        before = data[: error.start].decode(encoding, "replace")
        message = f"byte {data[error.start]:#04x} is not {encoding.upper()} text; save the file as UTF-8"
        raise _error_at(before, len(before), file, message) from None


def _encoding(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    # With no mark, YAML tells UTF-16 by the zero beside the first character.
    return {0: "utf-16-be", 1: "utf-16-le"}.get(data[:2].find(0), "utf-8")


def events(text: str, file: Path) -> Iterator[Any]:
    """The parser's events. Nothing is constructed from them here, so no tag can run code."""
    # Files joined by `cat` keep a mark at the start of each part, and DOS tools end a file with Ctrl-Z.
    text = re.sub("(?m)^\ufeff+", "", re.sub("\r\n?", "\n", text)).removesuffix("\x1a")
    text = re.sub(r"(?m)(?<![ \t])[ \t]+$", lambda blank: " " * len(blank[0]), text)
    if control := Reader.NON_PRINTABLE.search(text):
        message = f"control character {control[0]!a}; remove it, and save the file as plain UTF-8 text"
        raise _error_at(text, control.start(), file, message)
    if indent := re.search(r"(?m)^ *(?:- *)?(?:\w+:)?\xa0", text):
        raise _error_at(text, indent.end() - 1, file, "a no-break space; use an ordinary one")
    index = 0
    try:
        for event in YAML(typ="safe", pure=True).parse(text):
            index = event.end_mark.index
            yield event
    except MarkedYAMLError as error:
        raise _diagnosed(error, text, file) from None
    except (ValueError, OverflowError, AssertionError) as error:  # "\UFFFFFFFF", %YAML 1.9
        raise _error_at(text, index, file, f"not valid YAML from here on: {str(error)[:200]}") from None


def _diagnosed(error: MarkedYAMLError, text: str, file: Path) -> ScenarioError:
    index = min((error.problem_mark or error.context_mark).index, len(text))
    start = text.rfind("\n", 0, index) + 1
    line = text[start:].partition("\n")[0]
    if "\t" in line:
        return _error_at(
            text, start + line.index("\t"), file, "a tab; YAML indents and separates with spaces"
        )
    if line.startswith("```"):
        return _error_at(text, start, file, "a Markdown code fence; remove this line and its partner")
    if text[max(index - 1, 0) : index + 1] == "${":
        name = text[index : index + 40].partition("}")[0].partition("\n")[0]
        message = f"a placeholder inside {{...}} or [...] needs quotes around its value, as in '${name}}}'"
        return _error_at(text, index - 1, file, message)
    said = ", ".join(filter(None, (error.context, error.problem)))
    remedy = next((remedy for hint, remedy in _REMEDIES.items() if hint in said), "check the indentation")
    if error.context_mark and error.context_mark.index < start:
        said += f" (begun on line {error.context_mark.line + 1})"
    return _error_at(text, index, file, f"not valid YAML: {said}; {remedy}")


def _error_at(text: str, index: int, file: Path, message: str) -> ScenarioError:
    line, column = text.count("\n", 0, index) + 1, index - text.rfind("\n", 0, index)
    return ScenarioError([Problem(message, file, line, column)])
