"""Searches and audits whose workers are on other hosts, for which a real sshd on loopback stands."""

import html
import os
import re
import shutil
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest

from faultlab.scenario import load
from faultlab.search.examples import FOLDER as EXAMPLES
from tests.audit.conftest import JOB
from tests.plugin.test_search import MARKED
from tests.support import faultlab

pytestmark = pytest.mark.slow

LONGEST_S = 240  # If no spare worker comes, the owner below waits forever.
# The owner of a question goes on from its offer only once the spare worker has made all the runs.
SPARE_GOES_FIRST = """
import os
from faultlab.plugin.auditing import _Team

def offer(team, keys, offer=_Team.offer):
    offer(team, keys)
    with open({fifo!r}) as fifo:
        fifo.read()

def deliver(team, audit):
    open({fifo!r}, "w").close()
    {event}

_Team.offer, _Team.deliver, real_deliver = offer, deliver, _Team.deliver
"""


def let_the_spare_go_first(pytester, tmp_path, event="real_deliver(team, audit)"):
    os.mkfifo(fifo := str(tmp_path / "fifo"))
    pytester.makeconftest(SPARE_GOES_FIRST.format(fifo=fifo, event=event))


@pytest.fixture
def hosts(pytester, sshd, tmp_path):
    """Copy the project to so many hosts, and return pytest's words for them."""
    pytester.makeini("[pytest]")

    def hosts(count=1):
        folders = [tmp_path / "hosts" / str(number) for number in range(count)]
        for folder in folders:
            shutil.copytree(pytester.path, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
        return ["--dist=load", *(word for folder in folders for word in sshd.tx(folder))]

    return hosts


def links_of(page):
    found = re.findall(r'href="(\./[^"]+)"', Path(page).read_text())
    return [Path(page).parent / unquote(html.unescape(link)) for link in found]


def properties_in(junit, name):
    return [
        each.get("value") for each in ElementTree.parse(junit).iter("property") if each.get("name") == name
    ]


def answer_in(result):
    """The lines of an audit's report that name the answer and the bugs, and no time or folder."""
    return re.findall(r"^(?:  resume .*|error\[.*| += fault: .*)", result.stdout.str(), re.MULTILINE)


def test_two_hosts_share_a_question_and_answer_it_as_one_process_does(pytester, hosts, tmp_path):
    shutil.copy(JOB, pytester.path)
    pytester.makefile(".yaml", job="run: job.py overwrites")
    words = ["--fault-scenario", "job.yaml", "--fault-audit", "job.yaml::job[resume]", "--junitxml=junit.xml"]
    alone = pytester.runpytest_subprocess(*words, "--fault-out", tmp_path / "alone")
    let_the_spare_go_first(pytester, tmp_path)

    shared = pytester.runpytest_subprocess(*words, "-v", *hosts(2), timeout=LONGEST_S)

    shared.assert_outcomes(failed=1)
    assert answer_in(shared) == answer_in(alone) != []
    shared.stdout.re_match_lines([r"of the runs, gw\d made [1-9]"])
    shutil.rmtree(tmp_path / "hosts")
    junit = pytester.path / "junit.xml"
    assert str(tmp_path / "hosts") not in junit.read_text()
    (page,) = properties_in(junit, "faultlab_report")
    assert all(link.is_file() for link in links_of(page))
    assert len({link.resolve().relative_to(pytester.path).parts[2] for link in links_of(page)}) == 2
    (reproducer,) = properties_in(junit, "faultlab_reproducer")
    assert f"replay: faultlab run {reproducer}" in shared.stdout.str()
    assert f"faultlab run {reproducer}" in Path(page).read_text()
    assert faultlab("run", "--start-method=warm", reproducer, cwd=pytester.path).returncode == 1


def test_the_runs_of_a_spare_worker_that_dies_are_made_by_the_owner(pytester, tmp_path):
    shutil.copy(JOB, pytester.path)
    pytester.makefile(".yaml", job="{run: job.py, start_method: warm}")
    let_the_spare_go_first(pytester, tmp_path, event="os._exit(1)")
    words = ["--fault-scenario=job.yaml", "--fault-audit", "-k", "crash", "-n2", "--junitxml=junit.xml"]
    result = pytester.runpytest_subprocess(*words, timeout=LONGEST_S)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*node down*"])
    (page,) = map(Path, properties_in(pytester.path / "junit.xml", "faultlab_report"))
    assert len(links_of(page)) > 1
    assert all(link.is_file() and link.resolve().is_relative_to(page.parent) for link in links_of(page))


def test_the_pages_and_warnings_of_later_questions_come_home(pytester, hosts, tmp_path):
    shutil.copy(JOB, pytester.path)
    pytester.makefile(".yaml", job="run: job.py no-handler")
    words = ["--fault-scenario=job.yaml", "--fault-audit", "-k", "stall or preempt", "--junitxml=junit.xml"]
    result = pytester.runpytest_subprocess(*words, *hosts())
    result.assert_outcomes(passed=2, warnings=1)
    shutil.rmtree(tmp_path / "hosts")
    warning = result.stdout.str().partition("warnings summary")[2]
    assert str(tmp_path / "hosts") not in warning
    assert Path(re.search(r"replay: faultlab run (\S+)", warning)[1]).is_file()
    for page in properties_in(pytester.path / "junit.xml", "faultlab_report"):
        assert links_of(page)
        assert all(link.is_file() for link in links_of(page))


DELETES_EXAMPLES = f"""
import pytest, shutil

def pytest_runtest_setup():
    shutil.rmtree(".faultlab/{EXAMPLES}")
    pytest.skip()
"""


def schedules_in(project):
    entries = (project / ".faultlab" / EXAMPLES).glob("*/*")
    return {entry.read_bytes() for entry in entries if b"do: kill" in entry.read_bytes()}


def test_a_hunt_takes_its_examples_to_the_host_and_back(pytester, hosts, tmp_path, monkeypatch):
    test = pytester.mkdir("tests") / "test_it.py"
    test.write_text(MARKED.format("raise KeyError('in the handler') from None"))
    words = ["--fault-hunt", "1s", "--fault-do=kill", "--fault-at=start", f"--junitxml={tmp_path}/junit.xml"]

    pytester.runpytest_subprocess("tests/test_it.py", *words, *hosts()).assert_outcomes(failed=1)

    shutil.rmtree(tmp_path / "hosts")
    assert str(tmp_path / "hosts") not in (tmp_path / "junit.xml").read_text()
    (reproducer,) = properties_in(tmp_path / "junit.xml", "faultlab_reproducer")
    assert load(reproducer)[0].faults
    assert schedules_in(pytester.path)

    # A fresh host gets the schedules. It deletes them, as a search does with those that it has replaced.
    pytester.makeconftest(DELETES_EXAMPLES)
    monkeypatch.chdir(test.parent)
    pytester.runpytest_subprocess("test_it.py::test_body", *words, *hosts()).assert_outcomes(skipped=1)
    assert not schedules_in(pytester.path)


def test_a_test_outside_the_project_is_refused_with_the_remedy(pytester, hosts, tmp_path):
    (outside := tmp_path / "test_outside.py").write_text("def test_it(): pass")
    result = pytester.runpytest_subprocess(*hosts(), "--rootdir=.", "--fault-sweep", outside)
    assert result.ret == 2
    assert "name only tests below that" in result.stdout.str() + result.stderr.str()
    assert "INTERNALERROR" not in result.stdout.str() + result.stderr.str()
