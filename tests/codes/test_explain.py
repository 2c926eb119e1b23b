"""`faultlab explain`, as a user types it."""

import re

import pytest
from typer.testing import CliRunner

from faultlab import codes
from faultlab.cli import app
from tests.support import faultlab

FILE = re.compile(r"^(?:The wrong (\S+):|(\S+), which needs no change:)\n\n```\w+\n(.*?)^```$", re.M | re.S)


def explain(*words):
    return CliRunner().invoke(app, ["explain", *words], catch_exceptions=False)


def test_with_no_argument_it_lists_the_codes_and_their_titles():
    rows = [line.split(maxsplit=1) for line in explain().output.splitlines()]
    assert rows == [[code, codes.title(code)] for code in codes.names()]


def test_each_example_is_printed_whole():
    for code in codes.names():
        output = explain(code).output
        assert output.startswith(f"{code}: {codes.title(code)}\n")
        assert "](" not in output
        if example := codes.explanation(code).example():
            assert {wrong or sound: text for wrong, sound, text in FILE.findall(output)} == example.wrong
            assert f"```sh\n{example.command}\n```\n" in output
            assert output.endswith(f"```diff\n{example.patch()}```\n")


def test_a_pipe_gets_plain_text(tmp_path):
    done = faultlab("explain", "checkpoint-lost", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert "\x1b" not in done.stdout
    assert "It is a failure of the check `resume`." in done.stdout
    assert '\n-            os.remove("state.pt")  # <- reported here\n' in done.stdout


@pytest.mark.parametrize("typed", ["error[long-stall]", "warning[long-stall]: a hung rank", "LONG_STALL"])
def test_a_code_may_be_pasted_from_a_finding(typed):
    assert explain(typed).output == explain("long-stall").output


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("torn-chekpoint", "did you mean 'torn-checkpoint'?"),
        ("port", "did you mean 'port-clash' or 'fixed-port'?"),
        ("E0308", "`faultlab explain` lists all codes"),
        ("", "`faultlab explain` lists all codes"),
    ],
)
def test_an_unknown_code_gets_advice(typed, advice):
    result = explain(typed)
    assert (result.exit_code, result.output) == (2, f"unknown code {typed.lower()!r}; {advice}\n")
