import json
import random

import pytest

from benchmarks import rendering
from faultlab.history import reader
from faultlab.history.assemble import CallIndex
from faultlab.history.reader import BASELINE_FOLDER, HISTORY_FILE, HistoryError, read
from faultlab.protocol.events import HISTORY_VERSION
from tests.history.builder import Story
from tests.history.long_run import write_long_run


def stored(folder, *stories, version=HISTORY_VERSION):
    for story in stories:
        story.end()
    lines = [{"version": version}, *(event for story in stories for event in story.events)]
    folder.mkdir(exist_ok=True)
    (folder / HISTORY_FILE).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder / HISTORY_FILE


def test_launches_and_baselines_are_read(tmp_path):
    first = Story(3)
    first.collective()
    stored(tmp_path, first, Story(number=2))
    stored(tmp_path / BASELINE_FOLDER.format(1), Story(4))
    history = read(tmp_path)
    assert [(one.number, len(one.ranks), one.finished) for one in history.launches] == [
        (1, 3, True),
        (2, 2, True),
    ]
    assert [(wait.op, wait.ended) for wait in history.launches[0].waits[3:]] == [
        ("all_reduce", "completed")
    ] * 3
    assert [len(baseline.launches[0].ranks) for baseline in history.baselines] == [4]
    assert not history.cut_off


def test_a_history_cut_in_mid_line_keeps_what_came_before(tmp_path):
    path = stored(tmp_path, Story())
    path.write_bytes(path.read_bytes()[:-5])
    history = read(tmp_path)
    assert history.cut_off
    assert not history.launches[0].finished
    assert [process.exit.code for process in history.launches[0].ranks] == [0, 0]


def test_what_a_program_does_after_it_was_given_up_on_is_dropped(tmp_path):
    story = Story()
    wait = story.block(0, "barrier")
    story.stuck()
    story.finish(wait, ended="aborted")
    stored(tmp_path, story)
    assert read(tmp_path).launches[0].waits[-1].ended == "pending"


def test_a_newer_version_is_refused(tmp_path):
    stored(tmp_path, Story(), version=HISTORY_VERSION + 1)
    with pytest.raises(HistoryError, match="upgrade faultlab"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (None, "give the folder of one run"),
        ("", "not a faultlab history"),
        ('{"version": 1}\n[]\n', "damaged"),
    ],
)
def test_what_is_no_history_is_refused_with_its_path(tmp_path, text, said):
    if text is not None:
        (tmp_path / HISTORY_FILE).write_text(text)
    with pytest.raises(HistoryError, match=f"{HISTORY_FILE}.*{said}"):
        read(tmp_path)


def test_a_stored_run_cannot_point_outside_its_folder(tmp_path):
    (tmp_path / "other.stdout").write_text("not this run's")
    story = Story(0)
    story.process("rank", "rank 0", rank=0, files="../other")
    stored(tmp_path / "run", story)
    assert read(tmp_path / "run").launches[0].ranks[0].output.tails() == ("", "")


def described(launch):
    calls = [
        (call.process.id, call.op, call.nth, call.t, call.done, len(call.waits)) for call in launch.calls
    ]
    return calls, [(wait.process.id, wait.start, wait.end) for wait in launch.waits], launch.end


@pytest.mark.parametrize("block_bytes", [1, 700, 1 << 20])
@pytest.mark.parametrize("kept_bytes", [0, 5000])
def test_reading_in_blocks_equals_sorting_all_events(tmp_path, monkeypatch, block_bytes, kept_bytes):
    monkeypatch.setattr(reader, "_BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(reader, "_KEPT_BYTES", kept_bytes)
    stories, shuffle = [Story(3), Story(number=2)], random.Random(1)
    for story in stories:
        start = len(story.events)
        for _ in range(40):
            story.collective()
        for event in story.events:
            event["t"] = round(event["t"], 5)  # so that many are of the same moment
        queues = [[e for e in story.events[start:] if e["p"] == p] for p in story.world]
        del story.events[start:]
        while any(queues):
            queue, count = shuffle.choice(queues), shuffle.randrange(60)
            story.events += queue[:count]
            del queue[:count]
        story.sleep(1)
    stored(tmp_path, *stories)
    assert [*map(described, read(tmp_path).launches)] == [described(story.launch()) for story in stories]


def test_nothing_after_a_damaged_line_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_BLOCK_BYTES", 500)
    path = stored(tmp_path, Story(), Story(number=2))
    path.write_text(path.read_text().replace('{"e": "leaving"', "{", 1))
    history = read(tmp_path)
    assert history.cut_off
    assert [(len(launch.calls), launch.finished) for launch in history.launches] == [(2, False)]


def test_a_call_is_found_whatever_the_order_of_the_numbers():
    index = CallIndex()
    for n in (5, 9, 2, 7):
        index[0, n] = f"call {n}"
    assert [index.get((0, n)) for n in (1, 2, 5, 6, 7, 9, 10)] == [
        *(None, "call 2", "call 5", None, "call 7", "call 9", None)
    ]
    assert index.get((1, 5)) is None


@pytest.mark.parametrize("blocks", [False, True])
def test_a_baseline_keeps_the_count_of_its_calls_but_not_each_call(tmp_path, blocks):
    (baseline := tmp_path / BASELINE_FOLDER.format(1)).mkdir()
    for folder in (tmp_path, baseline):
        write_long_run(folder, 50, blocks=blocks)
    history = read(tmp_path)
    whole, counted = history.launches[0], history.baselines[0].launches[0]
    assert [call.op for call in counted.ranks[1].calls] == [call.op for call in whole.ranks[1].calls]
    assert counted.ranks[1].values == {"loss": 0.5}
    assert (len(set(whole.calls)), len(counted.calls), len(counted.waits)) == (102, 4, 4)


def test_the_rendering_benchmark_writes_a_history_that_can_be_read(tmp_path):
    (tmp_path / HISTORY_FILE).write_bytes(b"".join(rendering.recorded(rendering.story_of(100))))
    (launch,) = read(tmp_path).launches
    assert (len(launch.ranks), launch.finished) == (rendering.RANKS, True)


@pytest.mark.parametrize(("restarts", "second"), [(False, 1), (True, 3)])
def test_a_job_reaches_its_stop_once_in_each_attempt(tmp_path, restarts, second):
    story = Story()
    story.sleep(1)
    story.emit("stop_reached")
    story.sleep(1)
    if restarts:
        story.rank(0, 2, attempt=2)
    story.sleep(1)
    story.emit("stop_reached")
    stored(tmp_path, story)
    assert round(read(tmp_path).launches[0].stop_reached) == second
