"""Implements `--fault-record`: each test runs here as always, and one that fails or hangs leaves a record.

`faultlab.recording` describes the process that does the work. This pytest is not observed. It only tells that
process which test is running and which has failed, and sets two variables by which its children find it.
Nothing that goes wrong with the recording may reach a test, so each such error ends up in the summary.
"""

from __future__ import annotations

import contextlib
import fcntl
import importlib
import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest
from _pytest.junitxml import xml_key

from faultlab.plugin import options, replay_options
from faultlab.plugin.exchange import Exchange, attachment_of
from faultlab.protocol.existing_tests import names_of
from faultlab.protocol.plan import FOLDER_VARIABLE, SITE_FOLDER
from faultlab.protocol.recording import RECORD_VARIABLE
from faultlab.recording.client import Client

_PROPERTY = "faultlab_report"
_FIELD = "faultlab_record"  # on a failed report: the test's name, and why it has no record or else None
_KEY = "faultlab_record"  # in xdist's `workerinput` and `workeroutput`
_FORKS = "faultlab.rank.startup.recorded"  # This runs in the ranks, so only a pytest that forks imports it.
_LAST_RECORD_S = 30.0  # The controller waits this long for the record of a worker that has crashed.
_POLL_S = 0.02
_MOST_NAMES = 3


