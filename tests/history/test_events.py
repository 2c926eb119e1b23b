"""The events that the model keeps are read back as they were written."""

import json

import pytest

from faultlab.history.reader import HISTORY_FILE, HistoryError, read
from faultlab.protocol import events
from faultlab.protocol.events import Census, Error, Site

SITE = Site("/project/train.py", 7)


def read_back(folder, *lines):
    """Return the only process of a launch that began at time 10, with these further lines."""
    start = [
        b'{"version":%d}\n' % events.HISTORY_VERSION,
        events.line(events.Launch, 10.0, {"launch": 1, "time_limit": 60}),
        events.line(
            events.Process, 10.5, {"p": 0, "role": "rank", "name": "rank 0", "pid": 9, "argv": ["a"]}
        ),
    ]
    (folder / HISTORY_FILE).write_bytes(b"".join([*start, *lines]))
    (process,) = read(folder).launches[0].processes
    return process


def test_an_error_keeps_its_cause_and_its_members(tmp_path):
    inner = Error("OSError", "full", ("builtins.OSError",), site=SITE, origin="injected")
    error = Error("ExceptionGroup", "two", cause=inner, members=(inner, inner), library=SITE, on_purpose=True)
    process = read_back(tmp_path, events.line(events.Uncaught, 11.0, {"p": 0, **vars(error)}))
    assert process.error == error
    assert str(process.error.members[1].site) == "train.py:7"


def test_a_census_is_stored_flat_and_times_count_from_the_launch(tmp_path):
    alive = Census(threads=("gloo",), sockets=2)
    line = events.line(events.Leaving, 12.0, {"p": 0, "how": "forced", "alive": alive})
    assert json.loads(line)["sockets"] == 2
    process = read_back(tmp_path, line)
    assert (process.leaving.alive, process.leaving.t) == (alive, 2.0)
    assert (process.started, process.argv, process.attempt) == (0.5, ("a",), 1)


def test_an_unknown_field_is_ignored_but_a_missing_one_is_damage(tmp_path):
    assert read_back(tmp_path, events.line(events.Exit, 11.0, {"p": 0, "code": 3, "new": 1})).exit.code == 3
    with pytest.raises(HistoryError, match="damaged"):
        read_back(tmp_path, events.line(events.Dump, 11.0, {"p": 0, "path": "dump"}))
