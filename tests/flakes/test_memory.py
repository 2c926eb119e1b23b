"""How tests share the time of a session, and how a session goes on from the last."""

import tempfile
from collections import Counter

import pytest

from faultlab.search.flakes import source
from faultlab.search.flakes.leads import Clues
from faultlab.search.flakes.memory import FOLDER, Memory
from faultlab.search.flakes.ports import PortFinding
from faultlab.search.flakes.runs import PytestRun
from faultlab.search.flakes.suite import OutOfTime, Suite
from faultlab.search.flakes.turns import take_one_turn
from tests.flakes.scripted import ScriptedSuite, pauses, summary_of

NAMES = [f"test_{number}" for number in range(4)]
PAUSES = 12  # Each scripted test has this many, and four runs with hash seeds.
MODULE = """
LIMIT = 1

class Trainer:
    size = 2

    @staticmethod
    def save():
        return LIMIT

def other(): pass
"""


def names_run(suite):
    return list(dict.fromkeys(name for name, _ in suite.made))


def test_each_test_gets_its_first_pauses_before_any_gets_more_and_the_deadline_holds(tmp_path):
    suite = ScriptedSuite(tmp_path)
    lines = suite.session(4 * 4, NAMES)
    assert Counter(name for name, _ in suite.made) == dict.fromkeys(NAMES, 4)
    assert lines[0] == "4 tests: no flake found, but not every point was tried"
    assert lines[-1] == (
        "coverage so far: 12 of 48 single pauses in 4 tests with ranks, of which 0 have been searched in full"
    )


def test_with_enough_time_one_session_searches_each_test_in_full(tmp_path):
    suite = ScriptedSuite(tmp_path)
    assert suite.session(100, NAMES)[0] == "4 tests: no flake found"
    assert suite.runs == 100


def test_the_next_session_begins_with_the_tests_that_got_no_time(tmp_path):
    suite = ScriptedSuite(tmp_path)
    lines = suite.session(8, NAMES)
    assert lines[3].startswith("2 tests: got no time")
    assert lines[-1].endswith("; 2 other tests still to be run")
    lines = suite.session(8, NAMES)
    assert names_run(suite) == NAMES[2:]
    assert "  test_0: so far, tried 3 of 12 single pauses and 0 of 4 choices of hash seeds" in lines


def test_short_sessions_cover_a_suite_and_try_no_pause_twice(tmp_path):
    suite, tried = ScriptedSuite(tmp_path), Counter()
    for _ in range(12):
        lines = suite.session(10, NAMES)
        tried.update((name, schedule[0].describe()) for name, schedule in suite.made if len(schedule) == 1)
    assert (len(tried), set(tried.values())) == (4 * PAUSES, {1})
    assert lines[-1].endswith(
        "48 of 48 single pauses in 4 tests with ranks, of which 4 have been searched in full"
    )


@pytest.mark.parametrize(
    ("text", "starts_over"), [("def f():\n    return 2", True), ("def f(): return (1)", False)]
)
def test_a_test_whose_code_has_changed_goes_first_and_starts_over(tmp_path, text, starts_over):
    (tmp_path / "test.py").write_text("def f():\n    return 1\n")
    suite = ScriptedSuite(tmp_path)
    suite.session(100, NAMES[:1])
    (tmp_path / "test.py").write_text(text)
    lines = suite.session(4, NAMES[::-1])
    assert names_run(suite) == [NAMES[0 if starts_over else 3]]
    assert f"coverage so far: {3 if starts_over else 15} of" in lines[-1]


@pytest.mark.parametrize(
    "keys",
    [
        {"fails": lambda schedule, *_: pauses(schedule, 1, "init")},
        {"fails_with": lambda seeds: len(seeds) > 1},
    ],
)
def test_a_flaky_test_stays_flaky_in_every_session(tmp_path, keys):
    suite = ScriptedSuite(tmp_path, **keys)
    assert [suite.session(60)[0] for _ in range(6)] == ["1 test: flaky"] * 6


def test_a_test_that_was_flaky_is_not_called_sound_until_its_code_changes(tmp_path):
    (tmp_path / "test.py").write_text("def f(): pass")
    assert (
        ScriptedSuite(tmp_path, lambda schedule, mode, number: number == 0).session(9)[0] == "1 test: flaky"
    )
    assert ScriptedSuite(tmp_path).session(60)[0].startswith("1 test: did not fail this time, but an earlier")
    (tmp_path / "test.py").write_text("def f(): return 1")
    assert ScriptedSuite(tmp_path).session(60)[0] == "1 test: no flake found"


@pytest.mark.parametrize(("passes_every", "first"), [(2, 3), (1000, 0)])
def test_a_flaky_test_goes_before_new_ones_and_one_that_always_fails_does_not(tmp_path, passes_every, first):
    suite = ScriptedSuite(tmp_path, lambda schedule, mode, number: (number + 1) % passes_every)
    suite.session(40, NAMES[3:])
    suite.session(1, NAMES)
    assert names_run(suite) == [NAMES[first]]


