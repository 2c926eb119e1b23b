"""Turns scenario files and tests with `@pytest.mark.faultlab` into pytest items, and runs them.

Each case of a scenario file becomes a `ScenarioItem`. A marked test stays an ordinary pytest function, but is
parametrized by its cases, and its body is sent to the ranks. A scenario file with no program is an overlay,
whose keys apply to every marked test. In a search, each of these tests is repeated for each `Share`.

This is the only module that relies on the private parts of pytest's fixtures.
"""

from __future__ import annotations

import functools
import glob
import inspect
import os
import unittest
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from faultlab.plugin import options
from faultlab.plugin.options import MARKER, Share
from faultlab.plugin.running import TestLab, warn
from faultlab.report.text import printable
from faultlab.runner.out_folder import check_out_folder
from faultlab.scenario import Problem, Scenario, ScenarioError, build, load_all, protected
from faultlab.scenario.loader import DEFAULT_FILE
from faultlab.scenario.masking import masked

_FLAKES_HINT = "for tests that start their own ranks, use --fault-flakes TIME"
# These are the hidden parameters of a marked test.
_CASE = "faultlab_case"
_SHARE = "faultlab_share"
_GIVEN_IN_RANKS = ("rank", "world_size")
# These fixtures watch only pytest's process.
_OBSERVERS = ("recwarn", "caplog", "capsys", "capsysbinary", "capfd", "capfdbinary", "capteesys")


class Scenarios:
    """The hooks that collect scenario files. They are registered only if some were named, or in an audit."""

    NAME = "faultlab-scenarios"

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._files: dict[Path, list[Scenario]] = {}
        self._reached: set[Path] = set()
        self.overlays: list[Scenario] = []
        self._only_scenarios = bool(config.getoption("fault_scenario")) and (
            config.args_source != pytest.Config.ArgsSource.ARGS
        )

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        """Load the files. An xdist controller does so too, and reports bad input once, before any run."""
        try:
            cases = load_all(self._patterns())
            options.shares(self._config, cases)  # This checks the questions that they name.
            if self._config.getoption("fault_audit"):
                options.audit_flags(self._config)
            if cases:
                check_out_folder(options.out_folder(self._config), "--fault-out")
            if self._config.getoption("fault_save_as") and not hasattr(self._config, "workerinput"):
                _save(self._config, cases)
        except ScenarioError as error:
            options.refuse(f"bad scenarios:\n{error}")
        for case in cases:
            self._add(masked(case))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        if self._only_scenarios and not self.overlays:
            self._config.args = []
        self._config.args += [str(path) for path in self._files if self._can_be_an_argument(path)]

    def _can_be_an_argument(self, path: Path) -> bool:
        """Return whether a path can safely be added to pytest's arguments.

        pytest reads `[` as the start of parameters. Given a folder and a file in it, pytest 8 collects only
        the file. Given a file and one of its tests, it collects them all.
        """
        if "[" in str(path) or "::" in str(path) or (self._config.getoption("pyargs") and self._config.args):
            return False
        here = self._config.invocation_params.dir
        named = (os.path.abspath(here / arg.partition("::")[0]) for arg in self._config.args)
        return not any(map(path.is_relative_to, named))

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
        cases = self._files.get(file_path)
        return ScenarioFile.from_parent(parent, path=file_path, cases=cases) if cases else None

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, ScenarioFile):
            self._reached.add(collector.path)

    def _collect_the_rest(self, session: pytest.Session) -> Iterator[pytest.Item]:
        """Collect the files that pytest has not reached by itself, such as those in an ignored folder."""
        for path, cases in self._files.items():
            if path not in self._reached:
                nodeid = os.path.relpath(path, self._config.rootpath)
                file = ScenarioFile.from_parent(session, path=path, nodeid=nodeid, cases=cases)
                yield from session.genitems(file)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> None:
        items += self._collect_the_rest(session)
        marked = [item for item in items if item.get_closest_marker(MARKER)]
        if self.overlays and not marked:
            name = self.overlays[0].name
            options.refuse(f"{name} has neither `run` nor `command`, and no test is marked `{MARKER}`")
        if self._only_scenarios:
            wanted = set(marked) if self.overlays else set()
            items[:] = [item for item in items if isinstance(item, ScenarioItem) or item in wanted]

    def _patterns(self) -> list[str]:
        config = self._config
        if given := config.getoption("fault_scenario"):
            return [options.on_this_host(config, pattern) for pattern in given]
        if (
            config.args_source == pytest.Config.ArgsSource.ARGS
        ):  # Paths override the ini setting, as they do `testpaths`.
            return []
        home = config.inipath.parent if config.inipath else config.rootpath
        if config.getoption("fault_audit") and not config.getini("fault_scenarios"):
            defaults = (folder / DEFAULT_FILE for folder in (config.invocation_params.dir, home))
            return [str(file) for file in defaults if file.exists()][:1]
        return [
            str(home / path) if (home / path).exists() else os.path.join(glob.escape(str(home)), path)
            for path in map(os.path.expanduser, config.getini("fault_scenarios"))
        ]

    def _add(self, case: Scenario) -> None:
        if case.run or case.command:
            self._files.setdefault(Path(os.path.abspath(case.source or "")), []).append(case)
        else:
            self.overlays.append(case)
        for tag in case.tags:
            self._config.addinivalue_line("markers", f"{tag}: a tag of fault scenarios")


