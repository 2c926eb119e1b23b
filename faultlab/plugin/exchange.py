"""Passes data from a test to the end of the session, which under xdist may be on another host.

A test fills in its attachment, which travels on the test's report. If the worker does not share the
controller's folder, the run folders that the attachment names travel with it (see `shipping`).
"""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from faultlab.plugin import options

_ATTACHMENT = pytest.StashKey[dict[str, Any]]()
_FIELD = "faultlab_attachment"  # the attribute of a test's report


def attachment_of(item: pytest.Item) -> dict[str, Any]:
    """Return the plain data that goes on the item's next report.

    It lists the `folders` to copy to the controller, and may hold the result of a search.
    """
    return item.stash.setdefault(_ATTACHMENT, {"folders": []})


def attachment_in(report: pytest.TestReport) -> dict[str, Any]:
    return getattr(report, _FIELD, {})


class Exchange:
    """The hooks that carry attachments. They are registered only under xdist, or in a search."""

    NAME = "faultlab-exchange"

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._is_remote = bool(options.from_controller(config).get("is_remote"))
        if examples := options.from_controller(config).get("examples"):
            from faultlab.plugin import shipping

            shipping.unpack_examples(examples, options.out_folder(config))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        config, spec = self._config, node.gateway.spec
        worker_input: dict[str, Any] = {"seed": options.session_seed(config)}
        node.workerinput[options.INPUT] = worker_input
        if spec.popen and not spec.chdir:
            return
        remote = {"is_remote": True, "root": str(config.rootpath), "cwd": str(config.invocation_params.dir)}
        worker_input.update(remote)
        if config.getoption("fault_hunt"):
            from faultlab.plugin import shipping

            worker_input["examples"] = shipping.pack_examples(options.out_folder(config))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        self.attach(item, report)
        return report

    def attach(self, item: pytest.Item, report: pytest.TestReport) -> None:
        if attachment := item.stash.get(_ATTACHMENT, None):
            del item.stash[_ATTACHMENT]
            if self._is_remote:
                from faultlab.plugin import shipping

                attachment["packed"] = shipping.pack(attachment["folders"], self._config)
            setattr(report, _FIELD, attachment)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_from_serializable(self, data: dict[str, Any]) -> None:
        """Store the shipped files, and correct their paths before pytest builds the report from `data`."""
        if packed := data.get(_FIELD, {}).pop("packed", None):
            from faultlab.plugin import shipping

            moves = shipping.unpack(packed, self._config)
            for key in data.keys() & {"longrepr", "user_properties", "wasxfail", _FIELD}:
                data[key] = shipping.moved(data[key], moves)
