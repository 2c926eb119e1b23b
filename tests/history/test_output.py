import pytest

from faultlab.history import output
from faultlab.history.output import Output


def test_the_last_match_is_from_stdout_or_else_from_stderr():
    streams = Output("loss=1\nloss=2\n", "loss=3\nlr=4\n")
    assert streams.last_match(r"^loss=(\d)$")[1] == "2"
    assert streams.last_match(r"lr=(\d)")[1] == "4"
    assert streams.last_match("absent") is None


@pytest.mark.parametrize("lines_after", range(0, 120, 7))
def test_a_match_is_whole_wherever_the_windows_fall(tmp_path, monkeypatch, lines_after):
    monkeypatch.setattr(output, "_WINDOW_BYTES", 128)
    monkeypatch.setattr(output, "_OVERLAP_BYTES", 24)
    path = tmp_path / "stdout"
    path.write_text("step=1\n" + "noise\n" * 50 + "step=123456\n" + "noise\n" * lines_after)
    assert Output(path).last_match(r"step=(\d+)")[1] == "123456"


def test_tails_say_what_they_left_out():
    assert Output("abcdef", "ab").tails(4) == ("[2 earlier bytes left out]\ncdef", "ab")


def test_missing_files_and_invalid_utf8_are_read(tmp_path):
    (tmp_path / "stdout").write_bytes(b"\xff ok")
    assert Output(tmp_path / "stdout", tmp_path / "absent").tails() == ("\ufffd ok", "")
