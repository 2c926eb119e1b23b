"""Scenarios from files, from Python keywords and from the command line."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from faultlab.scenario import limits
from faultlab.scenario.fault import Fault
from faultlab.scenario.model import Scenario
from faultlab.scenario.origin import Origin
from faultlab.scenario.placeholders import escape
from faultlab.scenario.problems import Flaw, Problem, ScenarioError, explain, shown
from faultlab.scenario.rules import matrix_names, presence, unused
from faultlab.scenario.validation import examine
from faultlab.scenario.yaml import matrix, reader, syntax
from faultlab.scenario.yaml.expansion import Budget, Expansion, TooLarge
from faultlab.scenario.yaml.finder import find


def load(path: str | os.PathLike[str], *, check_files: bool = True) -> list[Scenario]:
    """The cases of a file: one per document and matrix combination. Raises ScenarioError.

    Without `check_files`, the programs that it names need not exist.
    """
    file = Path(path)
    text = syntax.read_text(file)
    cases = _Cases(file.absolute().parent.resolve(), check_files, file.absolute())
    documents = reader.documents(text, file, cases.problems)
    if not documents:
        raise ScenarioError([Problem("the file holds no scenario; start with `run: train.py`", file, 1, 1)])
    stem = "".join(char if char.isprintable() else "_" for char in file.stem.strip()) or "scenario"
    for number, document in enumerate(documents, start=1):
        name = stem if len(documents) == 1 else f"{stem}-{number}"
        cases.add(document.data, partial(document.locate, file=file), escape(name))
    return cases.result()


def load_all(paths_or_globs: Iterable[str | os.PathLike[str]]) -> list[Scenario]:
    """The cases of all the files that are named. Raises ScenarioError, with every problem of every file."""
    cases: list[Scenario] = []
    problems: list[Problem] = []
    for path in find(paths_or_globs):
        try:
            cases += load(path)
        except ScenarioError as error:
            problems += error.problems
    if problems:
        raise ScenarioError(problems)
    return cases


def build(keys: Mapping[str, object], *, here: Path) -> list[Scenario]:
    """The cases that these keys would give in a file in the folder `here`. Raises ScenarioError."""
    cases = _Cases(here.resolve(), check_files=True)
    cases.add(keys, lambda flaw: Problem(explain(flaw)), None)
    return cases.result()


def parse_fault(text: str) -> Fault:
    """A fault from `{do: kill, rank: 1}`. Raises ScenarioError."""
    origin = Path("--fault")
    problems: list[Problem] = []
    documents = reader.documents(text, origin, problems)
    if len(documents) != 1 or not isinstance(documents[0].data, dict):
        message = f"{shown(text)} is not one fault; write '{{do: kill, rank: 1, at: all_reduce}}', in quotes"
        raise ScenarioError([Problem(message, origin, 1, 1)])
    expansion = Expansion(Path.cwd(), {}, Budget())
    try:
        fault, flaws = examine(Fault, expansion.value(documents[0].data, ("faults", 0)))
    except TooLarge as error:
        raise ScenarioError([documents[0].locate(error.args[0], origin)]) from None
    unexpanded = [flaw._replace(path=flaw.path[2:]) for flaw in expansion.flaws]
    problems += (documents[0].locate(flaw, origin) for flaw in _without_echoes(unexpanded, flaws))
    if problems:
        raise ScenarioError(problems)
    return fault


class _Cases:
    """Collects the cases of one source, or else all of their problems."""

    def __init__(self, here: Path, check_files: bool, source: Path | None = None) -> None:
        self.problems: list[Problem] = []
        self._here = here
        self._check_files = check_files
        self._source = source
        self._budget = Budget()
        self._count = 0
        self._scenarios: dict[str, Scenario] = {}

    def add(self, data: object, locate: Callable[[Flaw], Problem], name: str | None) -> None:
        flaws: dict[Flaw, None] = {}
        try:
            for flaw in self._document(data, name, locate):
                flaws[flaw] = None
                if len(flaws) + len(self.problems) > 10 * limits.PROBLEMS_SHOWN:
                    break
        except TooLarge as error:
            raise ScenarioError([*self.problems, *map(locate, [*flaws, error.args[0]])]) from None
        self.problems += map(locate, flaws)

    def result(self) -> list[Scenario]:
        if self.problems:
            raise ScenarioError(sorted(self.problems, key=lambda one: (one.line or 0, one.column or 0)))
        return list(self._scenarios.values())

    def _document(self, data: object, name: str | None, locate: Callable[[Flaw], Problem]) -> Iterator[Flaw]:
        if not isinstance(data, Mapping):
            remedy = (
                "put a `---` line between scenarios"
                if isinstance(data, list)
                else "start with `run: train.py`"
            )
            yield Flaw((), f"a scenario is `key: value` pairs, not {shown(data)}; {remedy}")
            return
        keys = {key: value for key, value in data.items() if key != "matrix"}
        if keys.get("name") is None:
            keys["name"] = name
        axes = {} if data.get("matrix") is None else data["matrix"]
        if flaws := list(matrix.flaws(axes)):
            yield from flaws
            return
        # Expand them all before validating any, so that a file past a limit is refused quickly.
        for suffix, expansion, expanded in list(self._expanded(keys, axes)):
            yield from self._case(expanded, suffix, expansion, locate)

    def _expanded(self, keys: dict[str, Any], axes: Any) -> Iterator[tuple[str, Expansion, dict[str, Any]]]:
        for suffix, names in matrix.combinations(axes):
            self._count += 1
            if self._count > limits.CASES:
                raise TooLarge(Flaw((), f"too many cases; the limit is {limits.CASES}, so split the file"))
            self._budget.spend((), values=len(names), characters=len(suffix))
            expansion = Expansion(self._here, names, self._budget)
            yield suffix, expansion, expansion.value(keys, ())

    def _case(
        self, keys: dict[str, Any], suffix: str, expansion: Expansion, locate: Callable[[Flaw], Problem]
    ) -> Iterator[Flaw]:
        unexpanded = expansion.flaws
        scenario, flaws = examine(Scenario, keys)
        if self._check_files:
            flaws += presence.flaws(scenario, self._here)
        yield from _without_echoes(unexpanded, flaws)
        if flaws or unexpanded:
            return
        scenario = matrix_names.noted(scenario, expansion)
        names = scenario._origin.unused_names
        scenario._origin = Origin(names, {flaw: locate(flaw) for flaw in unused.flaws(scenario)})
        # A stored case keeps the names that contradict it, and its name has their suffix already.
        is_stored = scenario.name.endswith("]") and self._count == 1 and len(names) == len(expansion.names)
        if suffix and not (is_stored and all(name.contradicts for name in names)):
            scenario = scenario.model_copy(update={"name": scenario.name + suffix})
        scenario._source = self._source
        if self._scenarios.setdefault(scenario.name, scenario) is not scenario:
            yield Flaw(("name",), f"another case in this file is already {shown(scenario.name)}; rename one")


def _without_echoes(unexpanded: list[Flaw], flaws: list[Flaw]) -> list[Flaw]:
    """A value whose placeholder is wrong is reported once, not again for what it then looks like."""
    paths = {flaw.path for flaw in unexpanded}
    return unexpanded + [flaw for flaw in flaws if not paths & {flaw.path, flaw.path[:-1]}]
