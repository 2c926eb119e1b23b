"""The sections of docs/findings.md are well-formed, and their examples expand to whole files.

tests/report/test_codes.py checks that the page and the source have the same codes.
"""

import re

import pytest

from faultlab import codes
from faultlab.audit.questions import QUESTIONS
from faultlab.codes.examples import MARK, expand
from faultlab.scenario.check_table import TABLE
from tests.support import ROOT

SOUND = {"job.py": "one\ntwo\nthree\nfour\n", "unused.py": "five\n"}


def test_each_heading_is_read_as_a_code_of_its_own():
    assert re.findall(r"^### (.*)", (ROOT / "docs/findings.md").read_text(), re.M) == list(codes.names())


def test_titles_are_short_distinct_clauses():
    titles = list(map(codes.title, codes.names()))
    assert [title for title in titles if not re.fullmatch(r"[a-z][^.]{9,58}", title)] == []
    assert len(set(titles)) == len(titles)


def test_a_code_with_no_section_is_its_own_title():
    assert codes.title("many-barriers") == "many barriers"


def test_each_section_names_its_severity_and_checks_or_questions_that_exist():
    known = {*QUESTIONS, *(check.name for check in TABLE)}
    for code in codes.names():
        facts = codes.explanation(code).paragraphs[-1]
        found = re.match(r"It is a (?:failure|warning) of the (.+?)(?:, and|, which|\.)", facts)
        assert found, code
        assert set(re.findall(r"`(.+?)`", found[1])) <= known, code


def test_each_code_that_a_program_can_cause_has_an_example_with_a_fix():
    examples = {code: codes.explanation(code).example() for code in codes.names()}
    assert [code for code, each in examples.items() if not (each and each.patch())] == ["success-after-abort"]


@pytest.mark.parametrize(
    ("hunks", "wrong", "fixed"),
    [
        (["-2\n+two"], "one 2 three four", "one two three four"),
        ([" one\n-1.5\n+3/2\n two"], "one 1.5 two three four", "one 3/2 two three four"),
        ([" one\n-2\n four"], "one 2 four", "one four"),
        (["-zero", "+three"], "zero one two four", "one two three four"),
    ],
    ids=["replaces a line", "adds lines", "replaces a span", "goes at the top"],
)
def test_where_a_hunk_goes(hunks, wrong, fixed):
    example = expand("$ run job.py\n" + "".join(f"@@ job.py\n{hunk}\n" for hunk in hunks), SOUND)
    assert (example.command, list(example.wrong)) == ("run job.py", ["job.py"])
    assert example.wrong["job.py"].split() == wrong.split()
    assert example.fixed["job.py"].split() == fixed.split()


def test_only_the_wrong_file_has_the_mark():
    example = expand(f"$ run job.py\n@@ job.py\n two{MARK}\n", SOUND)
    assert example.wrong["job.py"] == f"one\ntwo{MARK}\nthree\nfour\n"
    assert example.fixed["job.py"] == SOUND["job.py"]
