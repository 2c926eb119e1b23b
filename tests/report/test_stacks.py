import subprocess
import sys

from faultlab.history.model import Process
from faultlab.rank.triggers import Triggers
from faultlab.report.excerpts import merged_stacks
from tests.report.runs import stack

SITE = "/venv/lib/python3.11/site-packages"
LIB = "/usr/lib/python3.11"
START_UP = [
    ("<frozen runpy>", 88, "_run_code"),
    (f"{SITE}/faultlab/rank/startup/main.py", 40, "run"),
    (f"{SITE}/multiprocess/process.py", 314, "_bootstrap"),
    ("<string>", 1, "<module>"),
]
AGENT = stack(
    (f"{SITE}/faultlab/rank/control_thread.py", 9, "serve"), (f"{LIB}/threading.py", 9, "run"), thread="0x2"
)
BLOCKED = stack(
    (f"{SITE}/faultlab/c10d/waits.py", 20, "wait"),
    (f"{SITE}/torch/distributed/distributed_c10d.py", 3000, "all_reduce"),
    (f"{SITE}/torch/distributed/c10d_logger.py", 83, "wrapper"),
    ("/project/train.py", 31, "step"),
    *START_UP,
)
PY_SPY = """Process 71: python train.py
Python v3.11.7 (/usr/bin/python3.11)

Thread 72 (idle): "agent"
    Agent.serve (faultlab/rank/control_thread.py:9)
    Thread.run (threading.py:982)
Thread 71 (idle): "MainThread"
    all_reduce (torch/distributed/distributed_c10d.py:3000)
    Trainer.step (train.py:31)
    _run_code (<frozen runpy>:88)
"""


def merged(*dumps):
    processes = [
        Process(id=n, role="rank", name=f"rank {n}", pid=n, rank=n, stacks=dump)
        for n, dump in enumerate(dumps)
    ]
    return [
        ([process.rank for process in found.processes], found.main, [line.text for line in found.lines])
        for found in merged_stacks(processes)
    ]


def test_equal_stacks_merge_whoever_dumped_them():
    sleeping = stack(("/project/train.py", 20, "load"), *START_UP)
    assert merged(AGENT + BLOCKED, AGENT + sleeping, PY_SPY) == [
        ([0, 2], True, ["(torch: all_reduce)", "train.py:31 in step"]),
        ([1], True, ["train.py:20 in load"]),
    ]


def test_a_rank_that_a_fault_holds_is_told_from_those_that_wait_for_it():
    held = BLOCKED.replace("in wait", f"in {Triggers._fire.__name__}")
    assert merged(BLOCKED, held)[1][2][0] == "(held by a fault, in torch: all_reduce)"


def test_a_tap_that_only_passes_a_call_on_is_left_out():
    waiting = stack(
        (f"{SITE}/faultlab/observe/tap.py", 30, "tap"), ("/project/train.py", 9, "load"), *START_UP
    )
    assert merged(waiting) == [([0], True, ["train.py:9 in load"])]


def test_a_main_thread_is_kept_without_a_frame_of_the_program():
    joining = stack((f"{LIB}/threading.py", 1590, "_shutdown"), START_UP[1])
    assert merged(AGENT + joining) == [([0], True, ["threading.py:1590 in _shutdown", "(faultlab)"])]


def test_a_thread_of_the_standard_library_alone_is_the_programs():
    timer = stack((f"{LIB}/threading.py", 331, "wait"), thread="0x3")
    assert merged(timer + BLOCKED)[1] == ([0], False, ["threading.py:331 in wait"])


def test_a_project_in_a_folder_named_like_a_library_is_not_folded():
    assert merged(stack(("/src/torch/train.py", 2, "main")))[0][2] == ["train.py:2 in main"]


def test_only_the_latest_dump_counts():
    assert merged(stack(("/a.py", 1, "old")) + stack(("/a.py", 2, "new"))) == [([0], True, ["a.py:2 in new"])]


def test_other_text_gives_no_stack():
    assert merged("", "Error: Permission denied", "Thread 0x1 (most recent call first):\n  File") == []


def test_this_pythons_faulthandler_is_understood(tmp_path):
    script = tmp_path / "program.py"
    script.write_text(
        "import faulthandler, threading\n"
        "def side(): ready.set(); threading.Event().wait()\n"
        "ready = threading.Event()\n"
        "threading.Thread(target=side, daemon=True).start(); ready.wait()\n"
        "faulthandler.dump_traceback()\n"
    )
    dump = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60).stderr
    main, side = merged(dump)
    assert main == ([0], True, ["program.py:5 in <module>"])
    assert side[2][-1] == "program.py:2 in side"
