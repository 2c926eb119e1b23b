import json

import pytest

from faultlab.history.reader import BASELINE_FOLDER, HISTORY_FILE, HistoryError, read
from faultlab.protocol.events import HISTORY_VERSION
from tests.history.builder import Story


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
