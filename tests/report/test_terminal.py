import io
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from faultlab.checks import judge
from faultlab.findings import Judgement, Untested
from faultlab.report.terminal.run_report import describe, timeline
from faultlab.scenario import Fault
from tests.history.builder import CLOSED, Story
from tests.report import runs
from tests.report.runs import failed, scenario


def text(run, folder=None, **options):
    return describe(*run, folder, **options).plain


def crashed(story):
    history = story.history()
    processes = [process for process in history.launches[0].ranks if process.exit.code != 0]
    report = text((scenario(), history, Judgement("fail", (failed("outcome", "it crashed", processes),))))
    return without_pointer(report)


def without_pointer(report):
    return report.partition("\n\n  For more about")[0]


def test_cause_then_affected_ranks_then_what_to_type():
    assert text(runs.kill(), Path("runs/0007")).split("\n") == [
        "FAILED peer-dies: rank 3 stayed blocked 2.00 s after rank 1 was killed (allowed: 1 s)",
        "",
        "error[long-wait]: a rank stays blocked for too long",
        "   = rank 3 stayed blocked 2.00 s after rank 1 was killed (allowed: 1 s)",
        "   = It exchanges no data with rank 1 here.",
        "   = check: unblock",
        "   = help: Destroy the group when a collective raises.",
        "   = replay: faultlab run runs/0007/scenario.yaml",
        "",
        "  +0.000  rank 1      killed before all_reduce #3 (injected)   train.py:31",
        "  +0.007  ranks 0, 2  all_reduce #3 raised: connection closed  train.py:31",
        "  +2.004  rank 3      all_reduce #3 raised: timed out          train.py:31",
        "  +2.004  rank 3      exited 1 with RuntimeError               train.py:31",
        "  +2.004  ranks 0, 2  exited 0",
        "",
        "  For more about this code, run `faultlab explain long-wait`.",
    ]


def test_64_ranks_fit_one_screen():
    for run in (runs.kill(64), runs.hang(64)):
        assert "ranks 0, 2-6" in text(run)
        assert text(run).count("\n") < 24


def test_ranks_that_all_differ_are_cut_short():
    story = Story(64)
    for rank in range(64):
        story.crash(rank, "KeyError", f"shard {rank}", line=rank)
    report = crashed(story)
    assert report.count("Traceback") == 3
    assert "(traceback of ranks 3-63 left out)" in report
    assert "(52 more lines left out)" in report
    assert report.count("\n") < 40


def test_a_repeating_fault_leaves_room_for_its_result():
    story = Story(2)
    for _ in range(100):
        story.fault(0, 0, at="step")
    story.crash(1)
    plan = scenario(Fault(do="delay", rank=0, at="step", duration=0.1, times="always"))
    rows = timeline(plan, story.history(), Judgement("pass")).plain
    assert "delayed for 100 ms before step #100" in rows
    assert "exited 1 with RuntimeError" in rows


def test_a_hang_shows_the_timeout_and_the_culprits_stack_first():
    report = text(runs.hang())
    assert "ranks 0, 2-7  blocked in barrier #1 (timeout 30 min)" in report
    assert (
        report.index("stack of rank 1") < report.index("train.py:20") < report.index("stack of ranks 0, 2-7")
    )


def test_a_shared_traceback_is_shown_once_though_stderr_repeats_it():
    story = Story(4, init=False)
    for rank in range(4):
        story.crash(rank, "ModuleNotFoundError", "No module named 'yaml'")
        printed = "".join(f"[rank{rank}]: {line}\n" for line in story.events[-3]["traceback"].split("\n"))
        story.output(rank, "loading 10%\rloading 90%\n", printed)
    history = story.history()
    report = text((scenario(ranks=4), history, judge(scenario(ranks=4), history)))
    assert report.partition("traceback of")[2].count("No module named 'yaml'") == 1
    assert "traceback of ranks 0-3:" in report
    assert without_pointer(report).endswith("output of ranks 0-3:\n    loading 90%")


def test_the_last_words_of_a_native_crash_are_shown_once():
    story = Story(1)
    story.output(0, "step 7\n", "terminate called\n")
    story.exit(0, signal="SIGABRT")
    history = story.history()
    report = text((scenario(ranks=1), history, judge(scenario(ranks=1), history)))
    assert (report.count("terminate called"), report.count("step 7")) == (1, 1)


def test_tracebacks_that_differ_in_a_port_are_one():
    story = Story(2)
    for rank in range(2):
        story.fail(story.block(rank, "all_reduce"), error=CLOSED + str(rank))
    assert crashed(story).count("Traceback") == 1


