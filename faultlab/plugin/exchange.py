"""What passes between a test and the end of the session, which under xdist may be on different hosts."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from faultlab.plugin import options

_ATTACHMENT = pytest.StashKey[dict[str, Any]]()
_FIELD = "faultlab_attachment"  # of a test's report


def attachment_of(item: pytest.Item) -> dict[str, Any]:
    """Plain data for the item's next report: `folders` to copy to the controller, and a search's result."""
    return item.stash.setdefault(_ATTACHMENT, {"folders": []})


def attachment_in(report: pytest.TestReport) -> dict[str, Any]:
    return getattr(report, _FIELD, {})


class Exchange:
    """The plugin's part that exists only under xdist, or in a search."""

    NAME = "faultlab-exchange"

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._is_apart = bool(options.from_controller(config).get("apart"))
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
        self.attach(item, report)
        return report

    def attach(self, item: pytest.Item, report: pytest.TestReport) -> None:
        if attachment := item.stash.get(_ATTACHMENT, None):
            del item.stash[_ATTACHMENT]
            if self._is_apart:
                from faultlab.plugin import shipping

                attachment["packed"] = shipping.pack(attachment["folders"], self._config)
            setattr(report, _FIELD, attachment)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_from_serializable(self, data: dict[str, Any]) -> None:
        """Stores the files, and renames them in the data from which pytest then builds the report."""
        if packed := data.get(_FIELD, {}).pop("packed", None):
            from faultlab.plugin import shipping

            moves = shipping.unpack(packed, self._config)
            for key in data.keys() & {"longrepr", "user_properties", "wasxfail", _FIELD}:
                data[key] = shipping.moved(data[key], moves)
