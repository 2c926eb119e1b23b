"""`--fault-flakes` and `--fault-inject`, as a user types them."""

import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from faultlab.search.examples import FOLDER as EXAMPLES
from faultlab.search.flakes.memory import Memory
from tests.flakes.test_runs import SUITES
from tests.support import as_in_a_terminal

HOLD = "{do: hold, rank: 0, at: init, when: after}"
PLAIN = "def test_plain(): pass"
ORDER = "print(list(set({'loss': 1, 'accuracy': 2})))"
MARKED = "import pytest\n@pytest.mark.faultlab\ndef test_marked(): pass"


@pytest.fixture
def project(pytester):
    shutil.copytree(SUITES, pytester.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    pytester.makeini("[pytest]\nfilterwarnings = error")
    return pytester


@pytest.mark.parametrize(
    ("source", "words", "message"),
    [
        (PLAIN, ["--fault-flakes", "soon"], "bad --fault-flakes"),
        (PLAIN, ["--fault-inject", "{do: hold, rank: 0"], "bad --fault-inject"),
        (PLAIN, ["--fault-inject", "{do: hlod, rank: 0}"], "did you mean 'hold'"),
        (PLAIN, ["--fault-inject", "{do: hold, rank: 0, follows: x}"], "follows"),
        (PLAIN, ["--fault-inject", HOLD, "--fault-flakes", "1s"], "give one of the two"),
        (PLAIN, ["--fault-take-port=1", "--fault-flakes", "1s"], "give one of the two"),
        (PLAIN, ["--fault-hash-seeds=1,4294967296"], "Python takes no seed above"),
        (PLAIN, ["--fault-repeat", "100"], "use --fault-flakes"),
        (PLAIN, ["--fault-hunt", "1s"], "use --fault-flakes"),
        (PLAIN, ["--fault-allow-network=db:0"], "--fault-allow-network: 'db:0' has no valid port"),
        (MARKED, ["--fault-flakes", "1s"], "use --fault-hunt"),
        (MARKED, ["--fault-inject", HOLD], "give them `faults`"),
    ],
)
def test_bad_input_names_the_remedy(pytester, source, words, message):
    pytester.makepyfile(test_it=source)
    result = pytester.runpytest_inprocess("-p", "no:hypothesispytest", *words)
    assert result.ret == 2
    assert message in result.stdout.str() + result.stderr.str()


@pytest.mark.slow
def test_under_xdist_a_flake_is_found_and_replayed_and_the_others_keep_their_outcomes(project):
    project.makeconftest("def pytest_addoption(parser): parser.addoption('--own')")
    tests = ("races.py", "styles.py", "-k", "too_early or skipped or xfailed or odd_id", "--own=1")
    result = project.runpytest_subprocess(*tests, "-n2", "--fault-flakes=1h", "--junitxml=out.xml", "-rs")
    result.assert_outcomes(passed=1, failed=1, skipped=1, xfailed=1)
    result.stdout.fnmatch_lines(["1 test: started no ranks*", "  styles.py::test_odd_id*", "SKIPPED*2 GPUs"])
    result.stdout.fnmatch_lines(
        [
            "flaky: FileNotFoundError: * (on rank 1)",
            "  rank 0 was paused * its write of it's ?1?::é at races.py:*",
            "  rank 1 meanwhile failed in its read of it's ?1?::é at races.py:*",
            "  a delay of * there is enough*",
            "  with the schedule: * runs failed; it also failed with real spawn",
            "  without it: 0 of * runs failed",
        ]
    )
    properties = properties_in("out.xml")
    assert properties["own"] == "kept"
    again = project.runpytest_subprocess(*shlex.split(properties["faultlab_replay"])[1:], "--fault-repeat=3")
    again.assert_outcomes(failed=1)
    again.stdout.fnmatch_lines(["FileNotFoundError: *", "  with the faults, 3 of 3 runs failed*"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("test_deadlock", "  rank 0 was paused *"),
        ("test_pytest_does_not_join", "*--fault-inject '{do: delay*"),
    ],
)
def test_races_that_show_as_a_long_wait_or_in_pytests_process(project, name, said):
    result = project.runpytest_subprocess(f"races.py::{name}", "--fault-flakes", "5min")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["flaky: *", said])


@pytest.mark.slow
def test_short_timeouts_make_no_test_flaky(project):
    result = project.runpytest_subprocess("races.py::test_short_timeouts", "--fault-flakes", "25s")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(
        ["faultlab: * s of 25 s left; *", "1 test: no flake found*", "coverage so far: *"]
    )


@pytest.mark.slow
def test_an_injected_fault_that_never_fires_fails_the_test(project):
    words = ("styles.py", "-k", "spawned or hand_built or skipped or odd_id", "--fault-repeat", "2")
    result = project.runpytest_subprocess(*words, "--fault-inject", "{do: hold, rank: 1, at: barrier}")
    result.assert_outcomes(passed=1, skipped=1, failed=2)
    result.stdout.fnmatch_lines(
        ["*never fired on rank 1: rank 1 never reached barrier*", "*started no ranks"]
    )


