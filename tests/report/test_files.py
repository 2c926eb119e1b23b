import json
from collections import defaultdict
from html.parser import HTMLParser
from itertools import pairwise

import pytest

from faultlab.checks import judge
from faultlab.findings import Judgement
from faultlab.history.reader import read
from faultlab.protocol.events import HISTORY_VERSION
from faultlab.report.html.page import write_files, write_whole
from faultlab.report.terminal.run_report import describe
from tests.history.builder import Story
from tests.report import runs


class Parsed(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def traced(run, folder):
    """The trace's events by the name of their lane."""
    write_files(*run, folder)
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    lanes = {name: [] for name in [*names.values(), None]}
    for event in events:
        if event["ph"] != "M":
            lanes[names.get(event.get("pid"))].append(event)
    return lanes


def of_kind(events, kind):
    return [(e["name"], round(e.get("dur", 0) / 1e6, 1)) for e in events if e["cat"] == kind]


def test_the_trace_holds_waits_faults_deadlines_and_findings(tmp_path):
    lanes = traced(runs.kill(), tmp_path)
    assert of_kind(lanes["rank 1"], "fault") == [("killed before all_reduce #3 (injected)", 0)]
    assert of_kind(lanes["rank 3"], "raised") == [("all_reduce", 2.0)]
    assert of_kind(lanes["rank 3"], "deadline") == [("unblocked_within 1 s", 0), ("timeout 2 s", 0)]
    assert of_kind(lanes["rank 0"], "deadline") == []
    assert lanes[None][0]["name"].startswith("long-wait: rank 3 stayed blocked")


def test_every_attempt_and_helper_has_a_lane_and_launches_follow_one_another(tmp_path):
    lanes = traced(runs.eventful(), tmp_path)
    first = ["lighthouse", "launcher 0", "rank 0", "rank 1", "rank 2", "rank 2 (attempt 2)", "faultlab"]
    assert [*lanes] == [
        *(f"launch 1: {name}" for name in first),
        "launch 2: rank 0",
        "launch 2: rank 1",
        None,
    ]
    assert min(event["ts"] for event in lanes["launch 2: rank 0"]) > 6e6


def test_states_that_last_are_spans(tmp_path):
    lanes = traced(runs.eventful(), tmp_path)
    assert of_kind(lanes["launch 1: rank 0"], "link") == [("partitioned → ranks 1, 2", 1.0)]
    assert of_kind(lanes["launch 1: rank 0"], "deadline") == [("abort_within 1 s", 0)]
    assert of_kind(lanes["launch 1: rank 1"], "deadline") == [("within 2.5 s", 0)]
    assert ("frozen for 2 s", 2.0) in of_kind(lanes["launch 1: rank 1"], "fault")
    assert of_kind(lanes["launch 1: faultlab"], "starved") == [("machine overloaded", 2.0)]


def test_a_wait_that_never_returns_lasts_until_its_process_ends(tmp_path):
    assert of_kind(traced(runs.hang(), tmp_path)["rank 0"], "pending") == [("barrier", 0.5)]


def test_spans_of_one_track_never_overlap(tmp_path):
    story = Story(1, init=False)
    calls = [story.call(0, "all_reduce") for _ in range(5)]
    story.sleep(1)
    story.finish(*[story.wait(call) for call in calls])
    tracks = defaultdict(list)
    for event in traced((runs.scenario(), story.history(), Judgement("pass")), tmp_path)["rank 0"]:
        if event["ph"] == "X":
            tracks[event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    assert (len(tracks), sum(map(len, tracks.values()))) == (5, 10)
    assert all(one[1] <= other[0] for spans in tracks.values() for one, other in pairwise(spans))


def test_hostile_text_adds_no_element(tmp_path):
    page = Parsed(write_files(*runs.hostile(), tmp_path))
    assert page.tags.count("script") == 2
    assert "img" not in page.tags
    assert page.text.count(runs.MARKUP + r" \x1b\x00\x9b\u202e\udcff") >= 8
    assert page.text.replace("\n", "").isprintable()
    assert json.dumps(traced(runs.hostile(), tmp_path), ensure_ascii=False).isprintable()


def test_endless_output_makes_no_endless_page(tmp_path):
    story = Story(2)
    story.output(0, "x" * 5_000_000 + "the end")
    page = write_files(runs.scenario(), story.history(), Judgement("pass"), tmp_path)
    assert page.stat().st_size < 200_000
    assert "the end" in page.read_text()


def test_a_history_cut_anywhere_renders_and_says_so(tmp_path):
    story = Story(2)
    story.fail(story.block(0, "all_reduce"))
    story.events[1]["files"] = "rank0"
    (tmp_path / "rank0.stdout").write_bytes(b"caf\xe9 ok")
    lines = [json.dumps(event) + "\n" for event in [{"version": HISTORY_VERSION}, *story.events]]
    for whole in range(1, len(lines)):
        (tmp_path / "history.jsonl").write_text("".join(lines[:whole]) + lines[whole][:9])
        history = read(tmp_path)
        run = runs.scenario(), history, judge(runs.scenario(), history)
        page = Parsed(write_files(*run, tmp_path))
        assert "cut off" in page.text
        assert describe(*run, tmp_path).plain.count("cut off") == 1
    assert "caf\ufffd ok" in page.text


def test_a_scenario_whose_fault_was_edited_out_renders_and_says_so(tmp_path):
    history = runs.kill()[1]
    run = runs.scenario(), history, judge(runs.scenario(), history)
    assert "a fault that this scenario lacks" in Parsed(write_files(*run, tmp_path)).text
    assert "died of SIGKILL" in describe(*run, None).plain


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing_else(tmp_path):
    path = tmp_path / "report.html"
    write_whole(path, "old")
    with pytest.raises(UnicodeEncodeError):
        write_whole(path, "new \udcff")
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]
