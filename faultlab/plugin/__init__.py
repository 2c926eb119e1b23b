"""The pytest plugin. Every pytest run loads this module, so it imports the rest only once that is used."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from faultlab.api import Lab

_MARKER = "faultlab"  # This repeats `options.MARKER`, which must not be imported yet.


def pytest_addoption(parser: pytest.Parser) -> None:
    option = parser.getgroup("faultlab", "fault injection").addoption

    def flag(name: str, help: str) -> None:
        option(name, action="store_true", help=help)

    def repeatable(name: str, metavar: str, help: str) -> None:
        option(name, action="append", default=[], metavar=metavar, help=f"{help}; repeatable")

    repeatable("--fault-scenario", "PATH", "a scenario file, folder or glob to run as tests")
    option("--fault-repeat", type=_positive, metavar="N", help="runs of each case")
    option("--fault-nodes", type=_positive, metavar="N", help="spread the ranks over N simulated nodes")
    option("--fault-storage", choices=("shared", "local", "nfs"), help="the disks of the nodes")
    option("--fault-scheduler", choices=("slurm", "kubernetes"), help="what starts and signals each job")
    flag("--fault-audit", "audit each scenario and marked test, with one test for each question")
    option("--fault-resume", metavar="ARGS", help="in an audit, the arguments that make a job resume")
    option("--fault-saves", type=_positive, metavar="N", help="in an audit, stop a job after its Nth save")
    repeatable("--fault-only", "QUESTION,...", "in an audit, ask only these questions")
    option("--fault-for", metavar="DURATION", help="in an audit, the time for each job")
    for name, value, help in (("strict", True, "fail"), ("no-strict", False, "do not fail")):
        keys = {"action": "store_const", "const": value, "dest": "fault_strict"}
        option(f"--fault-{name}", help=f"in an audit, {help} a question that has a warning", **keys)
    option("--fault-save-as", metavar="FILE", help="in an audit, first write the job and the options there")
    flag("--fault-sweep", "sweep each scenario and marked test")
    option("--fault-hunt", metavar="DURATION", help="hunt in each scenario and marked test for this long")
    option(
        "--fault-flakes",
        metavar="DURATION",
        help="look for timing that fails tests which start their own ranks, for this long in all",
    )
    repeatable("--fault-inject", "YAML", "inject this fault into the ranks that each test starts")
    option(
        "--fault-hash-seeds",
        type=_seeds,
        metavar="N,N,...",
        help="run each test with these hash seeds: first pytest's, then those of the Pythons that it starts",
    )
    option(
        "--fault-take-port",
        type=_positive,
        metavar="N",
        help="take the port of each test's Nth TCPStore just before the store listens on it",
    )
    flag("--fault-record", "run each test as always, and keep the history of one that fails or hangs")
    repeatable("--fault-do", "ACTION,...", "the actions that a search tries")
    repeatable("--fault-at", "POINT,...", "the points that a search tries")
    flag("--fault-full", "sweep without merging similar ranks and loop iterations")
    repeatable("--fault-allow-write", "PATH", "let runs change this file or folder in the sandbox")
    repeatable("--fault-allow-network", "HOST[:PORT]|all", "let runs connect there from the sandbox")
    flag("--fault-no-sandbox", "let runs change any file and connect anywhere")
    option("--fault-seed", type=_natural, metavar="N", help="seed of faultlab's choices")
    option("--fault-out", metavar="DIR", help="where runs are stored (default: .faultlab in the root folder)")
    parser.addini("fault_scenarios", "scenario files, folders or globs to run beside the tests", type="args")


def _natural(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        from argparse import ArgumentTypeError

        raise ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
    return int(text)


def _positive(text: str) -> int:
    return _natural(text, 1)


def _seeds(text: str) -> tuple[int, ...]:
    return tuple(_natural(word.strip()) for word in text.split(","))


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_MARKER}(**keys): run the test's body in every rank of a scenario")
    if _unsupported_platform():
        return
    if any(map(config.getoption, ("fault_scenario", "fault_audit"))) or config.getini("fault_scenarios"):
        from faultlab.plugin.collection import Scenarios

        config.pluginmanager.register(Scenarios(config), Scenarios.NAME)
    has_workers = config.getoption("tx", None) or hasattr(config, "workerinput")
    if has_workers or _is_searching(config) or _takes_existing_tests(config):
        from faultlab.plugin.exchange import Exchange

        config.pluginmanager.register(Exchange(config), Exchange.NAME)
    if _is_searching(config):
        from faultlab.plugin.searching import Searches

        config.pluginmanager.register(Searches(config), Searches.NAME)
    if _takes_existing_tests(config):
        from faultlab.plugin.existing import ExistingTests

        config.pluginmanager.register(ExistingTests(config), ExistingTests.NAME)
    if config.getoption("fault_record"):
        from faultlab.plugin.recording import Recording

        config.pluginmanager.register(Recording(config), Recording.NAME)
    if os.environ.get("GITHUB_ACTIONS") == "true":
        from faultlab.plugin.annotating import Annotations

        config.pluginmanager.register(Annotations())


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    config, problem = session.config, None
    if _is_searching(config) or _takes_existing_tests(config) or config.getoption("fault_scenario"):
        problem = _unsupported_platform()
    takes_scope = config.getoption("fault_sweep") or config.getoption("fault_hunt") is not None
    if not takes_scope and any(map(config.getoption, ("fault_do", "fault_at", "fault_full"))):
        problem = "--fault-do, --fault-at and --fault-full need --fault-sweep or --fault-hunt"
    for name in ("resume", "saves", "only", "for", "strict", "save-as"):
        is_given = config.getoption(f"--fault-{name}") not in (None, [])
        if is_given and not config.getoption("fault_audit"):
            problem = f"--fault-{name} needs --fault-audit"
    if problem:
        from faultlab.plugin import options

        options.refuse(problem)
    has_exceptions = config.getoption("fault_allow_write") or config.getoption("fault_allow_network")
    if has_exceptions and not _unsupported_platform():
        from faultlab.plugin import options

        options.sandbox_flags(config)  # A bad value must stop pytest before any test.


def pytest_collection_finish(session: pytest.Session) -> None:
    if _is_searching(session.config):
        from faultlab.plugin import collection

        collection.require_searchable(session)
    if session.config.getoption("fault_repeat") and not _unsupported_platform():
        from faultlab.plugin import collection

        collection.require_repeatable(session)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    if (problem := _unsupported_platform()) and config.getini("fault_scenarios"):
        terminalreporter.line(f"`fault_scenarios` did not run: {problem}", yellow=True)


def _is_searching(config: pytest.Config) -> bool:
    return (
        any(map(config.getoption, ("fault_sweep", "fault_audit")))
        or config.getoption("fault_hunt") is not None
    )


def _takes_existing_tests(config: pytest.Config) -> bool:
    return config.getoption("fault_flakes") is not None or bool(replay_options(config))


def replay_options(config: pytest.Config) -> list[str]:
    """Return those of the options that replay a find of `--fault-flakes` that are given."""
    options = ("--fault-inject", "--fault-hash-seeds", "--fault-take-port")
    return [option for option in options if config.getoption(option)]


def _unsupported_platform() -> str | None:
    """Ask `faultlab.platforms`, but spare every pytest run on Linux that import."""
    if sys.platform == "linux":
        return None
    from faultlab.platforms import unsupported_platform

    return unsupported_platform()


def _skip_unless_supported() -> None:
    if problem := _unsupported_platform():
        pytest.skip(problem)


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if metafunc.definition.get_closest_marker(_MARKER) and not _unsupported_platform():
        from faultlab.plugin import collection

        collection.parametrize_marked_test(metafunc)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker(_MARKER):
        _skip_unless_supported()
        from faultlab.plugin import collection

        collection.refuse_unless_function(item)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    if not pyfuncitem.get_closest_marker(_MARKER):
        return None
    from faultlab.plugin import collection

    collection.run_marked_test(pyfuncitem)
    return True


@pytest.fixture
def lab(request: pytest.FixtureRequest) -> Lab:
    """Run scenarios from a test: `lab.run(program, ranks=3, faults=[...])`."""
    _skip_unless_supported()
    from faultlab.plugin.running import TestLab

    return TestLab(request.node)
