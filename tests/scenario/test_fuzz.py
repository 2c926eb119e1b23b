"""The loader gives scenarios or located problems, never a traceback."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from faultlab.scenario import ScenarioError, dump, load

_SAMPLE = (Path(__file__).parent.parent / "stored" / "1" / "everything.yaml").read_text()
_ENTRIES = re.split(r"\n(?=\w)", _SAMPLE)[1:]
_TOKEN = r"([\w.]+|'[^']*')"
_NOISE = st.sampled_from(
    [
        *"[]{}:,-?'\"\t\n#!|>%@`~\\\0",
        *[
            "",
            "[]",
            "{}",
            "[[]]",
            "[~]",
            "{a: b}",
            "''",
            "-1",
            "1e999",
            ".nan",
            "9" * 5000,
            "&a ",
            "*a",
            "<<",
        ],
        *[
            "${",
            "'${unused}'",
            "'${here}'",
            "'${rank}'",
            "\n---\n",
            "%YAML 1.1\n---\n",
            "!!set ",
            '"\\ud800"',
        ],
        *sorted(set(re.findall(_TOKEN, _SAMPLE))),
    ]
) | st.text(max_size=3)


@st.composite
def _damaged(draw):
    entries = draw(st.lists(st.sampled_from(_ENTRIES), min_size=1, max_size=4, unique=True))
    tokens = re.split(_TOKEN, "\n".join(entries))
    for _ in range(draw(st.integers(1, 3))):
        tokens[draw(st.integers(0, len(tokens) - 1))] = draw(_NOISE)
    return "".join(tokens).encode()


@pytest.mark.parametrize("examples", [200, pytest.param(2000, marks=pytest.mark.slow)])
def test_scenarios_or_located_problems(write, examples):
    @settings(derandomize=True, deadline=None, database=None, max_examples=examples)
    @given(content=st.one_of(_damaged(), _damaged(), st.binary(max_size=20)), check_files=st.booleans())
    def check(content, check_files):
        file, problems = write(content), ()
        try:
            cases = load(file, check_files=check_files)
        except ScenarioError as error:
            cases, problems = [], error.problems
        assert cases or problems
        for problem in problems:
            assert re.fullmatch(rf"{re.escape(str(file))}:[1-9]\d*:[1-9]\d*: .+", str(problem))
        for case in cases:
            assert dump(load(write(dump(case).encode()), check_files=False)[0]) == dump(case)

    check()
