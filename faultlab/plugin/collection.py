"""Collects the cases of scenario files as tests."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from faultlab.plugin import BAD_INPUT, MARKER, options
from faultlab.plugin.options import Share
from faultlab.plugin.running import TestLab
from faultlab.scenario import Scenario, ScenarioError, load_all


class Scenarios:
    """The plugin's part that exists only when scenario files were named."""

    NAME = "faultlab-scenarios"

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._files: dict[Path, list[Scenario]] = {}
        self.overlays: list[Scenario] = []  # with no program of their own: applied to marked tests
        self._only_scenarios = bool(config.getoption("fault_scenario")) and (
            config.args_source != pytest.Config.ArgsSource.ARGS
        )

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        """On an xdist controller too, so that bad input is reported once, and before any run."""
        try:
            for case in load_all(self._patterns()):
                self._add(case)
        except ScenarioError as error:
            pytest.exit(f"bad scenarios:\n{error}", BAD_INPUT)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        if self._only_scenarios and not self.overlays:
            self._config.args = []
        # pytest reads `[` in a path as the start of parameters, so such a file is reached through a folder.
        reached = (
            next(p for p in (path, *path.parents) if "[" not in str(p) and "::" not in str(p))
            for path in self._files
        )
        self._config.args += list(dict.fromkeys(map(str, reached)))

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
        cases = self._files.get(file_path)
        return ScenarioFile.from_parent(parent, path=file_path, cases=cases) if cases else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        marked = [item for item in items if item.get_closest_marker(MARKER)]
        if self.overlays and not marked:
            name = self.overlays[0].name
            pytest.exit(
                f"{name} has neither `run` nor `command`, and no test is marked `{MARKER}`", BAD_INPUT
            )
        if self._only_scenarios:
            wanted = set(marked) if self.overlays else set()
            items[:] = [item for item in items if isinstance(item, ScenarioItem) or item in wanted]

    def _patterns(self) -> list[str]:
        config = self._config
        if given := config.getoption("fault_scenario"):
            return [options.on_this_host(config, pattern) for pattern in given]
        if config.args_source == pytest.Config.ArgsSource.ARGS:  # as with `testpaths`
            return []
        home = config.inipath.parent if config.inipath else config.rootpath
        patterns = map(os.path.expanduser, config.getini("fault_scenarios"))
        return [
            str(home / p) if (home / p).exists() else os.path.join(glob.escape(str(home)), p)
            for p in patterns
        ]

    def _add(self, case: Scenario) -> None:
        if case.run or case.command:
            self._files.setdefault(Path(os.path.abspath(case.source or "")), []).append(case)
        else:
            self.overlays.append(case)
        for tag in case.tags:
            self._config.addinivalue_line("markers", f"{tag}: a tag of fault scenarios")


class ScenarioFile(pytest.File):
    def __init__(self, *, cases: list[Scenario], **keys: Any) -> None:
        super().__init__(**keys)
        self._cases = cases

    def collect(self) -> Iterator[ScenarioItem]:
        shares: list[Share | None] = [*options.shares(self.config)] or [None]
        for case in self._cases:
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
        TestLab(self)._run_as_test(self._scenario, share=self._share)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"scenario {self.name}"