def test_a_bug_is_shown_without_the_errors_that_it_caused():
    story = Story(2)
    story.crash(0, "NameError", "x")
    story.fail(story.block(1, "all_reduce"))
    assert "traceback of rank 0:" in crashed(story)
    assert "traceback of rank 1" not in crashed(story)


def test_an_assertions_diff_is_whole():
    diff = [f"- item {n} " + "x" * 400 for n in range(200)]
    story = Story(1)
    story.crash(0, "AssertionError", "\n".join(["assert a == b", *diff]))
    report = crashed(story)
    assert all(line in report for line in diff)


def test_frames_that_only_start_the_program_are_left_out():
    frames = '  File "<frozen runpy>", line 1, in _run\n    exec(code)\n  File "/p/train.py", line 2, in f\n'
    story = Story(1)
    story.emit(
        "uncaught", 0, type="E", message="", traceback=f"Traceback (most recent call last):\n{frames}E"
    )
    story.exit(0, 1)
    assert 'last):\n      File "/p/train.py", line 2, in f\n    E' in crashed(story)


def test_consequences_are_marked():
    plan, history, judgement = runs.kill()
    later = failed("outcome", "rank 3 exited 1", consequence=True)
    report = text((plan, history, replace(judgement, findings=(*judgement.findings, later))))
    assert "error[outcome]: outcome (a consequence)\n   = rank 3 exited 1" in report
    assert report.count("a consequence") == 1


def test_a_mismatch_shows_what_each_side_passed():
    story = Story(3)
    story.finish(
        *[story.block(rank, "all_reduce", dtype="int32" if rank else "float32") for rank in range(3)]
    )
    history = story.history()
    calls = tuple(history.launches[0].calls[-3:])
    findings = failed("mismatch", "dtypes differ", calls=calls), failed("values", "sums differ", calls=calls)
    report = text((scenario(), history, Judgement("fail", findings)))
    assert "rank 0      called all_reduce #1 float32[4]" in report
    assert "ranks 1, 2  called all_reduce #1 int32[4]" in report


def test_an_invalid_run_says_why_and_shows_the_launchers_last_words():
    story = Story(0)
    launcher = story.launcher()
    story.output(launcher, stderr="noise\n" * 1000 + "no such option\n")
    story.exit(launcher, 2)
    report = text(
        (
            scenario(),
            story.history(),
            Judgement("invalid", untested=(Untested("a", "no rank ran"), Untested("b", "nothing fired"))),
        )
    )
    assert report.startswith("INVALID demo: no rank ran\n")
    assert "also: nothing fired" in report
    assert "proves nothing" in report
    assert report.endswith("output of launcher 0:\n" + "    noise\n" * 7 + "    no such option")


def test_a_failed_run_still_says_that_its_history_is_cut_off():
    plan, history, _ = runs.kill()
    history.cut_off = True
    report = text((plan, history, judge(plan, history)))
    assert report.startswith("FAILED")
    assert "also: the history is cut off" in report


def test_the_timeline_of_a_passing_run_has_every_launch():
    rows = " ".join(timeline(*runs.eventful()).plain.split())
    assert rows.startswith("launch 1 +0.000 rank 0 partitioned for 1 s before step #1 (injected)")
    assert "rank 0 aborted a group through torch train.py:12" in rows
    assert "rank 2 got SIGTERM from launcher 0" in rows
    assert "rank 2 (attempt 2) started" in rows
    assert rows.endswith("launch 2 +0.000 ranks 0, 1 exited 0")


def test_the_replay_line_survives_a_shell(tmp_path):
    folder = tmp_path / "it's $HOME; [b]"

    def replay(folder, **options):
        return text(runs.kill(), folder, **options).partition("= replay: ")[2].partition("\n")[0]

    assert shlex.split(replay(folder)) == ["faultlab", "run", str(folder / "scenario.yaml")]
    assert replay(Path("-x")) == "faultlab run ./-x/scenario.yaml"
    assert replay(folder, replay="pytest -k it") == "pytest -k it"


def test_the_page_is_named_only_if_it_exists(tmp_path):
    assert "report:" not in text(runs.kill(), tmp_path)
    (tmp_path / "report.html").touch()
    assert f"report: {tmp_path}/report.html" in text(runs.kill(), tmp_path)


def test_hostile_text_stays_text():
    report = describe(*runs.hostile(), Path(runs.HOSTILE.replace("\0", "")))
    assert report.plain.replace("\n", "").isprintable()
    console = Console(file=io.StringIO(), width=1000)
    console.print(report)
    assert console.file.getvalue().count(runs.MARKUP + r" \x1b\x00\x9b\u202e\udcff") >= 8


def test_the_terminal_report_does_not_load_jinja2():
    code = "import sys, faultlab.report.terminal.run_report; sys.exit('jinja2' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
