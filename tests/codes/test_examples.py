"""Each example of docs/findings.md gets its finding, at the line that it marks, and passes once it is fixed.

The commands run in this process and in one folder, so that they share their warm parents and what those
preload. An audit confirms nothing, and ends at its first finding.
"""

import functools
import itertools
import json
import re
import shlex
import sys
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from faultlab import codes
from faultlab.audit.audit import Audit
from faultlab.cli import app
from faultlab.codes.examples import MARK
from tests.gpus.helpers import IS_NCCL2

pytestmark = pytest.mark.slow

ALL = {code: example for code in codes.names() if (example := codes.explanation(code).example())}
PYTEST = {code: example for code, example in ALL.items() if example.command.startswith("pytest")}
# A search for flakes goes on until its time is over. With this, it ends once it has taken the test's ports.
ONLY_PORTS = """
from faultlab.search.flakes.search import FlakePlanner

FlakePlanner._experiments = FlakePlanner._taking_ports
"""


def warm_parent_of(code):
    """Only a few warm parents are kept, so the examples that need the same one run in a row."""
    example = ALL[code]
    words = ("scenario.yaml", "--gpus", "bash", "torchrun")
    return "train.py" in example.wrong, [word in example.command for word in words]


def cases():
    """Many examples have the same fixed program and command, which then runs only once."""
    fixed = set()
    for code in sorted(ALL.keys() - PYTEST.keys(), key=lambda code: (warm_parent_of(code), code)):
        example = ALL[code]
        is_sound = IS_NCCL2 and code == "no-timeout-while-connecting"
        skip = pytest.mark.skipif(is_sound, reason="nccl2 connects when the group is made")
        yield pytest.param(example.command, example.wrong, expected(code), id=f"{code}-wrong", marks=skip)
        if (run := (example.command, *example.fixed.items())) not in fixed:
            fixed.add(run)
            yield pytest.param(example.command, example.fixed, None, id=f"{code}-fixed")


def expected(code):
    """Return the finding that the code's section describes, with the checks and questions that it names."""
    facts = codes.explanation(code).paragraphs[-1].partition(". ")[0]
    lines = [
        f"{name}:{number}"
        for name, text in ALL[code].wrong.items()
        for number, line in enumerate(text.splitlines(), 1)
        if line.endswith(MARK)
    ]
    finding = {"code": code, "severity": facts.split()[3], "site": next(iter(lines), None)}
    return finding, set(re.findall(r"`(\w+)`", facts))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("examples")


@pytest.fixture
def run(folder, tmp_path, monkeypatch):
    """Return a function that runs a command on some files, and gives its exit code and its lines of JSON."""
    experiments = Audit.experiments

    def until_a_finding(audit):
        return itertools.takewhile(lambda _: not audit.bugs, experiments(audit))

    def run(command, files):
        for path in folder.iterdir():
            path.unlink()
        for name, text in files.items():
            (folder / name).write_text(text)
        program, subcommand, *rest = shlex.split(command)
        words = [subcommand, "--json", "--jobs=1", "--seed=0", f"--out={tmp_path}", *rest]
        monkeypatch.setattr(sys, "argv", [program, *words])
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        lines = [json.loads(line) for line in result.output.splitlines() if line.startswith("{")]
        assert lines, result.output
        return result.exit_code, lines

    monkeypatch.chdir(folder)
    monkeypatch.setattr(Audit, "experiments", until_a_finding)
    monkeypatch.setattr(Audit, "run", functools.partialmethod(Audit.run, confirm=False))
    return run


def findings_in(lines):
    """Return an audit's findings, or else the first failure of a run, and its warnings."""
    *findings, last = lines
    return findings if "summary" in last else last["findings"][:1] + last["warnings"]


@pytest.mark.parametrize(("command", "files", "wanted"), list(cases()))
def test_example(run, command, files, wanted):
    exit_code, lines = run(command, files)
    findings = findings_in(lines)
    if wanted is None:
        assert (findings, exit_code) == ([], 0), lines[-1]
        return
    fields, sources = wanted
    assert [{key: finding[key] for key in fields} for finding in findings] == [fields], lines
    (finding,) = findings
    checks = {each.get("check") for each in (finding, *finding.get("findings", ()))}
    assert sources & {finding.get("question"), *checks}


def test_the_examples_that_are_tests(pytester):
    """One session searches all of them, as it takes longer to start than to search."""
    (command,) = {example.command for example in PYTEST.values()}
    _, name, option, _ = shlex.split(command)
    (fixed,) = {example.fixed[name] for example in PYTEST.values()}
    for test, text in {"fixed": fixed, **{code: each.wrong[name] for code, each in PYTEST.items()}}.items():
        (pytester.mkdir(test) / name).write_text(text)
    pytester.makeconftest(ONLY_PORTS)
    result = pytester.runpytest_subprocess(option, "5min", "--import-mode=importlib", "--junitxml=out.xml")
    result.assert_outcomes(passed=len(PYTEST) + 1)
    found = ElementTree.parse("out.xml").iterfind(".//property[@name='faultlab_port']")
    wanted = [f"{code} {code}/{expected(code)[0]['site']}" for code in PYTEST]
    assert sorted(each.get("value") for each in found) == sorted(wanted)
