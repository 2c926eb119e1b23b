from xml.etree import ElementTree

import pytest

from faultlab.report.text import gist, one_line, printable
from tests.history.builder import CLOSED, RESET, TIMED_OUT


def test_every_character_can_be_printed_and_put_in_xml():
    text = printable("".join(map(chr, range(0x10000))))
    element = ElementTree.Element("failure")
    element.text = text
    assert ElementTree.fromstring(ElementTree.tostring(element, encoding="utf-8")).text == text
    assert printable(text) == text


def test_controls_become_escapes_and_the_rest_stays():
    assert printable("é→\x1b[0m\r\x00\udcff\r\n\tx") == "é→\\x1b[0m\\r\\x00\\udcff\n    x"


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
