import json
from xml.etree import ElementTree

import pytest

from faultlab.report.text import gist, one_line, printable, printable_json
from tests.history.builder import CLOSED, RESET, TIMED_OUT


def test_every_character_can_be_printed_and_put_in_xml():
    text = printable("".join(map(chr, range(0x10000))))
    element = ElementTree.Element("failure")
    element.text = text
    assert ElementTree.fromstring(ElementTree.tostring(element, encoding="utf-8")).text == text
    assert printable(text) == text


def test_controls_become_escapes_and_the_rest_stays():
    assert printable("é→\x1b\r\x00\udcff\r\n\tx") == "é→\\x1b\\r\\x00\\udcff\n    x"


def test_ansi_sequences_are_dropped():
    link = "\x1b]8;;https://example.org\x1b\\link\x1b]8;;\x07"
    assert printable(f"\x1b[1;31mred\x1b(B\x1b[m \x1b[2K{link}") == "red link"
    assert printable("\x1b\x1b[0m[31m") == "\\x1b[31m"


@pytest.mark.parametrize(
    "text", ["::error::x", "a\n \t\u00a0::stop-commands::x", "\x1b[0m::add-mask::x", "a ###[error]x"]
)
def test_no_text_is_a_workflow_command(text):
    lines = printable(text).split("\n")
    assert not any(line.lstrip().startswith("::") or "##[" in line for line in lines)
    assert "x" in lines[-1]


def test_what_only_resembles_a_workflow_command_stays():
    assert printable(text := "test.py::test_it\n  ::: train.py:3\n::1 ## [a]") == text


def test_json_keeps_its_meaning_without_a_workflow_command():
    line = printable_json(json.dumps(value := {"message": "###[error]x"}))
    assert (json.loads(line), "##[" in line) == (value, False)


def test_one_line_is_one_and_bounded():
    assert one_line("a\nb") == "a\\nb"
    assert one_line("x" * 50, 5) == "xxxx…"


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (CLOSED, "connection closed"),
        (RESET, "connection closed"),
        (TIMED_OUT, "timed out"),
        ("[/gloo/pair.cc:1] something new\nframe #0", "something new"),
    ],
)
def test_gist(message, words):
    assert gist(message) == words
