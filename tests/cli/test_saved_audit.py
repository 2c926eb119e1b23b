"""`faultlab.yaml` under the command and under pytest. The runs are scripted, and have a broken handler."""

import json
import shutil

import pytest

from faultlab.scenario import load
from tests.search.scripted import Script

FILE = "run: job.py\naudit:\n  only: crash\n"
ACCEPT = """\
  accept:
    - {code: broken-handler, reason: it is on the list}
    - {code: samples, reason: no longer}
"""
IDLE = "audit.accept[1]: the questions that were asked found no samples"


@pytest.fixture(autouse=True)
def _job(tmp_path, monkeypatch):
    Script(monkeypatch, has_bug=lambda *_: True)
    (tmp_path / "job.py").touch()


def test_an_audit_is_saved_and_then_needs_no_argument(typed, tmp_path):
    file = tmp_path / "faultlab.yaml"
    assert typed("audit", "--only", "crash", "--save-as", file.name, "--", "job.py")[0] == 1
    assert typed("audit")[0] == 1
    file.write_text(file.read_text() + ACCEPT)
    code, report, warnings = typed("audit", "--strict")
    assert (code, "it is on the list" in report) == (0, True)
    assert (f"warning: faultlab.yaml:9:7: {IDLE}" in warnings, "accept[0]" in warnings) == (True, False)


def test_a_flag_replaces_what_the_file_says(typed, tmp_path):
    (tmp_path / "faultlab.yaml").write_text(FILE)
    code, lines, _ = typed("audit", "--only", "clean", "--json")
    assert (code, list(json.loads(lines.splitlines()[-1])["questions"])) == (0, ["clean"])


@pytest.mark.parametrize("search", ["audit --only crash", "sweep --do kill", "hunt --do kill --runs 3"])
def test_the_reproducer_of_each_search_works_in_another_checkout(typed, tmp_path, tmp_path_factory, search):
    assert typed(*search.split(), "--", "job.py")[0] == 1
    other = tmp_path_factory.mktemp("other")
    shutil.copy(tmp_path / "job.py", other)
    (scenario,) = load(shutil.copy(next(tmp_path.rglob("failure-1.yaml")), other))
    assert (scenario.run, scenario.cwd) == ((str(other / "job.py"),), str(other))


@pytest.fixture
def under_pytest(pytester):
    def run(text, *options):
        (pytester.path / "job.py").touch()
        (pytester.path / "faultlab.yaml").write_text(text)
        return pytester.runpytest_inprocess("--fault-audit", *options)

    return run


def test_pytest_reads_the_file_and_its_options_replace_it(under_pytest, pytester):
    under_pytest(FILE).assert_outcomes(failed=1)
    under_pytest(FILE, "--fault-only=clean", "--fault-save-as=faultlab.yaml").assert_outcomes(passed=1)
    assert load(pytester.path / "faultlab.yaml")[0].audit.only == ("clean",)


def test_pytest_warns_once_of_an_entry_that_no_question_has_matched(under_pytest):
    result = under_pytest(FILE + ACCEPT, "--fault-only=clean,crash")
    result.assert_outcomes(passed=2)
    text = result.stdout.str()
    assert (text.count(f"faultlab.yaml:6: UserWarning: {IDLE}"), "accept[0]" in text) == (1, False)
    assert "it is on the list" in text


def test_under_pytest_a_warning_fails_a_strict_audit_unless_it_is_accepted(under_pytest):
    strict = "run: job.py\naudit:\n  only: clean\n  strict: true\n"  # A scripted job is not repeatable.
    under_pytest(strict).assert_outcomes(failed=1)
    under_pytest(strict, "--fault-no-strict").assert_outcomes(passed=1)
    under_pytest(strict + "  accept: {code: not-repeatable, reason: known}").assert_outcomes(passed=1)


@pytest.mark.parametrize("option", ["--fault-for=soon", "--fault-only=crsh", "--fault-resume=--load="])
def test_pytest_refuses_a_bad_option_by_its_own_name(under_pytest, option):
    result = under_pytest(FILE, option)
    assert (result.ret, f"{option.partition('=')[0]}: " in result.stderr.str()) == (2, True)
