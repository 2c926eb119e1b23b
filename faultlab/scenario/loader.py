"""Makes scenarios from files, from Python keywords and from the command line, and finds scenario files."""

import glob
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from faultlab.scenario import fields, limits, presence, reader, unused
from faultlab.scenario.base import examine
from faultlab.scenario.expansion import Budget, Expansion, TooLargeError, combinations, matrix_flaws
from faultlab.scenario.fault import Fault
from faultlab.scenario.launch import name_of_program
from faultlab.scenario.model import Origin, Scenario
from faultlab.scenario.placeholders import escape
from faultlab.scenario.problems import Flaw, Problem, ScenarioError, did_you_mean, explain, shown

DEFAULT_FILE = "faultlab.yaml"  # An audit reads this file if it is given no job.

_Locate = Callable[[Flaw], Problem]


def load(path: str | os.PathLike[str], *, check_files: bool = True) -> list[Scenario]:
    """Return the cases of a file, one for each document and combination of its matrix.

    Raises a ScenarioError that lists every problem. With `check_files=False`, the programs that the file
    names need not exist.
    """
    file = Path(path)
    documents = reader.documents(reader.read_text(file), file)
    if not documents:
        raise ScenarioError([Problem("the file holds no scenario; start with `run: train.py`", file, 1, 1)])
    cases = _Cases(file.absolute().parent.resolve(), check_files, file.absolute())
    stem = "".join(char if char.isprintable() else "_" for char in file.stem.strip()) or "scenario"
    for number, document in enumerate(documents, start=1):
        name = stem if len(documents) == 1 else f"{stem}-{number}"
        cases.problems += document.problems
        cases.add(document.data, document.locate, escape(name))
    return cases.result()


def load_all(paths_or_globs: Iterable[str | os.PathLike[str]]) -> list[Scenario]:
    """Return the cases of all files that `find` gives. Raises ScenarioError with the problems of all."""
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
    """Return the cases that these keys would give in a file in the folder `here`. Raises ScenarioError."""
    cases = _Cases(here.resolve(), check_files=True)
    cases.add(keys, lambda flaw: Problem(explain(flaw)), None)
    return cases.result()


def parse_fault(text: str) -> Fault:
    """Return the fault for a value of `--fault`, such as `{do: kill, rank: 1}`. Raises ScenarioError."""
    flag = Path("--fault")  # Messages show this in place of a file's name.
    documents = reader.documents(text, flag)
    if len(documents) != 1 or not isinstance(documents[0].data, dict):
        message = f"{shown(text)} is not one fault; write '{{do: kill, rank: 1, at: all_reduce}}', in quotes"
        raise ScenarioError([Problem(message, flag, 1, 1)])
    [document] = documents
    expansion = Expansion(Path.cwd(), {}, Budget())
    try:
        fault, flaws = examine(Fault, expansion.expand(document.data, ("faults", 0)))
    except TooLargeError as error:
        raise ScenarioError([document.locate(error.flaw)]) from None
    placeholder_flaws = [flaw._replace(path=flaw.path[2:]) for flaw in expansion.flaws]
    problems = [*document.problems, *map(document.locate, _without_echoes(placeholder_flaws, flaws))]
    if problems:
        raise ScenarioError(problems)
    return fault


