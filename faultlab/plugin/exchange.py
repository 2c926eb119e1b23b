"""What passes between a test and the end of the session, which under xdist may be on different hosts."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from faultlab.plugin import options

_PARCEL = pytest.StashKey[dict[str, Any]]()
_FIELD = "faultlab_parcel"  # of a test's report


def parcel_of(item: pytest.Item) -> dict[str, Any]:
    """Plain data for the item's next report: `folders` to bring home, and a `search` to sum up."""
    return item.stash.setdefault(_PARCEL, {"folders": []})


class Exchange:
    """The plugin's part that exists only under xdist, or in a search."""

    NAME = "faultlab-exchange"

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._is_apart = bool(options.from_controller(config).get("apart"))
        self.searches: list[dict[str, Any]] = []
        if examples := options.from_controller(config).get("examples"):
            from faultlab.plugin import shipping

            shipping.unpack_examples(examples, options.out_folder(config))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        config, spec = self._config, node.gateway.spec
        told = node.workerinput[options.INPUT] = {"seed": options.session_seed(config)}
        if spec.popen and not spec.chdir:
            return
        places: dict[str, Any] = {"root": str(config.rootpath), "cwd": str(config.invocation_params.dir)}
        if config.getoption("fault_hunt"):
            from faultlab.plugin import shipping

            places["examples"] = shipping.pack_examples(options.out_folder(config))
        told.update(places, apart=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if parcel := item.stash.get(_PARCEL, None):
            del item.stash[_PARCEL]
            if self._is_apart:
                from faultlab.plugin import shipping

                parcel["cargo"] = shipping.pack(parcel["folders"], self._config)
            setattr(report, _FIELD, parcel)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_from_serializable(self, data: dict[str, Any]) -> None:
        """Stores the files, and renames them in the data from which pytest then builds the report."""
        if cargo := data.get(_FIELD, {}).pop("cargo", None):
            from faultlab.plugin import shipping

            moves = shipping.unpack(cargo, self._config)
            for key in data.keys() & {"longrepr", "user_properties", "wasxfail", _FIELD}:
                data[key] = shipping.moved(data[key], moves)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if search := getattr(report, _FIELD, {}).get("search"):
            self.searches.append(search)

    def pytest_report_header(self) -> list[str]:
        return [f"faultlab: --fault-seed {options.session_seed(self._config)}"] * bool(
            options.shares(self._config)
        )

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if options.shares(self._config):
            from faultlab.plugin import searching

            searching.require_subjects(session)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.searches and not hasattr(self._config, "workerinput"):
            from faultlab.plugin import searching

            terminalreporter.section("faultlab")
            terminalreporter.line(searching.summary(self.searches))