def _save(config: pytest.Config, cases: list[Scenario]) -> None:
    from faultlab.scenario.saving import save

    seed: dict[str, Any] = (
        {} if config.getoption("fault_seed") is None else {"seed": options.session_seed(config)}
    )
    given = (protected(case.replace(**options.cluster_keys(config) | seed)) for case in cases)
    scenarios = [
        options.audit_flags(config).apply(options.sandbox_flags(config).apply(each)) for each in given
    ]
    save(scenarios, config.invocation_params.dir / config.getoption("fault_save_as"))


def require_searchable(session: pytest.Session) -> None:
    """Refuse a search with nothing to search, because ordinary tests that pass would look like its result."""
    if session.items and not session.testsfailed and not any(map(_is_searchable, session.items)):
        options.refuse(f"nothing to search: give --fault-scenario, or mark a test `{MARKER}`; {_FLAKES_HINT}")


def require_repeatable(session: pytest.Session) -> None:
    """Refuse `--fault-repeat` on the command line if it applies to no test.

    In a project's settings the option is only a default, which need not apply to each selection of tests.
    """
    config = session.config
    is_typed = any(str(word).startswith("--fault-repeat") for word in config.invocation_params.args)
    applies = config.getoption("fault_inject") or any(map(is_faultlabs, session.items))
    if is_typed and session.items and not (applies or session.testsfailed):
        options.refuse(
            f"--fault-repeat has no scenario, marked test or --fault-inject to repeat; {_FLAKES_HINT}"
        )


def is_faultlabs(item: pytest.Item) -> bool:
    """Return whether faultlab starts the test's ranks."""
    return _is_searchable(item) or _uses_lab(item)


def _is_searchable(item: pytest.Item) -> bool:
    return isinstance(item, ScenarioItem) or bool(item.get_closest_marker(MARKER))


def _uses_lab(item: Any) -> bool:
    """Return whether a test uses faultlab's `lab`. A suite may have its own fixture of that name."""
    if "lab" not in getattr(item, "fixturenames", ()):
        return False
    definitions = item._fixtureinfo.name2fixturedefs.get("lab")
    return bool(definitions) and definitions[-1].func.__module__ == "faultlab.plugin"


class ScenarioFile(pytest.File):
    def __init__(self, *, cases: list[Scenario], **keys: Any) -> None:
        super().__init__(**keys)
        self._cases = cases

    def collect(self) -> Iterator[ScenarioItem]:
        for case in self._cases:
            shares: list[Share | None] = [*options.shares(self.config, [case])] or [None]
            for share in shares:
                name = f"{case.name}[{share}]" if share else case.name
                yield ScenarioItem.from_parent(self, name=name, scenario=case, share=share)


class ScenarioItem(pytest.Item):
    def __init__(self, *, scenario: Scenario, share: Share | None, **keys: Any) -> None:
        super().__init__(**keys)
        self._scenario, self._share = scenario, share
        for tag in scenario.tags:
            self.add_marker(tag)

    def runtest(self) -> None:
        run_test(self, self._scenario, self._share)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"scenario {self.name}"