class _Cases:
    """Collects the cases of one file or one set of keywords, and all of their problems."""

    def __init__(self, here: Path, check_files: bool, source: Path | None = None) -> None:
        self.problems: list[Problem] = []
        self._folder = self._here = here  # A document's `root_marker` may move `_here`.
        self._check_files = check_files
        self._source = source
        self._budget = Budget()
        self._count = 0
        self._scenarios: dict[str, Scenario] = {}

    def add(self, data: object, locate: _Locate, default_name: str | None) -> None:
        """Add the cases of one document. A flaw that several of them share is reported once."""
        flaws: dict[Flaw, None] = {}
        try:
            for flaw in self._add_document(data, default_name, locate):
                flaws[flaw] = None
                if len(flaws) + len(self.problems) > 10 * limits.PROBLEMS_SHOWN:
                    break
        except TooLargeError as error:
            raise ScenarioError([*self.problems, *map(locate, [*flaws, error.flaw])]) from None
        self.problems += map(locate, flaws)

    def result(self) -> list[Scenario]:
        """Return the cases, or raise a ScenarioError with the problems in the order of their lines."""
        if self.problems:
            self.problems.sort(key=lambda problem: (problem.line or 0, problem.column or 0))
            raise ScenarioError(self.problems)
        return list(self._scenarios.values())

    def _add_document(self, data: object, default_name: str | None, locate: _Locate) -> Iterator[Flaw]:
        if not isinstance(data, Mapping):
            is_list = isinstance(data, list)
            hint = "put a `---` line between scenarios" if is_list else "start with `run: train.py`"
            yield Flaw((), f"a scenario is `key: value` pairs, not {shown(data)}; {hint}")
            return
        keys = {key: value for key, value in data.items() if key not in ("matrix", "root_marker")}
        try:
            self._here = _root(data.get("root_marker"), self._folder, must_exist=self._check_files)
        except ValueError as error:
            yield Flaw(("root_marker",), str(error))
            return
        if keys.get("name") is None:
            keys["name"] = default_name
        matrix = {} if data.get("matrix") is None else data["matrix"]
        if flaws := list(matrix_flaws(matrix)):
            yield from flaws
            return
        # Expand all cases before validating any, so that a file past a limit is refused quickly.
        for suffix, expansion, expanded in list(self._expand(keys, matrix)):
            yield from self._add_case(expanded, suffix, expansion, locate)

    def _expand(self, keys: dict[str, Any], matrix: Any) -> Iterator[tuple[str, Expansion, dict[str, Any]]]:
        """Yield the suffix for each case's name, its expansion, and its keys with the placeholders filled."""
        for suffix, names in combinations(matrix):
            self._count += 1
            if self._count > limits.CASES:
                message = f"too many cases; the limit is {limits.CASES}, so split the file"
                raise TooLargeError(Flaw((), message))
            self._budget.spend((), values=len(names), characters=len(suffix))
            expansion = Expansion(self._here, names, self._budget)
            yield suffix, expansion, expansion.expand(keys, ())

    def _add_case(
        self, keys: dict[str, Any], suffix: str, expansion: Expansion, locate: _Locate
    ) -> Iterator[Flaw]:
        """Validate one case, and keep it if it has no flaws."""
        scenario, flaws = examine(Scenario, keys)
        if self._check_files:
            flaws += presence.flaws(scenario, self._here)
        if flaws or expansion.flaws:
            yield from _without_echoes(expansion.flaws, flaws)
            return
        scenario = unused.with_unused_names(scenario, expansion)
        names = scenario._origin.unused_names
        entries = [
            ("audit", key, index)
            for key in ("only", "accept")
            for index in range(len(getattr(scenario.audit, key)))
        ]
        scenario._origin = Origin(
            names,
            {flaw: locate(flaw) for flaw in unused.flaws(scenario)},
            {path: locate(Flaw(path, "")) for path in entries},
        )
        # `dump` writes a matrix of only the names that contradict a key, and a name that has its suffix.
        is_stored = (
            self._count == 1
            and scenario.name.endswith("]")
            and len(names) == len(expansion.names)
            and all(name.contradicts for name in names)
        )
        if suffix and not is_stored:
            scenario = scenario.model_copy(update={"name": scenario.name + suffix})
        if self._source and self._source.name == DEFAULT_FILE and scenario.name == self._source.stem:
            words = scenario.run or next(iter(scenario.command), (scenario.name,))
            scenario = scenario.model_copy(update={"name": name_of_program(words)})
        scenario._source, scenario._here = self._source, self._here
        if self._scenarios.setdefault(scenario.name, scenario) is not scenario:
            yield Flaw(("name",), f"another case in this file is already {shown(scenario.name)}; rename one")


def _root(marker: object, folder: Path, *, must_exist: bool) -> Path:
    """Return the nearest folder with the marker, from the file's folder up, or else from the current one."""
    if marker is None:
        return folder
    name = fields.text(marker).replace("$${", "${")
    if not name.strip() or os.path.isabs(name):
        raise ValueError(
            f"{shown(name)} is not a relative path; name a file of the project, such as train.py"
        )
    candidates = (folder, *folder.parents, Path.cwd(), *Path.cwd().parents)
    if root := next((each for each in candidates if os.path.exists(each / name)), None):
        return root
    if must_exist:
        raise ValueError(
            f"no folder at or above this file's, or the current one, holds {name}; move this file into the "
            "project, run it from there, or name a file that the project has"
        )
    return folder


def _without_echoes(placeholder_flaws: list[Flaw], flaws: list[Flaw]) -> list[Flaw]:
    """Join the lists, so that a value with a wrong placeholder is not reported again as a wrong value."""
    paths = {flaw.path for flaw in placeholder_flaws}
    return placeholder_flaws + [flaw for flaw in flaws if not paths & {flaw.path, flaw.path[:-1]}]


def find(paths_or_globs: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Return the scenario files that these paths, folders and globs name, in order and once each.

    Raises ScenarioError if any of them names no file.
    """
    files: dict[str, Path] = {}
    problems = []
    for pattern in (os.fspath(path) for path in paths_or_globs):
        found = list(_matching_files(pattern))
        if not found:
            problems.append(Problem(_describe_no_match(pattern), Path(pattern)))
        for file in found:
            files.setdefault(os.path.realpath(file), Path(file))
    if problems:
        raise ScenarioError(problems)
    return list(files.values())


def _matching_files(pattern: str) -> Iterator[str]:
    """Yield the files for one argument. A file that is named exactly may have any suffix."""
    is_exact = os.path.exists(pattern)
    # pytest does not expand the `~` in `--fault-scenario=~/x`, or in an ini value.
    for path in [pattern] if is_exact else sorted(glob.glob(os.path.expanduser(pattern), recursive=True)):
        if os.path.isdir(path):
            yield from _yaml_files_below(path)
        elif is_exact or is_yaml(path):
            yield path


def _yaml_files_below(top: str) -> Iterator[str]:
    """Yield the YAML files in a tree. Skip hidden folders, since `.faultlab` holds stored scenarios."""
    for folder, folders, names in os.walk(top):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if is_yaml(name) and not name.startswith("."):
                yield os.path.join(folder, name)


def is_yaml(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def _describe_no_match(pattern: str) -> str:
    if os.path.isdir(pattern):
        return "this folder holds no .yaml or .yml file; check the path"
    folder, name = os.path.split(pattern)
    siblings = map(os.path.basename, glob.glob(os.path.join(glob.escape(folder), "*")))
    return f"no scenario file matches; {did_you_mean(name, siblings, otherwise='check the path')}"
