"""`@pytest.mark.faultlab`: a test whose body runs in every rank. All of pytest's private names are here."""

from __future__ import annotations

import functools
import inspect
import unittest
from typing import Any

import pytest

from faultlab.plugin import MARKER, options
from faultlab.plugin.collection import Scenarios
from faultlab.plugin.running import TestLab
from faultlab.report.text import printable
from faultlab.scenario import Scenario, ScenarioError, build

_CASE = "faultlab_case"
_SHARE = "faultlab_share"
_GIVEN_IN_RANKS = ("rank", "world_size")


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
    try:
        scenario = _cases(item)[params.get(_CASE, "")].replace(name=printable(name))
        TestLab(item)._run_as_test(scenario, body, share)
    except ScenarioError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None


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
        "-".join(filter(None, [name, overlay.name])): case.replace(**overlay._given())
        for name, case in own.items()
        for overlay in plugin.overlays
    }
