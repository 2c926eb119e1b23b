"""Which file operations a search aims at."""

import functools
import os
from pathlib import Path

import pytest

from faultlab.runner.case import Case
from faultlab.scenario import build
from faultlab.search.arrivals import Scope, arrivals_of, merged
from tests.jobs.helpers import touch
from tests.search.searching import hunted, swept


@pytest.fixture
def run(lab, tmp_path):
    def program():
        os.mkdir(".cache")
        for name in (tmp_path / "outside", ".cache/a", "state.tmp"):
            Path(name).write_text("x")
        os.replace("state.tmp", "state")
        for name in "abcdefg":
            Path(f"{name}.txt").unlink(missing_ok=True)
        os.replace("state", ".cache/state")

    return lab.run(program, ranks=1, faults=[touch("exit"), touch("file", when="after")])


def test_files_outside_the_run_and_in_caches_are_left_alone_and_one_line_is_one_loop(run):
    def points(*scope):
        return [arrival.at for arrival in merged(arrivals_of(run, Scope(*scope)))[0] if ":" in arrival.at]

    own = ["write:state.tmp", "rename:state.tmp", "remove:a.txt", "remove:d.txt", "remove:g.txt"]
    assert points(("kill",)) == own[:1]
    assert points(("io_error",)) == points(("kill",), ("file",)) == own
    assert points(("kill",), ("rename:state",)) == ["rename:state.tmp"]


SAVES = """
import os, subprocess

def main():
    subprocess.run(["touch", "native.h5"])
    with open("state.tmp", "w") as file:
        file.write("x")
    try:
        os.replace("state.tmp", "state")
    except OSError:
        os.remove(temporary)
"""


@pytest.mark.parametrize(
    "search", [swept, pytest.param(functools.partial(hunted, runs=20), id="hunted", marks=pytest.mark.slow)]
)
def test_a_search_finds_a_broken_handler_with_io_error_and_names_what_it_could_not_see(tmp_path, search):
    (tmp_path / "saves.py").write_text(SAVES)
    (scenario,) = build({"name": "saves", "run": "saves.py:main", "ranks": 1}, here=tmp_path)
    done = search(Case(scenario, out=tmp_path / "out"), "io_error")
    (signature,) = (bug.symptom.signature for bug in done.bugs)
    assert "NameError" in signature
    assert any(note.startswith("unobserved: ") and "native.h5" in note for note in done.notes())