def properties_in(path):
    return {each.get("name"): each.get("value") for each in ElementTree.parse(path).iter("property")}


@pytest.mark.slow
def test_hash_seeds_and_a_taken_port_are_replayed(project):
    result = project.runpytest_subprocess(
        "kinds.py", "-k", "free_port or keeps or check_then", "--fault-take-port=1"
    )
    result.assert_outcomes(failed=3)
    result.stdout.fnmatch_lines(
        ["no port was taken*", "*address already in use*", "the port could not be taken*"]
    )
    # Python 3.11 gave strings another hash function, so the seeds are found here.
    orders = {
        subprocess.check_output([sys.executable, "-S", "-c", ORDER], env={"PYTHONHASHSEED": str(seed)}): seed
        for seed in range(12)
    }
    seeds = ",".join(map(str, orders.values()))
    result = project.runpytest_subprocess("kinds.py::test_order_of_a_set", f"--fault-hash-seeds={seeds}")
    result.stdout.fnmatch_lines(["AssertionError* at kinds.py:*"])


@pytest.mark.slow
def test_workers_that_are_ranks_are_paused_in_one_run(project):
    words = "kinds.py::test_workers_are_ranks", "--dist=each", "--tx=2*popen"
    result = project.runpytest_subprocess(*words, "--fault-inject={do: raise, rank: 1, at: barrier}")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["RuntimeError: *injected*"])


@pytest.mark.slow
def test_a_search_on_another_host_starts_from_a_record_and_all_its_state_comes_home(project, sshd, tmp_path):
    test, host = "races.py::test_one_of_many_files", tmp_path / "host"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IS_UNLUCKY", "1")
        project.runpytest_subprocess(test, "--fault-record").assert_outcomes(failed=1)
    shutil.copytree(project.path, host, ignore=shutil.ignore_patterns(".faultlab"))
    result = project.runpytest_subprocess(
        test, "--dist=load", *sshd.tx(host), "--fault-flakes=1h", "--junitxml=out.xml"
    )
    result.assert_outcomes(failed=1)
    shutil.rmtree(host)
    assert str(host) not in Path("out.xml").read_text()
    assert Path(properties_in("out.xml")["faultlab_report"]).is_file()
    (progress,) = Memory(project.path / ".faultlab").load().values()
    assert (progress.tried, progress.flaky.partition(":")[0]) == (set(), "FileNotFoundError")
    (schedule,) = (
        path for path in (project.path / ".faultlab" / EXAMPLES).glob("*/*") if b"hold" in path.read_bytes()
    )
    assert b"write:*/last" in schedule.read_bytes()


POOL = """
import multiprocessing, socket, pytest

def serve(ready, over):
    with socket.create_server(("127.0.0.1", {port})):
        ready.set()
        over.wait()

def pytest_sessionstart():
    global over, server
    ready, over = multiprocessing.Event(), multiprocessing.Event()
    server = multiprocessing.Process(target=serve, args=(ready, over))
    server.start()
    assert ready.wait(30)

def pytest_sessionfinish(session):
    over.set()
    server.join()
    server.close()
"""


@pytest.mark.slow
def test_what_a_conftest_starts_for_the_session_does_not_hold_the_port_of_each_run(pytester):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        pytester.makeconftest(POOL.format(port=probe.getsockname()[1]))
    pytester.makepyfile(test_it=PLAIN)
    result = pytester.runpytest_subprocess("--fault-flakes", "1h")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["1 test: started no ranks*", "--fault-flakes had nothing to act on*"])


@pytest.mark.slow
def test_tests_that_cannot_be_told_apart_by_their_changing_ids_run_as_always(pytester):
    pytester.makepyfile(
        test_it="import os, pytest\n"
        "@pytest.mark.parametrize('n', [os.getpid(), -os.getpid()])\ndef test_it(n): 1 / 0"
    )
    result = pytester.runpytest_subprocess("--fault-flakes", "1h")
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(["*ZeroDivisionError*", "2 tests: could not be searched", "*its id changes*"])


@pytest.mark.slow
def test_ctrl_c_reports_how_far_each_search_got(project):
    words = [
        sys.executable,
        "-m",
        "pytest",
        "-v",
        "styles.py",
        "-k",
        "test_spawned or skipped",
        "--fault-flakes=1h",
    ]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal) as process:
        seen = ""
        while "SKIPPED" not in seen:  # pytest ends that line only when the next test is reported
            letter = process.stdout.read(1)
            assert letter, seen
            seen += letter
        process.send_signal(signal.SIGINT)
        rest = process.stdout.read()
    assert process.returncode == 2
    assert "  styles.py::test_spawned: " in rest
