"""Runs the test that the folder's request names, and writes pytest's reports to that folder."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import subprocess
import sys
from collections.abc import Generator
from typing import Any
from urllib.parse import unquote

import pytest

from faultlab.adapters.torchrun import is_torchrun_worker
from faultlab.protocol.existing_tests import (
    NOTES_FILE,
    NOTES_VARIABLE,
    REPORTS_FILE,
    REQUEST_FILE,
    TEST_MODULE,
    Request,
    likeness_of,
    names_of,
)
from faultlab.rank import descendant, shutdown
from faultlab.rank.one_test import children, functions, notes

# These options distribute, repeat, reorder or report tests. The user's own pytest has done that.
_OVERRIDES: dict[str, object] = {
    **dict.fromkeys(("fault_flakes", "fault_hunt", "fault_repeat", "fault_sweep", "fault_full")),
    **dict.fromkeys(("fault_audit", "fault_resume", "fault_hash_seeds", "fault_take_port", "fault_record")),
    **{name: [] for name in ("fault_inject", "fault_scenario", "fault_do", "fault_at", "tx")},
    **{name: [] for name in ("fault_allow_write", "fault_allow_network")},
    **dict.fromkeys(("xmlpath", "htmlpath", "report_log", "pastebin", "json_report", "allure_report_dir")),
    **dict.fromkeys(("lf", "failedfirst", "newfirst", "stepwise", "stepwise_skip", "stepwise_reset"), False),
    **dict.fromkeys(("usepdb", "trace", "looponfail", "distload", "pyargs", "cacheclear"), False),
    "numprocesses": 0,
    "dist": "no",
    "maxfail": 0,
    "no_header": True,
    "no_summary": True,
}


def _run(folder: str, worker: int | None) -> int:
    with open(os.path.join(folder, REQUEST_FILE), "rb") as file:
        request = Request(**json.load(file))
    os.environ[NOTES_VARIABLE] = os.path.join(folder, NOTES_FILE)
    if request.workers and worker is None:
        return _run_workers(request.workers)
    if worker is not None:
        request = _as_worker(request, worker)
    children.note_hash_seed()
    is_rank = is_torchrun_worker()  # Under torchrun, each pytest is meant to be a rank.
    if not is_rank:
        descendant.mark_as_pytest()
    workdir = os.path.normpath(os.path.join(os.getcwd(), os.path.relpath(request.cwd, request.root)))
    if request.from_copy:
        request = _moved(request, os.getcwd())
    os.environ.update(request.env, PWD=workdir)
    sys.argv = request.argv
    if sys.path[0] == os.getcwd():
        del sys.path[0]
    if request.imports_from_cwd:
        sys.path.insert(0, request.cwd)
    os.chdir(request.cwd)  # From here, pytest resolves its arguments and finds the first conftests.
    status = pytest.main(request.args, [_OneTest(request, folder, workdir)])
    if not is_rank:  # The outcome is settled, so a full shutdown would show nothing.
        shutdown.exit_quickly(status)
    return status


def _run_workers(count: int) -> int:
    """Run the test in several pytests side by side, as `--dist=each` does."""
    command = [sys.executable, "-m", TEST_MODULE, sys.argv[1]]
    workers = [subprocess.Popen([*command, str(number)]) for number in range(count)]
    statuses = [worker.wait() for worker in workers]
    shutdown.exit_quickly(int(any(statuses)))


def _as_worker(request: Request, number: int) -> Request:
    name = f"gw{number}"
    env, worker = request.env | {"PYTEST_XDIST_WORKER": name}, {**(request.worker or {}), "workerid": name}
    return dataclasses.replace(request, env=env, worker=worker)


def _moved(request: Request, copy: str) -> Request:
    """Return the request with its paths moved from the user's folder to the private copy."""
    root = re.compile(rf"(?<![^=]){re.escape(request.root)}(?=$|/)")

    def move(text: str) -> str:
        return root.sub(lambda _: copy, text)

    args = list(map(move, request.args))
    return dataclasses.replace(request, file=move(request.file), cwd=move(request.cwd), args=args)


class _OneTest:
    """The plugin that selects the test, and writes down its reports."""

    def __init__(self, request: Request, folder: str, workdir: str) -> None:
        self._request, self._folder, self._workdir = request, folder, workdir
        self._name = str(os.getpid())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, Any, Any]:
        if hasattr(early_config.known_args_namespace, "cov_source"):  # pytest-cov starts in this hook.
            early_config.known_args_namespace.cov_source = []
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        request, self._config = self._request, config
        options = vars(config.option)
        options.update({name: _OVERRIDES[name] for name in _OVERRIDES.keys() & options.keys()})
        options.update(basetemp=os.path.join(self._folder, self._name), log_file=os.devnull)
        config.args = ["::".join([request.file, *request.function])]
        config.args_source = pytest.Config.ArgsSource.ARGS
        if request.worker:  # A suite may choose its ports by the id of the xdist worker.
            vars(config).update(workerinput=request.worker, workeroutput={})
        os.chdir(self._workdir)
        return (yield)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        if cache := getattr(session.config, "cache", None):
            cache._cachedir = type(cache._cachedir)(self._folder, "cache")

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        names, likeness = self._request.names, likeness_of(self._request.names)
        alike = [item for item in items if likeness_of(names_of(item)) == likeness]
        is_clear = len(alike) == 1 and not self._request.has_look_alike
        items[:] = alike if is_clear else [item for item in alike if names_of(item) == names][:1]
        if items:
            self._write({"names": names_of(items[0])})

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._write({"collection_error": report.longreprtext})

    def pytest_runtest_logstart(self) -> None:
        self._write({"started": True})
        functions.start()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        crash = getattr(report.longrepr, "reprcrash", None)
        self._write(
            {
                "report": self._config.hook.pytest_report_to_serializable(config=self._config, report=report),
                "text": report.longreprtext,
                "message": crash.message if crash else report.longreprtext,
            }
        )

    def _write(self, entry: dict[str, object]) -> None:
        notes.append(os.path.join(self._folder, REPORTS_FILE.format(self._name)), entry)


if __name__ == "__main__":
    sys.exit(_run(unquote(sys.argv[1], errors="surrogateescape"), int(sys.argv[2]) if sys.argv[2:] else None))
