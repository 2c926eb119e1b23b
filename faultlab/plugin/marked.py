"""`@pytest.mark.faultlab`: a test whose body runs in every rank. All of pytest's private names are here."""

from __future__ import annotations

import functools
import inspect
import unittest
from typing import Any

import pytest

from faultlab.plugin import options
from faultlab.plugin.collection import Scenarios
from faultlab.plugin.dispatch import run_test
from faultlab.plugin.options import MARKER
from faultlab.plugin.running import warn
from faultlab.report.text import printable
from faultlab.scenario import Problem, Scenario, ScenarioError, build
from faultlab.scenario.origin import Origin

_CASE = "faultlab_case"
_SHARE = "faultlab_share"
_GIVEN_IN_RANKS = ("rank", "world_size")
_OBSERVERS = ("recwarn", "caplog", "capsys", "capsysbinary", "capfd", "capfdbinary", "capteesys")


def generate(metafunc: pytest.Metafunc) -> None:
    """One test for each case. Bad keys are an error of collection, so they show before any run."""
    for name in _GIVEN_IN_RANKS:
        if name in metafunc.fixturenames and not metafunc._arg2fixturedefs.get(name):
            metafunc.fixturenames.remove(name)
    try:
        cases = _cases(metafunc.definition)
    except ScenarioError as error:
        pytest.fail(f"{metafunc.definition.nodeid}: bad `{MARKER}` marker:\n{error}", pytrace=False)
    if list(cases) != [""]:
        metafunc.fixturenames.append(_CASE)
        marks = {name: [getattr(pytest.mark, tag) for tag in case.tags] for name, case in cases.items()}
        metafunc.parametrize(_CASE, [pytest.param(name, id=name, marks=marks[name]) for name in cases])
    if shares := options.shares(metafunc.config):
        metafunc.fixturenames.append(_SHARE)
        metafunc.parametrize(_SHARE, shares, ids=str)


def refuse_unless_function(item: pytest.Item) -> None:
    """pytest calls any other test itself, and that would pass with no rank ever started."""
    if not isinstance(item, pytest.Function) or (item.cls and issubclass(item.cls, unittest.TestCase)):
        pytest.fail(
            f"the `{MARKER}` marker needs a plain test function; call faultlab.run here", pytrace=False
        )


def call(item: pytest.Function) -> None:
    params: dict[str, Any] = item.callspec.params if hasattr(item, "callspec") else {}
    share = params.get(_SHARE)
    name = item.name.removesuffix(f"[{share}]").replace(f"-{share}]", "]") if share else item.name
    wanted = inspect.signature(item.obj).parameters
    body = functools.partial(
        item.obj, **{key: value for key, value in item.funcargs.items() if key in wanted}
    )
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
    both, own, given = case.replace(**overlay._given()), case._origin, overlay._origin
    both._origin = Origin(own.unused_names + given.unused_names, given.places)
    return both


def _cases(node: pytest.Item) -> dict[str, Scenario]:
    """By the id that each adds to the test's name. A nearer marker's keys win, and a file's over those."""
    keys: dict[str, object] = {"ranks": 2}
    for marker in reversed(list(node.iter_markers(MARKER))):
        if marker.args or marker.kwargs.keys() & {"run", "command"}:
            pytest.fail(
                f"`{MARKER}` takes scenario keys as keywords, but no `run` or `command`", pytrace=False
            )
        keys |= marker.kwargs
    own = {case.name[1:].strip("[]"): case for case in build(keys | {"name": "t"}, here=node.path.parent)}
    plugin = node.config.pluginmanager.get_plugin(Scenarios.NAME)
    if not (isinstance(plugin, Scenarios) and plugin.overlays):
        return own
    return {
        "-".join(filter(None, [name, overlay.name])): _overlaid(case, overlay)
        for name, case in own.items()
        for overlay in plugin.overlays
    }
