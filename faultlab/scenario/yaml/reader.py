"""YAML documents as plain data that remembers where each part was written."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import events as yaml

from faultlab.scenario import limits
from faultlab.scenario.problems import Flaw, Problem, ScenarioError, explain, shown
from faultlab.scenario.yaml import syntax

Mark = tuple[int, int]

_CORE_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq")}


class Plain(str):
    """An unquoted scalar. It stays text, so that `1.10` and `010` reach a program as they were typed."""

    def typed(self) -> object:
        """What YAML 1.2 makes of it."""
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


@dataclass
class Node:
    """A value, its place, and the places of its parts by key or index."""

    data: Any
    mark: Mark
    parts: dict[str, tuple[Mark, "Node"]] = field(default_factory=dict)
    size: int = 1
    height: int = 0

    def add(self, step: str, mark: Mark, part: "Node") -> None:
        self.parts[step] = (mark, part)
        self.size += part.size
        self.height = max(self.height, part.height + 1)

    def locate(self, flaw: Flaw, file: Path) -> Problem:
        """The flaw at its key's place, or at that of the nearest key around it that was written."""
        node, mark = self, self.mark
        for step in map(str, flaw.path):
            if step in node.parts:
                key_mark, node = node.parts[step]
                mark = key_mark if flaw.in_key else node.mark
            elif not step.isdigit():  # an index may stand for a list of one, written without brackets
                break
        return Problem(explain(flaw), file, *mark)


def documents(text: str, file: Path, problems: list[Problem]) -> list[Node]:
    """The documents that are not empty. Problems that reading can go on from are added to `problems`."""
    try:
        return [node for node in _Composer(text, file, problems).documents() if node.data is not None]
    except ScenarioError as error:
        raise ScenarioError([*problems, *error.problems]) from None


class _Composer:
    """Builds nodes from events. ruamel's own composer would recurse and expand without a bound."""

    def __init__(self, text: str, file: Path, problems: list[Problem]) -> None:
        self._events = syntax.events(text, file)
        self._file = file
        self._problems = problems
        self._anchors: dict[str, Node] = {}
        self._values = 0

    def documents(self) -> Iterator[Node]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                yield self._node(event, 0)

    def _refuse(self, mark: Mark, message: str) -> ScenarioError:
        return ScenarioError([Problem(message, self._file, *mark)])

    def _node(self, event: Any, depth: int) -> Node:
        mark = (event.start_mark.line + 1, event.start_mark.column + 1)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event.anchor, mark, depth)
        self._count(mark, 1, depth)
        if event.tag is not None and event.tag not in _CORE_TAGS:
            raise self._refuse(mark, f"the tag {shown(event.tag)} is not read; remove it, or quote the text")
        if isinstance(event, yaml.ScalarEvent):
            node = Node(_scalar(event), mark)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = self._sequence(mark, depth)
        else:
            node = self._mapping(mark, depth)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _count(self, mark: Mark, values: int, depth: int) -> None:
        self._values += values
        if depth > limits.NESTING:
            raise self._refuse(mark, f"nested too deeply; the limit is {limits.NESTING} levels")
        if self._values > limits.FILE_VALUES:
            message = f"too many values, with aliases expanded; the limit is {limits.FILE_VALUES} in a file"
            raise self._refuse(mark, message)

    def _alias(self, name: str, mark: Mark, depth: int) -> Node:
        if name not in self._anchors:
            message = f"no anchor {shown(name)} is complete above this alias; quote text that starts with *"
            raise self._refuse(mark, message)
        node = self._anchors[name]
        self._count(mark, node.size, depth + node.height)
        return Node(node.data, mark, node.parts, node.size, node.height)

    def _children(self, depth: int) -> Iterator[Node]:
        for event in self._events:
            if isinstance(event, yaml.CollectionEndEvent):
                return
            yield self._node(event, depth + 1)

    def _sequence(self, mark: Mark, depth: int) -> Node:
        node = Node([], mark)
        for index, item in enumerate(self._children(depth)):
            node.add(str(index), item.mark, item)
            node.data.append(item.data)
        return node

    def _mapping(self, mark: Mark, depth: int) -> Node:
        node = Node(None, mark)
        children = self._children(depth)
        merged: list[Node] = []
        for key, value in zip(children, children, strict=False):
            if not isinstance(key.data, str):
                raise self._refuse(key.mark, "a key must be a name or a number; put it in quotes")
            if isinstance(key.data, Plain) and key.data == "<<":
                merged += (
                    [item for _, item in value.parts.values()] if isinstance(value.data, list) else [value]
                )
            elif key.data in node.parts:
                line = node.parts[key.data][0][0]
                message = f"duplicate key {shown(str(key.data))}, first on line {line}; merge or remove one"
                self._problems.append(Problem(message, self._file, *key.mark))
            else:
                node.add(str(key.data), key.mark, value)
        for source in merged:
            self._merge(source, node)
        node.data = {key: part.data for key, (_, part) in node.parts.items()}
        return node

    def _merge(self, source: Node, node: Node) -> None:
        if not isinstance(source.data, dict):
            raise self._refuse(source.mark, "`<<` merges only `key: value` pairs; give it an alias of some")
        for key, (mark, part) in source.parts.items():
            if key not in node.parts:
                node.add(key, mark, part)


def _scalar(event: Any) -> str | None:
    if event.style or event.tag == "tag:yaml.org,2002:str":
        # JSON writes a character beyond U+FFFF as two escapes.
        return re.sub("[\ud800-\udbff][\udc00-\udfff]", _joined, event.value)
    return None if event.value in ("", "~", "null", "Null", "NULL") else Plain(event.value)


def _joined(pair: re.Match[str]) -> str:
    return pair[0].encode("utf-16", "surrogatepass").decode("utf-16")
