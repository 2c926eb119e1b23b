"""`--fault-record`, with a real pytest on the tests in `suites/recorded.py`."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from faultlab.history import records
from faultlab.history.folders import new_run_folder

SUITE = Path(__file__).parent / "suites" / "recorded.py"
SECRET = "s3cret-of-the-test"


def write_project(folder):
    shutil.copy(SUITE, folder / "test_it.py")
    (folder / "pytest.ini").write_text("[pytest]\n")


class Session:
    """One pytest, in a process group of its own. Its output ends only when the recording process has."""

    def __init__(self, folder, *tests, options=("--fault-record",)):
        self.folder, self.out, self.temporary = folder, folder / ".faultlab", folder / "tmp"
        self.temporary.mkdir(exist_ok=True)
        write_project(folder)
        command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--junitxml=junit.xml"]
        env = os.environ | {"TMPDIR": str(self.temporary), "GLOO_SOCKET_IFNAME": "lo", "COLUMNS": "200"}
        with subprocess.Popen(
            [*command, *options, *(f"test_it.py::{test}" for test in tests)],
            cwd=folder,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                self.output = process.communicate(timeout=120)[0]
            finally:
                with contextlib.suppress(ProcessLookupError):  # Ranks that hang may outlive their pytest.
                    os.killpg(process.pid, signal.SIGKILL)
        self.status = process.returncode

    def launch(self, test):
        return records.recorded_failures(self.out).get(f"test_it.py::{test}")

    def page(self, test):
        (page,) = self.out.rglob(records.folder_name(f"test_it.py::{test}") + "/*/report.html")
        return page

    def codes(self, test):
        return [finding["code"] for finding in self.result(test)["findings"]]

    def result(self, test):
        return json.loads(self.page(test).with_name("result.json").read_text())

    def case(self, test):
        return ElementTree.parse(self.folder / "junit.xml").find(f".//testcase[@name='{test}']")

    def properties(self, test):
        return [(each.get("name"), each.get("value")) for each in self.case(test).iter("property")]

    def outcome(self, test):
        return next((each.tag for each in self.case(test) if each.tag != "properties"), "passed")

    @property
    def summary(self):
        return self.output.partition("= faultlab =")[2].partition("short test summary")[0]

    def left_behind(self):
        return list(self.temporary.glob("faultlab-*"))


def assert_shows_the_hang(session, test, stuck="stuck_in_python"):
    launch = session.launch(test)
    waiting, busy = launch.last_attempts
    assert launch.stuck
    assert session.codes(test)[0] == "hang"
    assert "when the test was ended, after " in session.result(test)["findings"][0]["message"]
    assert "time limit" not in session.result(test)["findings"][0]["message"]
    assert [wait.op for wait in launch.waits if wait.end is None] == ["all_reduce"]
    assert "in all_reduce" in waiting.stacks
    assert f"in {stuck}" in busy.stacks
    assert "_pytest" not in busy.stacks
    assert stuck in session.page(test).read_text()


FAILING = ("test_fails", "test_fails_after_its_ranks", "test_pool_fails")
PASSING = ("test_nothing_is_changed", "test_passes", "test_pool_passes", "test_its_ranks_cannot_be_observed")
PASSING += ("test_clears_its_variables", "test_makes_many_calls")


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    others = ("test_is_expected_to_fail", "test_pool_fails", "test_leaves_ranks_behind")
    others += ("test_uses_lab", "test_plain_fails")
    return Session(tmp_path_factory.mktemp("mixed"), *PASSING, *FAILING[:2], *others)


def test_each_test_keeps_its_own_outcome(mixed):
    assert mixed.status == 1
    assert {mixed.outcome(test) for test in PASSING} == {"passed"}, mixed.output
    assert {mixed.outcome(test) for test in (*FAILING, "test_plain_fails", "test_uses_lab")} == {"failure"}
    assert mixed.outcome("test_is_expected_to_fail") == "skipped"


def test_only_a_failed_test_with_ranks_leaves_a_record(mixed):
    kept = {folder.name for folder in mixed.out.glob("record-*")}
    assert kept == {records.folder_name(f"test_it.py::{test}") for test in FAILING}
    assert mixed.launch("test_passes") is None
    assert mixed.properties("test_passes") == []
    assert mixed.left_behind() == []


@pytest.mark.parametrize("test", FAILING)
def test_the_page_is_named_in_the_failure_the_summary_and_junit(mixed, test):
    page = str(mixed.page(test))
    assert mixed.properties(test) == [("faultlab_report", page)]
    assert page in mixed.case(test).find("failure").text
    assert f"recorded: test_it.py::{test}\n  {page}" in mixed.summary
    assert mixed.result(test)["verdict"] == "fail"


def test_the_history_has_collectives_store_calls_and_file_operations_with_their_lines(mixed):
    launch, lines = mixed.launch("test_fails"), SUITE.read_text().splitlines()
    seen = {
        (call.process.rank, call.op.partition(":")[0], lines[call.site.line - 1].strip().partition("(")[0])
        for call in launch.calls
        if call.site and call.site.file.endswith("test_it.py")
    }
    assert {(0, "write", "Path"), (1, "read", "Path"), (1, "barrier", "dist.barrier")} <= seen
    assert {
        (1, "init", "init_process_group"),
        (1, "store.set", "dist.distributed_c10d._get_default_store"),
    } <= seen
    assert launch.last_attempts[1].error.type == "FileNotFoundError"


@pytest.mark.parametrize("test", FAILING)
def test_a_failure_is_not_taken_for_a_hang(mixed, test):
    assert not mixed.launch(test).stuck


def test_a_secret_that_the_test_has_set_is_masked(mixed):
    folder = mixed.page("test_fails").parent
    assert SECRET in mixed.output
    assert "MASKED_LATE_TOKEN" in (folder / "rank-1.stdout").read_text()
    assert [path.name for path in folder.iterdir() if SECRET in path.read_text()] == []


def test_the_record_of_a_pool_says_when_the_test_began(mixed):
    assert "older than this test" in mixed.page("test_pool_fails").read_text()
    assert "older than this test" not in mixed.page("test_fails").read_text()


def test_the_summary_says_what_was_not_recorded(mixed):
    assert "seen to use torch.distributed:\n  test_it.py::test_plain_fails\n" in mixed.summary
    assert "test_its_ranks_cannot_be_observed: a child process could not be observed" in mixed.summary
    assert "test_passes" not in mixed.summary


def test_a_test_whose_ranks_faultlab_starts_is_left_alone(mixed):
    assert "the own failure of the lab" in mixed.case("test_uses_lab").find("failure").text
    assert "test_uses_lab" not in mixed.summary


def test_a_record_opens_in_another_place(mixed, tmp_path):
    folder, test = mixed.page("test_fails").parent, "test_it.py::test_fails"
    home = new_run_folder(tmp_path / "out", folder.parent.name)
    shutil.copytree(folder, home, dirs_exist_ok=True)
    assert len(records.recorded_failures(tmp_path / "out").get(test).ranks) == 2
    report = subprocess.run(
        [sys.executable, "-m", "faultlab", "report", home], capture_output=True, text=True
    )
    assert (report.returncode, "rank 1 raised FileNotFoundError" in report.stdout) == (1, True), report.stderr


@pytest.mark.parametrize("damage", [b"", b'{"e":"history","version":1}\n', b'{"version":1}\n[1]\n', None])
def test_the_newest_finished_record_counts_and_a_damaged_one_is_none(mixed, tmp_path, damage):
    folder, test = mixed.page("test_fails").parent, "test_it.py::test_fails"
    older, newer = (new_run_folder(tmp_path, folder.parent.name) for _ in range(2))
    shutil.copytree(folder, older, dirs_exist_ok=True)
    assert records.recorded_failures(tmp_path).get(test)
    shutil.copytree(folder, newer, dirs_exist_ok=True)
    history = newer / "history.jsonl"
    history.write_bytes(history.read_bytes()[:-9] if damage is None else damage)
    assert records.recorded_failures(tmp_path).get(test) is None


@pytest.mark.parametrize("other", ["--fault-flakes=1s", "--fault-inject={do: hold, rank: 0, at: barrier}"])
def test_it_is_refused_beside_a_search_or_a_replay(tmp_path, other):
    session = Session(tmp_path, "test_passes", options=("--fault-record", other))
    assert session.status == 2
    assert f"as always, and {other.partition('=')[0]} runs it" in session.output
    assert session.left_behind() == []


@pytest.mark.slow
def test_a_suite_that_passes_leaves_nothing_and_says_nothing(tmp_path):
    session = Session(tmp_path, "test_passes", "test_pool_passes")
    assert (session.status, session.summary, session.out.exists(), session.left_behind()) == (
        0,
        "",
        False,
        [],
    )


@pytest.mark.slow
def test_spawned_ranks_and_torchrun_are_recorded(tmp_path):
    session = Session(tmp_path, *(tests := ("test_spawned_fails", "test_torchrun_fails")))
    for test in tests:
        assert [rank.rank for rank in session.launch(test).last_attempts] == [0, 1]
        assert "rank 1 raised FileNotFoundError" in session.result(test)["findings"][0]["message"]


@pytest.mark.slow
def test_a_hang_that_the_test_ends_or_leaves_has_its_stacks(tmp_path):
    left = "test_leaves_its_ranks_hanging"
    session = Session(tmp_path, "test_has_a_timeout", left)
    assert_shows_the_hang(session, "test_has_a_timeout")
    for stuck in ("stuck_in_python", "stuck_with_the_gil"):
        assert_shows_the_hang(session, f"{left}[{stuck}]", stuck)
    assert " error" not in session.output.splitlines()[-1]  # The teardown found each rank alive.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "status"),
    [("SIGINT", 2), ("SIGTERM", -signal.SIGTERM), ("SIGKILL", -signal.SIGKILL), ("exit", 1)],
)
def test_a_hang_that_ends_with_pytest_has_its_stacks(tmp_path, how, status):
    session = Session(tmp_path, test := f"test_is_ended[{how}]")
    assert session.status == status
    assert_shows_the_hang(session, test)
    assert str(session.page(test)) in session.output
    assert session.left_behind() == []


@pytest.mark.slow
def test_a_pytest_that_dies_in_a_test_with_no_ranks_leaves_nothing(tmp_path):
    session = Session(tmp_path, "test_pool_passes", "test_ends_pytest_with_no_ranks")
    assert (session.status, session.out.exists(), session.left_behind()) == (1, False, [])


@pytest.mark.slow
def test_xdist_brings_records_home_and_names_that_of_a_crashed_worker(tmp_path):
    tests = ("test_fails", "test_is_ended[exit]")
    session = Session(tmp_path, *tests, options=("--fault-record", "-n1", "--max-worker-restart=0"))
    for test in tests:
        assert f"recorded: test_it.py::{test}\n  {session.page(test)}" in session.summary
        assert ("faultlab_report", str(session.page(test))) in session.properties(test)
    assert_shows_the_hang(session, tests[1])
    assert session.left_behind() == []


@pytest.mark.slow
def test_a_worker_with_a_folder_of_its_own_ships_the_record(tmp_path):
    for name in ("project", "host"):
        (tmp_path / name).mkdir()
    write_project(tmp_path / "host")
    worker = ["--dist=load", f"--tx=popen//chdir={tmp_path / 'host'}"]
    session = Session(tmp_path / "project", "test_fails", options=("--fault-record", *worker))
    shutil.rmtree(tmp_path / "host")
    assert len(session.launch("test_fails").ranks) == 2
    assert f"  {session.page('test_fails')}" in session.summary
    assert str(session.page("test_fails")) in session.case("test_fails").find("failure").text
    assert session.properties("test_fails") == [("faultlab_report", str(session.page("test_fails")))]


@pytest.mark.slow
def test_no_outcome_changes_if_a_record_cannot_be_written_or_the_recording_process_dies(tmp_path):
    (tmp_path / "file").touch()
    tests = ("test_fails", "test_ends_the_recording", "test_passes", "test_pool_fails")
    session = Session(tmp_path, *tests, options=("--fault-record", "--fault-out=file/out"))
    assert list(map(session.outcome, tests)) == ["failure", "passed", "passed", "failure"]
    assert "FileNotFoundError" in session.case("test_fails").find("failure").text
    assert "not recorded, as the record could not be written (NotADirectoryError" in session.summary
    assert "as the recording process ended early:\n  test_it.py::test_pool_fails" in session.summary
    assert session.left_behind() == []