@pytest.mark.parametrize(
    ("old", "new", "has_changed"),
    [
        ("return LIMIT", "return -LIMIT", True),
        ("LIMIT = 1", "LIMIT = 3", True),
        ("size = 2", "size = 3", True),
        ("def save", "def store", True),
        ("def other", "def other(:", True),
        ("other(): pass", "other(): return 1\nclass More:\n    def f(): pass", False),
        ("LIMIT = 1", "# a comment\n\nLIMIT = (1)", False),
    ],
)
def test_only_the_code_that_a_test_ran_counts_as_a_change(tmp_path, old, new, has_changed):
    (file := tmp_path / "a::b.py").write_text(MODULE)
    digests = source.digests_of([(str(file), 7)], str(tmp_path))
    assert list(digests) == ["a::b.py::Trainer.save"]
    file.write_text(MODULE.replace(old, new) + "\n")
    assert source.have_changed(digests, str(tmp_path)) is has_changed


@pytest.mark.parametrize("content", [b"", b"\xff", b'{"version": 2, "test": "test_it"}'])
def test_a_damaged_or_newer_file_gets_a_warning_and_its_search_starts_over(tmp_path, content):
    suite = ScriptedSuite(tmp_path)
    suite.session(100)
    (path,) = (tmp_path / FOLDER).iterdir()
    path.write_bytes(content)
    *_, coverage, warning = suite.session(4)
    assert "3 of 12 single pauses" in coverage
    assert warning.endswith("so the searches of their tests start over")


def test_a_folder_that_cannot_be_written_gets_a_warning(tmp_path):
    (tmp_path / FOLDER).touch()
    assert (
        ScriptedSuite(tmp_path).session(4)[-1].endswith("cannot be written, so the next search starts over")
    )


def test_workers_that_share_a_test_try_each_pause_once_and_make_one_whole_search(tmp_path):
    suites = [ScriptedSuite(tmp_path) for _ in range(3)]
    searches = [suite.search(share=(number, 3)) for number, suite in enumerate(suites)]
    for search, suite in zip(searches, suites, strict=True):
        suite.deadline_s = 20
        take_one_turn(search, suite, 1.0)
    singles = [[schedule for _, schedule in suite.made if len(schedule) == 1] for suite in suites]
    assert (sum(map(len, singles)), all(singles)) == (PAUSES, True)
    assert summary_of(*searches[:2])[0] == "1 test: no flake found, but not every point was tried"
    assert summary_of(*searches)[0] == "1 test: no flake found"
    assert Memory(tmp_path).load()["test_it"].is_whole


def test_a_port_is_reported_once_for_the_line_that_chooses_it(tmp_path):
    searches = [ScriptedSuite(tmp_path).search(name) for name in NAMES[:3]]
    for search, line in zip(searches, (7, 7, 9), strict=True):
        search.planner.progress.ports.add(PortFinding("port-clash", f"conftest.py:{line}", 0, 1))
    lines = summary_of(*searches)
    assert sum(line.startswith("warning[port-clash]") for line in lines) == 2
    assert "   = 2 tests failed when faultlab took the port: test_0 and test_1" in lines


def test_a_run_with_a_fixed_port_waits_for_other_workers_until_the_deadline(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    first, second = suites = [Suite(tmp_path, 0) for _ in range(2)]
    for suite in suites:
        suite.close()
        suite.has_other_workers = True
    with first.around_run("test_it", "fixed"):
        with second.around_run("test_it", "free"):
            second.deadline_s = second.now_s() + 0.1
        with pytest.raises(OutOfTime), second.around_run("test_it", "unknown"):
            pytest.fail("two runs that may have one port overlap")


@pytest.mark.parametrize(("names", "key"), [(["test_it"], "test_it"), (["test_1_it"], "any order")])
def test_progress_is_shared_between_ids_only_if_the_id_was_seen_to_vary(tmp_path, monkeypatch, names, key):
    monkeypatch.setattr(PytestRun, "names", names)
    ScriptedSuite(tmp_path).session(4)
    assert list(Memory(tmp_path).load()) == [key]


def test_a_worker_leaves_time_for_its_next_test(tmp_path):
    suite = ScriptedSuite(tmp_path)
    suite.deadline_s = 12
    take_one_turn(suite.search(), suite, 0.5)
    assert suite.runs == 8


def test_a_search_begins_where_the_record_of_a_failure_points_even_if_that_was_tried(tmp_path):
    def publish(story):
        for line in (20, 30):
            story.call(story.world[0], f"write:{'ab'[line == 30]}", line=line)
            story.call(story.world[1], f"read:{'ab'[line == 30]}", line=line + 1)

    suite = ScriptedSuite(tmp_path, program=publish)
    suite.session(100)
    assert suite.made[1][1][0].at == "write:a"
    suite.made, suite.deadline_s = [], suite.runs + 2
    take_one_turn(
        suite.search(progress=Memory(tmp_path).load()["test_it"], clues=Clues(["train.py:31"], [])), suite, 1
    )
    assert suite.made[1][1][0].at == "write:b"