class Recording:
    """The hooks that are registered only if the option is given."""

    NAME = "faultlab-recording"

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._pid = config, os.getpid()
        self._client: Client | None = None
        self._why_off = "the recording had not begun"
        self._environment = pytest.MonkeyPatch()
        self._prefixes: dict[object, str] = {}  # what the names of a collector's tests begin with
        self._test: str | None = None  # the one that is running
        self._page: str | None = None  # of its record
        self._notes: dict[object, str] = {}  # by xdist worker; see `Session.note`
        # The summary lists these.
        self._pages: dict[str, str] = {}  # the test of each page
        self._unrecorded: defaultdict[str, dict[str, None]] = defaultdict(dict)  # the tests for each reason
        self._problems: list[str] = []

    # The session

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        config = self._config
        if config.getoption("fault_flakes") is not None or replay_options(config):
            other = next(iter(replay_options(config)), "--fault-flakes")
            options.refuse(
                f"--fault-record runs each test once, as always, and {other} runs it in faultlab's own way; "
                "give one of the two"
            )
        if config.pluginmanager.has_plugin("dsession") or config.getoption("collectonly"):
            return  # This pytest runs no test.
        if FOLDER_VARIABLE in os.environ:
            self._give_up("this pytest runs under faultlab, which observes its ranks already")
            return
        try:
            self._client = Client(
                argv=sys.orig_argv,
                path=[os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)],
                root=str(config.rootpath),
                out=str(options.out_folder(config)),
                note=getattr(config, "workerinput", {}).get(_KEY),
            )
        except OSError as error:
            self._give_up(f"the recording process could not be started ({error})")
            return
        self._environment.setenv(RECORD_VARIABLE, self._client.folder)
        path = os.environ.get("PYTHONPATH")
        self._environment.setenv("PYTHONPATH", SITE_FOLDER + os.pathsep + path if path else SITE_FOLDER)
        os.register_at_fork(before=self._before_fork, after_in_child=self._in_fork)
        config.add_cleanup(self._environment.undo)  # Until then, a fixture may have its own PYTHONPATH.
        config.add_cleanup(self._finish)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        self._finish()
        getattr(self._config, "workeroutput", {})[_KEY] = self._problems

    def _finish(self) -> None:
        if client := self._client:
            try:
                self._problems += client.finish()
            except (OSError, EOFError) as error:
                self._lose(error)
            self._stop()

    def _stop(self) -> None:
        client, self._client = self._client, None
        if client:
            with contextlib.suppress(OSError):
                client.close()

    def _lose(self, error: Exception) -> None:
        how = "did not answer" if isinstance(error, TimeoutError) else "ended early"
        is_of_socket = isinstance(error, EOFError | ConnectionError | TimeoutError)
        self._give_up(f"the recording process {how}" if is_of_socket else f"the recording broke ({error})")

    def _give_up(self, why: str) -> None:
        self._why_off = why
        self._problems.append(why)
        self._stop()

    def _before_fork(self) -> None:
        if self._client and "torch" in sys.modules:
            with contextlib.suppress(Exception):  # The fork runs into it again, and reports it.
                importlib.import_module(_FORKS).prepare_fork()

    def _in_fork(self) -> None:
        """Let the fork become a rank. A test that runs in it, as with pytest-forked, gets no record."""
        client, self._client, self._why_off = self._client, None, "it ran in a fork of pytest"
        if client:
            with contextlib.suppress(ImportError):
                importlib.import_module(_FORKS).start_in_fork(client.folder)

    # A test

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if (prefix := self._prefixes.get(item.parent)) is None:
            file = os.path.relpath(item.path, self._config.rootpath)
            prefix = self._prefixes[item.parent] = "::".join([file, *names_of(item)[:-1], ""])
        self._page = None
        self._note_test(prefix + item.name)

    def _note_test(self, name: str | None) -> None:
        self._test = name
        if self._client:
            try:
                self._client.note_test(name)
            except OSError as error:
                self._lose(error)

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # Other plugins may yet change the outcome, as xfail does.
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.failed and self._test:
            self._on_failure(item, report, self._test)
        if report.when == "teardown":
            self._note_test(None)
        return report

    def _on_failure(self, item: pytest.Item, report: pytest.TestReport, test: str) -> None:
        # pytest-timeout does this once the failure is reported. Its timer must not fire meanwhile.
        if cancel_timer := getattr(self._config.hook, "pytest_timeout_cancel_timer", None):
            cancel_timer(item=item)
        if not self._page:
            answer = self._keep(report.longreprtext)
            if "page" not in answer:
                if not _is_faultlabs(item):
                    setattr(report, _FIELD, (test, answer["why_not"]))
                return
            self._page = answer["page"]
            for properties in (item.user_properties, report.user_properties):
                properties.append((_PROPERTY, self._page))
            setattr(report, _FIELD, (test, None))
            if exchange := self._config.pluginmanager.get_plugin(Exchange.NAME):
                attachment_of(item)["folders"].append(os.path.dirname(answer["page"]))
                exchange.attach(item, report)  # Its own hook has run already.
        _name_page(report, str(self._page))

    def _keep(self, failure: str, *, is_interrupted: bool = False) -> dict[str, str]:
        if self._client:
            try:
                return self._client.keep(failure, is_interrupted=is_interrupted)
            except (OSError, EOFError) as error:
                self._lose(error)
            except BaseException:
                # The answer is still to come, and would be taken for that of the next request.
                self._give_up("the recording was interrupted")
                raise
        return {"why_not": self._why_off}

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if self._test and not self._page and excinfo.type is KeyboardInterrupt:
            answer = self._keep(str(excinfo.getrepr(style="native")), is_interrupted=True)
            self._list(self._test, answer.get("page"), answer.get("why_not"))

    # xdist's controller

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        if node.gateway.spec.popen:
            with contextlib.suppress(OSError):
                fd, path = tempfile.mkstemp(prefix="faultlab-")
                os.close(fd)
                node.workerinput[_KEY] = self._notes[node] = path
                self._config.add_cleanup(lambda: Path(path).unlink(missing_ok=True))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._problems += getattr(node, "workeroutput", {}).get(_KEY, [])

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_handlecrashitem(self, report: pytest.TestReport) -> None:
        if not (noted := self._noted_by(getattr(report, "node", None))):
            setattr(report, _FIELD, (report.nodeid, "its worker crashed, and left no record on this machine"))
        for test, page in noted:
            setattr(report, _FIELD, (test, None))
            report.user_properties.append((_PROPERTY, page))
            _name_page(report, page)
            # JUnit XML takes its properties from the report of a teardown, which this test never had.
            if junit := self._config.stash.get(xml_key, None):
                junit.node_reporter(report).add_property(_PROPERTY, page)

    def _noted_by(self, node: object) -> list[tuple[str, str]]:
        """Wait for the recording process of a worker that has ended, and return its tests and pages."""
        if not (path := self._notes.pop(node, None)):
            return []
        deadline_s = time.monotonic() + _LAST_RECORD_S
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            while time.monotonic() < deadline_s:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    return [(test, page) for test, page in map(json.loads, file)]
                time.sleep(_POLL_S)
        return []

    # The summary

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.outcome != "passed" and (entry := getattr(report, _FIELD, None)):
            test, why_not = entry
            pages = [str(value) for name, value in report.user_properties if name == _PROPERTY]
            self._list(test, None if why_not else pages[-1], why_not)

    def _list(self, test: str, page: str | None, why_not: str | None) -> None:
        if page:
            self._pages[page] = test
        elif why_not:
            self._unrecorded[why_not][test] = None

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for node in list(self._notes):  # After Ctrl-C, a worker sends no report.
            self._pages |= {page: test for test, page in self._noted_by(node)}
        lines = [f"recorded: {test}\n  {page}" for page, test in self._pages.items()]
        for why, tests in self._unrecorded.items():
            names = list(tests) if self._config.get_verbosity() > 0 else list(tests)[:_MOST_NAMES]
            more = [f"and {len(tests) - len(names)} more"] if len(tests) > len(names) else []
            lines.append("\n  ".join([f"not recorded, as {why}:", *names, *more]))
        problems = dict.fromkeys(problem for problem in self._problems if problem not in self._unrecorded)
        lines += [f"not recorded: {problem}" for problem in problems]
        if lines:
            from faultlab.report.text import printable

            terminalreporter.section("faultlab")
            for line in lines:
                terminalreporter.line(printable(line))


def _is_faultlabs(item: pytest.Item) -> bool:
    from faultlab.plugin.collection import is_faultlabs

    return is_faultlabs(item)


def _name_page(report: pytest.TestReport, page: str) -> None:
    """Add the page to the text of a failure, which is also the text in JUnit XML."""
    if add_section := getattr(report.longrepr, "addsection", None):
        add_section("faultlab", f"record: {page}")
    else:
        report.longrepr = f"{report.longreprtext}\nfaultlab's record: {page}"
