"""Passes data from a test to the end of the session, which under xdist may be on another host.

A test fills in its attachment, which travels on the test's report. If the worker does not share the
controller's folder, the run folders that the attachment names travel with it, and all its reports are given
the controller's paths (see `shipping`).
"""

from __future__ import annotations

import functools
import time
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, TypeVar

import pytest

from faultlab.plugin import options

if TYPE_CHECKING:
    from faultlab.plugin.shipping import Host

T = TypeVar("T")

IS_FAULTLABS = pytest.StashKey[bool]()  # faultlab has made runs for this test.

_ATTACHMENT = pytest.StashKey[dict[str, Any]]()
# These are attributes of a test's report.
_FIELD, _PACKED = "faultlab_attachment", "faultlab_packed"


def attachment_of(item: pytest.Item) -> dict[str, Any]:
    """Return the plain data that goes on the item's next report.

    It lists the `folders` to copy to the controller, and may hold the result of a search.
    """
    return item.stash.setdefault(_ATTACHMENT, {"folders": []})


def attachment_in(report: pytest.TestReport) -> dict[str, Any]:
    return getattr(report, _FIELD, {})


def exchange_of(config: pytest.Config) -> Exchange:
    exchange = config.pluginmanager.get_plugin(Exchange.NAME)
    assert isinstance(exchange, Exchange)
    return exchange


def with_controllers_paths(config: pytest.Config, data: T) -> T:
    """Return plain data that reaches the controller in another way than on a report."""
    host = exchange_of(config).host if config.pluginmanager.has_plugin(Exchange.NAME) else None
    return host.moves.applied_to(data) if host else data


class Exchange:
    """The hooks that carry attachments. They are registered only under xdist, or in a search."""

    NAME = "faultlab-exchange"

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._is_asked_for = options.is_any_given(config)
        self._own_tests: set[str] = set()  # With no option of faultlab's, only their reports are changed.
        self._started = time.strftime("%Y%m%d-%H%M%S")

    @functools.cached_property
    def host(self) -> Host | None:
        """This is None unless this is a worker with a folder of its own."""
        if not options.from_controller(self._config).get("is_remote"):
            return None
        from faultlab.plugin.shipping import Host

        return Host(self._config)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if self._is_asked_for:
            _ = self.host  # This stores the controller's examples, before any test can read them.

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        if self._is_asked_for and any(map(_is_remote, specs)):
            from faultlab.plugin import arguments

            arguments.translate_for_hosts(self._config)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        config = self._config
        worker_input: dict[str, Any] = {"seed": options.session_seed(config)}
        node.workerinput[options.INPUT] = worker_input
        if not _is_remote(node.gateway.spec):
            return
        from faultlab.history.folders import safe_name

        out = options.out_folder(config).resolve()
        name = safe_name(f"{self._started}-{node.workerinput['testrunuid'][:6]}-{node.gateway.id}")
        worker_input.update(is_remote=True, root=str(config.rootpath), cwd=str(config.invocation_params.dir))
        worker_input.update(out=str(out), mirror=f"hosts/{name}")
        if config.getoption("fault_hunt") or config.getoption("fault_flakes"):
            from faultlab.plugin import shipping

            worker_input["examples"] = shipping.read_examples(out)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        self.attach(item, report)
        return report

    def attach(self, item: pytest.Item, report: pytest.TestReport) -> None:
        """Move the test's attachment to a report, which may have one already."""
        if IS_FAULTLABS in item.stash or _ATTACHMENT in item.stash:
            self._own_tests.add(item.nodeid)
        if attachment := item.stash.get(_ATTACHMENT, None):
            del item.stash[_ATTACHMENT]
            setattr(report, _FIELD, attachment_in(report) | attachment)
            if self.host:
                vars(report).setdefault(_PACKED, []).append(self.host.pack(attachment["folders"]))

    @pytest.hookimpl(wrapper=True)
    def pytest_report_to_serializable(self, report: pytest.TestReport) -> Generator[None, Any, Any]:
        data = yield
        if data and (self._is_asked_for or report.nodeid in self._own_tests) and self.host:
            data |= self.host.moves.applied_to({key: data[key] for key in data.keys() - {"nodeid", _PACKED}})
        return data

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_from_serializable(self, data: dict[str, Any]) -> None:
        """Store the shipped files before any plugin sees the report that names them."""
        self._unpack(data)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        """Send the examples that have changed since the last attachment."""
        if self._is_asked_for and self.host:
            self._config.workeroutput[_PACKED] = [self.host.pack([])]  # type: ignore[attr-defined]

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._unpack(getattr(node, "workeroutput", {}))

    def _unpack(self, data: dict[str, Any]) -> None:
        for packed in data.pop(_PACKED, ()):
            from faultlab.plugin import shipping

            shipping.unpack(packed, self._config)


def _is_remote(spec: Any) -> bool:
    return bool(spec.chdir or not spec.popen)
