"""Reads YAML into plain data, and finds the line on which a key was written.

ruamel parses the text and composes it into nodes. This module adds three things:

- It bounds the depth and the number of values, with aliases expanded, while the nodes are composed.
- It turns the nodes into dicts, lists and strings. ruamel's constructor is not used, because it would read
  `LR: 0.10` as a number, and the program would get `0.1`. So no tag can run code, either.
- It rewords syntax errors, so that they name the likely cause and what to do about it.
"""

import copy
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer, ComposerError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.events import AliasEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import Reader

from faultlab.scenario import limits
from faultlab.scenario.problems import Flaw, Problem, ScenarioError, explain, shown

_CORE_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq")}
_NULLS = ("", "~", "null", "Null", "NULL")

# Words in one of ruamel's errors, and what the user most likely has to do about it.
_HINTS = {
    "mapping values are not allowed": "check the indentation, and put text that contains `: ` in quotes",
    "unknown escape character": "put text with backslashes in single quotes",
    "scanning a quoted scalar": "close the quote",
    "alias": "put text that starts with * in quotes",
    "cannot start any token": "put that text in quotes",
    "flow": "close the bracket, put commas between items, and quote text that contains , [ ] { or }",
}


class Plain(str):
    """An unquoted scalar. It stays text, so that `1.10` and `010` reach a program as they were typed."""

    def typed(self) -> object:
        """Return the boolean, number or string that the text stands for in YAML 1.2."""
        if self.lower() in ("true", "false"):
            return self.lower() == "true"
        if re.fullmatch(r"[-+]?[0-9]{1,400}", self):
            return int(self)
        if re.fullmatch(r"0x[0-9a-fA-F]{1,400}|0o[0-7]{1,400}", self):
            return int(self, 0)
        if re.fullmatch(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?", self):
            return float(self)
        if re.fullmatch(r"(?ai)[-+]?\.inf|\.nan", self):
            return float(self.replace(".", ""))
        return str(self)


class KeyLines(NamedTuple):
    """Where a key and its value stand in a file. Lines and columns count from 0."""

    lines: range
    column: int


class Document:
    """One document of a file. `data` is its content, and `problems` lists its duplicate keys."""

    def __init__(self, root: Node, file: Path) -> None:
        self._root, self._file = root, file
        self.problems: list[Problem] = []
        self._entries: dict[Node, dict[str, tuple[Node, Node]]] = {}
        self.data = self._to_data(root)

    def locate(self, flaw: Flaw) -> Problem:
        """Return the flaw with the line of its key or, if that was not written, of the nearest key above."""
        node = place = self._root
        for step in map(str, flaw.path):
            entries = self._entries.get(node, {})
            if step in entries:
                key, node = entries[step]
                place = key if flaw.in_key else node
            elif not step.isdigit():  # An index may stand for a list of one, written without brackets.
                break
        return _problem_at(place.start_mark, self._file, explain(flaw))

    def lines_of_keys(self, *path: str) -> dict[str, KeyLines]:
        """Return where each key of the mapping at `path` stands, unless it is written within {...}."""
        node = self._root
        for step in path:
            if step not in self._entries.get(node, {}):
                return {}
            node = self._entries[node][step][1]
        if not isinstance(node, MappingNode) or node.flow_style:
            return {}
        return {
            key.value: KeyLines(
                range(key.start_mark.line, max(key.start_mark.line, _last_line(value)) + 1),
                key.start_mark.column,
            )
            for key, value in node.value
        }

    def _to_data(self, node: Node) -> Any:
        if isinstance(node, ScalarNode):
            return _scalar(node)
        if isinstance(node, SequenceNode):
            self._entries[node] = {str(index): (item, item) for index, item in enumerate(node.value)}
            return [self._to_data(item) for item in node.value]
        self._entries[node] = self._pairs(node)
        return {name: self._to_data(value) for name, (_, value) in self._entries[node].items()}

    def _pairs(self, mapping: Node) -> dict[str, tuple[Node, Node]]:
        """Return a mapping's keys and values by name, followed by those that `<<` merges into it."""
        pairs: dict[str, tuple[Node, Node]] = {}
        merged: list[Node] = []
        for key, value in mapping.value:
            name = _scalar(key) if isinstance(key, ScalarNode) else None
            if name is None:
                message = "a key must be a name or a number; put it in quotes"
                raise ComposerError(problem=message, problem_mark=key.start_mark)
            if isinstance(name, Plain) and name == "<<":
                merged += value.value if isinstance(value, SequenceNode) else [value]
            elif name in pairs:
                line = pairs[name][0].start_mark.line + 1
                message = f"duplicate key {shown(name)}, first on line {line}; merge or remove one"
                self.problems.append(_problem_at(key.start_mark, self._file, message))
            else:
                pairs[str(name)] = (key, value)
        for source in merged:
            if not isinstance(source, MappingNode):
                message = "`<<` merges only `key: value` pairs; give it an alias of some"
                raise ComposerError(problem=message, problem_mark=source.start_mark)
            for name, pair in self._pairs(source).items():
                pairs.setdefault(name, pair)
        return pairs


def _last_line(node: Node) -> int:
    """Return the last line with a part of the node. Its own end may lie beyond the comments that follow."""
    if isinstance(node, ScalarNode) and not (node.value or node.style):
        return 0
    if isinstance(node, ScalarNode) or getattr(node, "flow_style", False):
        return int(node.end_mark.line - (node.end_mark.column == 0))
    last = node.value[-1]
    return max(map(_last_line, last)) if isinstance(node, MappingNode) else _last_line(last)


def _scalar(node: ScalarNode) -> str | None:
    if node.style:
        # JSON writes a character beyond U+FFFF as two escapes, which ruamel does not join.
        return str(node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass"))
    return None if node.value in _NULLS else Plain(node.value)


class _BoundedComposer(Composer):
    """ruamel's composer, made to stop at the first value that goes past a limit or has an unknown tag."""

    def __init__(self, loader: Any = None) -> None:
        super().__init__(loader)
        self.warn_double_anchors = False
        self._file_anchors: dict[str, Node] = {}
        self._level = 0
        self._values = 0
        self.characters_read = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.anchors = self._file_anchors  # An anchor also serves the documents that follow its own.
        event = self.parser.peek_event()
        self.characters_read = event.end_mark.index
        if isinstance(event, AliasEvent):
            return self._compose_alias(self.parser.get_event())
        self._count(self._level, event.start_mark)
        if event.tag is not None and event.tag not in _CORE_TAGS:
            message = f"the tag {shown(event.tag)} is not read; remove it, or quote the text"
            raise ComposerError(problem=message, problem_mark=event.start_mark)
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1
        if event.tag == "tag:yaml.org,2002:str" and isinstance(node, ScalarNode):
            node.style = "'"  # `!!str 1` means the same as `'1'`.
        return node

    def _compose_alias(self, event: Any) -> Node:
        """Return a copy of the anchored node that has the alias's own place, and count all values in it."""
        anchored = self._file_anchors.get(event.anchor)
        if anchored is None or anchored.end_mark is None:  # With no end yet, it would contain itself.
            name = shown(event.anchor)
            message = f"no anchor {name} is complete above this alias; quote text that starts with *"
            raise ComposerError(problem=message, problem_mark=event.start_mark)
        for level in _levels(anchored, self._level):
            self._count(level, event.start_mark)
        node = copy.copy(anchored)
        node.start_mark = event.start_mark
        return node

    def _count(self, level: int, mark: Any) -> None:
        self._values += 1
        if level > limits.NESTING:
            message = f"nested too deeply; the limit is {limits.NESTING} levels"
            raise ComposerError(problem=message, problem_mark=mark)
        if self._values > limits.FILE_VALUES:
            message = f"too many values, with aliases expanded; the limit is {limits.FILE_VALUES} in a file"
            raise ComposerError(problem=message, problem_mark=mark)


def _levels(node: Node, level: int) -> Iterator[int]:
    """Yield the level of nesting of `node`, and of each key and value within it."""
    yield level
    if not isinstance(node, ScalarNode):
        for item in node.value:
            for child in item if isinstance(node, MappingNode) else [item]:
                yield from _levels(child, level + 1)


def read_text(file: Path) -> str:
    """Return the text of a file in UTF-8, UTF-16 or UTF-32. Raises ScenarioError."""
    try:
        with file.open("rb") as stream:
            data = stream.read(limits.FILE_BYTES + 1)
    except OSError as error:
        raise ScenarioError([Problem(f"cannot be read: {error.strerror}; check the path", file)]) from None
    if len(data) > limits.FILE_BYTES:
        message = f"the file is too large; the limit is {limits.FILE_BYTES // 1024} KiB, so split it"
        raise ScenarioError([Problem(message, file, 1, 1)])
    # YAML 1.2 takes its rule for this from JSON. ruamel itself knows UTF-16 only by a byte-order mark.
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        before, byte = error.object[: error.start].decode(encoding, "replace"), error.object[error.start]
        message = f"byte {byte:#04x} is not {error.encoding.upper()} text; save the file as UTF-8"
        raise _error_at(before, len(before), file, message) from None


def documents(text: str, file: Path) -> list[Document]:
    """Return the documents in `text` that are not empty. Raises ScenarioError if reading cannot go on."""
    text = _cleaned(text, file)
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = _BoundedComposer
    try:
        parsed = [Document(root, file) for root in yaml.compose_all(text)]
    except ComposerError as error:  # This module raises these, for well-formed YAML that it does not read.
        raise ScenarioError([_problem_at(error.problem_mark, file, error.problem)]) from None
    except MarkedYAMLError as error:
        raise _syntax_error(error, text, file) from None
    except (ValueError, OverflowError, AssertionError) as error:
        # ruamel lets these escape with no place, for "\UFFFFFFFF" or `%YAML 1.9`.
        message = f"not valid YAML from here on: {str(error)[:200]}"
        raise _error_at(text, yaml.composer.characters_read, file, message) from None
    return [document for document in parsed if document.data is not None]


def _cleaned(text: str, file: Path) -> str:
    """Remove what editors add unseen, and refuse the invisible characters that would change the meaning."""
    text = re.sub("\r\n?", "\n", text)
    # Files joined by `cat` keep a byte-order mark at the start of each part. DOS tools end with Ctrl-Z.
    text = re.sub("(?m)^\ufeff+", "", text).removesuffix("\x1a")
    # ruamel refuses a tab at the end of a line.
    text = re.sub(r"(?m)(?<![ \t])[ \t]+$", lambda blank: " " * len(blank[0]), text)
    if control := Reader.NON_PRINTABLE.search(text):
        message = f"control character {control[0]!a}; remove it, and save the file as plain UTF-8 text"
        raise _error_at(text, control.start(), file, message)
    if indent := re.search(r"(?m)^ *(?:- *)?(?:\w+:)?\xa0", text):
        raise _error_at(text, indent.end() - 1, file, "a no-break space; use an ordinary one")
    return text


def _syntax_error(error: MarkedYAMLError, text: str, file: Path) -> ScenarioError:
    """Name the cause if it is one of the usual mistakes. Otherwise, add a hint to ruamel's own words."""
    index = min((error.problem_mark or error.context_mark).index, len(text))
    start = text.rfind("\n", 0, index) + 1
    line = text[start:].partition("\n")[0]
    if "\t" in line:
        message = "a tab; YAML indents and separates with spaces"
        return _error_at(text, start + line.index("\t"), file, message)
    if line.startswith("```"):
        return _error_at(text, start, file, "a Markdown code fence; remove this line and its partner")
    if text[max(index - 1, 0) : index + 1] == "${":
        name = text[index : index + 40].partition("}")[0].partition("\n")[0]
        message = f"a placeholder inside {{...}} or [...] needs quotes around its value, as in '${name}}}'"
        return _error_at(text, index - 1, file, message)
    complaint = ", ".join(part for part in (error.context, error.problem) if part)
    hint = next((hint for words, hint in _HINTS.items() if words in complaint), "check the indentation")
    if error.context_mark and error.context_mark.index < start:
        complaint += f" (begun on line {error.context_mark.line + 1})"
    return _error_at(text, index, file, f"not valid YAML: {complaint}; {hint}")


def _problem_at(mark: Any, file: Path, message: str) -> Problem:
    return Problem(message, file, mark.line + 1, mark.column + 1)


def _error_at(text: str, index: int, file: Path, message: str) -> ScenarioError:
    line, column = text.count("\n", 0, index) + 1, index - text.rfind("\n", 0, index)
    return ScenarioError([Problem(message, file, line, column)])
