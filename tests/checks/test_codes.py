"""The codes that tell the findings of one check apart."""

import pytest

from tests.checks.judging import judged, only
from tests.history.builder import Story


@pytest.mark.parametrize(
    ("end", "expect", "code"),
    [
        (lambda story: story.exit(1, 3), {}, "exit-status"),
        (lambda story: story.exit(1, signal="SIGSEGV"), {}, "fatal-signal"),
        (lambda story: story.crash(1), {}, "uncaught-exception"),
        (lambda story: story.exit(1), {"ranks": {1: {"exit": 3}}}, "unexpected-ending"),
        (lambda story: story.exit(1), {"ranks": {1: {"output": "done"}}}, "missing-output"),
    ],
)
def test_each_kind_of_wrong_ending_has_its_code(end, expect, code):
    story = Story()
    end(story)
    assert only(judged(story, **expect), "outcome").code == code