def parametrize_marked_test(metafunc: pytest.Metafunc) -> None:
    """Make one test for each case. Bad keys are a collection error, so they show before any run."""
    for name in _GIVEN_IN_RANKS:
        if name in metafunc.fixturenames and not metafunc._arg2fixturedefs.get(name):
            metafunc.fixturenames.remove(name)
    try:
        cases = _cases(metafunc.definition)
        shares = options.shares(metafunc.config, cases.values())
    except ScenarioError as error:
        pytest.fail(f"{metafunc.definition.nodeid}: bad `{MARKER}` marker:\n{error}", pytrace=False)
    if list(cases) != [""]:
        metafunc.fixturenames.append(_CASE)
        marks = {name: [getattr(pytest.mark, tag) for tag in case.tags] for name, case in cases.items()}
        metafunc.parametrize(_CASE, [pytest.param(name, id=name, marks=marks[name]) for name in cases])
    if shares:
        metafunc.fixturenames.append(_SHARE)
        metafunc.parametrize(_SHARE, shares, ids=str)


def refuse_unless_function(item: pytest.Item) -> None:
    """Fail a marked test that is no plain function. pytest would call it directly, and start no ranks."""
    if not isinstance(item, pytest.Function) or (item.cls and issubclass(item.cls, unittest.TestCase)):
        pytest.fail(
            f"the `{MARKER}` marker needs a plain test function; call faultlab.run here", pytrace=False
        )


def run_marked_test(item: pytest.Function) -> None:
    params: dict[str, Any] = item.callspec.params if hasattr(item, "callspec") else {}
    share = params.get(_SHARE)
    name = item.name.removesuffix(f"[{share}]").replace(f"-{share}]", "]") if share else item.name
    wanted = inspect.signature(item.obj).parameters
    fixtures = {key: value for key, value in item.funcargs.items() if key in wanted}
    body = functools.partial(item.obj, **fixtures)
    _warn_of_what_has_no_effect(item, set(wanted))
    try:
        scenario = _cases(item)[params.get(_CASE, "")].replace(name=printable(name))
        run_test(item, scenario, share, body)
    except ScenarioError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None


def _warn_of_what_has_no_effect(item: pytest.Function, parameters: set[str]) -> None:
    for name in _OBSERVERS:
        if name in item.fixturenames and name not in parameters:
            warn(item, Problem(f"a fixture uses `{name}`, which sees pytest's process and none of the ranks"))
    keys = {key for marker in item.iter_markers(MARKER) for key in marker.kwargs}
    if "name" in keys:
        warn(item, Problem("name: has no effect in the marker, as the case has the test's name; remove it"))
    if "tags" in keys and _CASE not in item.fixturenames:
        warn(item, Problem("tags: has no effect in a marker without `matrix`; use pytest's own markers"))


def _overlaid(case: Scenario, overlay: Scenario) -> Scenario:
    merged = case.replace(**overlay.given_keys())
    merged._origin = replace(
        overlay._origin, unused_names=case._origin.unused_names + overlay._origin.unused_names
    )
    return merged


def _cases(node: pytest.Item) -> dict[str, Scenario]:
    """Return the cases of a marked test, by the id that each adds to the test's name.

    The keys of a nearer marker replace those of a farther one, and an overlay's keys replace both.
    """
    keys: dict[str, object] = {"ranks": 2}
    for marker in reversed(list(node.iter_markers(MARKER))):
        if marker.args or marker.kwargs.keys() & {"run", "command"}:
            pytest.fail(
                f"`{MARKER}` takes scenario keys as keywords, but no `run` or `command`", pytrace=False
            )
        keys |= marker.kwargs
    cases = {case.name[1:].strip("[]"): case for case in build(keys | {"name": "t"}, here=node.path.parent)}
    plugin = node.config.pluginmanager.get_plugin(Scenarios.NAME)
    if not (isinstance(plugin, Scenarios) and plugin.overlays):
        return cases
    return {
        f"{name}-{overlay.name}" if name else overlay.name: _overlaid(case, overlay)
        for name, case in cases.items()
        for overlay in plugin.overlays
    }


def run_test(
    item: pytest.Item, scenario: Scenario, share: Share | None, body: Callable[..., object] | None = None
) -> None:
    """Run a case plainly, as a share of a search, or as one question of an audit."""
    lab = TestLab(item)
    if share and not share.is_question:  # An audit makes a case of its own.
        scenario = protected(scenario)
    case = lab._case(scenario, body and lab._function(body))
    if share and share.is_question:
        from faultlab.plugin.auditing import ask

        ask(item, case, share.kind)
    elif share:
        from faultlab.plugin.searching import run_share

        run_share(item, case, share)
    else:
        lab._run_as_test(case)
