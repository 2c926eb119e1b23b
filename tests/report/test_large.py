import json
import re

import pytest

from faultlab.checks import judge
from faultlab.report.html import lanes
from faultlab.report.html.page import write_files
from faultlab.scenario import Fault
from tests.history.builder import TIMED_OUT, Story
from tests.report import runs
from tests.report.test_files import Parsed, traced


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(lanes, "MOST_CALLS", 200)
    monkeypatch.setattr("faultlab.report.html.lanes._MOST_OF_A_KIND", 40)
    monkeypatch.setattr("faultlab.report.moments._MOST_OF_A_KIND", 40)


def loop(story, steps):
    for _ in range(steps):
        story.sleep(0.001)
        story.collective()


def judged(story, *faults, **expect):
    scenario, history = runs.scenario(*faults, ranks=2, expect=expect), story.history()
    return scenario, history, judge(scenario, history)


def nths(events, name="all_reduce"):
    return {event["args"]["nth"] for event in events if event["name"] == name}


def test_calls_around_faults_failures_and_findings_are_kept_and_the_rest_are_counted(tmp_path):
    story = Story()
    helper = story.process("service", "helper")
    loop(story, 300)
    story.go_on(0, story.fault(0, 1, at="step"))
    loop(story, 300)
    late = story.block(0, "all_reduce")
    story.sleep(2)
    story.finish(late, story.block(1, "all_reduce"))
    loop(story, 150)
    story.call(helper, "point:quiet")
    loop(story, 150)
    story.finish(story.block(1, "store.get", keys=["k"]), error=TIMED_OUT)
    loop(story, 300)
    run = judged(story, Fault(do="delay", rank=1, at="step", duration=0.001), unblocked_within=1)
    assert [finding.check for finding in run[2].findings] == ["unblock"]
    lanes = traced(run, tmp_path)
    for name in ("rank 0", "rank 1"):
        assert {1, *range(296, 305), *range(597, 605), 1201} <= nths(lanes[name])
        assert not {150, 450, 1100} & nths(lanes[name])
    assert {*range(898, 905)} <= nths(lanes["rank 1"])
    assert nths(lanes["helper"], "point:quiet") == {1}
    spans = [event for events in lanes.values() for event in events if event["ph"] == "X"]
    drawn = [span for span in spans if "nth" in span["args"]]
    gaps = [re.fullmatch(r"(\d+) calls not shown", s["name"]) for s in spans if s["cat"] == "omitted"]
    left_out, calls = sum(int(gap[1]) for gap in gaps), len(run[1].launches[0].calls)
    assert 180 <= len(drawn) == calls - left_out <= 200
    said = f"{left_out:,} of {calls:,} calls are left out"
    assert any(said in event["name"] for event in lanes[None])
    page = Parsed(tmp_path / "report.html").text
    assert said in page
    assert json.JSONDecoder().raw_decode(page.partition('"focuses":')[2])[0][0]["spans"]


def test_a_run_within_the_limit_is_drawn_whole(tmp_path):
    story = Story()
    loop(story, 99)
    lanes = traced(judged(story), tmp_path)
    assert nths(lanes["rank 0"]) == {*range(1, 100)}
    assert not lanes[None]
    assert "left out" not in Parsed(tmp_path / "report.html").text


def test_repeated_faults_and_failures_are_bounded_and_hide_no_other_fault(tmp_path):
    def run_of(repeats):
        story = Story()
        for step in range(repeats):
            story.go_on(0, story.fault(0, 1, at="step"))
            story.finish(story.block(0, "store.get", keys=["k"], timeout=1e-7), error=TIMED_OUT)
            if step == repeats // 2:
                story.go_on(1, story.fault(1, 1, at="point:once"))
        delays = [Fault(do="delay", rank=1, at=at, duration=s) for at, s in (("step", 1), ("point:once", 2))]
        return judged(story, *delays)

    sizes = []
    for repeats in (300, 900):
        run = run_of(repeats)
        page = write_files(*run, tmp_path)
        trace = (tmp_path / "trace.json").read_text()
        assert "delayed for 2 s before point:once #1" in trace
        assert f"before step #{repeats} " in trace
        assert "repeated events" in trace
        assert "repeated events" in page.read_text()
        sizes.append(len(trace) + page.stat().st_size)
    assert sizes[1] < 1.1 * sizes[0]
