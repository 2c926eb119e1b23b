import contextlib

import pytest

from faultlab.rank.recording import recorder


@pytest.mark.parametrize("raises", [False, True])
def test_no_line_is_lost_to_a_signal_handler_while_the_window_moves(tmp_path, monkeypatch, raises):
    events, written = recorder.Spool(str(tmp_path / "spool"), pytest.fail), []

    def write(word):
        events.write(line := word * 5000 + b"%d\n" % len(written))
        written.append(line.strip())

    def map_and_handle(*args, real=recorder.map_file):
        monkeypatch.undo()
        real(*args)
        write(b"handler")
        if raises:
            raise KeyboardInterrupt

    for _ in range(20):
        monkeypatch.setattr(recorder, "map_file", map_and_handle)
        with contextlib.suppress(KeyboardInterrupt):
            write(b"program")
    assert any(line.startswith(b"handler") for line in written)
    assert (tmp_path / "spool").read_bytes().partition(b"\0")[0].split() == written
