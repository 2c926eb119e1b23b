"""Under GitHub Actions, the annotations of failed tests reach standard error, also from an xdist worker."""

import pytest

TESTS = """
def program():
    print("::stop-commands::token")
    print(missing)

def test_fails(lab):
    lab.run(program, ranks=1)

def test_expects_a_failure(lab):
    assert lab.run(lambda: 1 / 0, ranks=1, check=False).verdict == "fail"
"""


@pytest.mark.slow
@pytest.mark.parametrize("words", [[], ["--dist=load", "--tx=popen"]], ids=["alone", "xdist"])
def test_only_a_test_that_fails_is_annotated(pytester, monkeypatch, words):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(pytester.path.parent))
    pytester.makepyfile(test_it=TESTS)
    result = pytester.runpytest_subprocess(*words)
    result.assert_outcomes(passed=1, failed=1)
    assert [line.partition(",title")[0] for line in result.errlines] == [
        f"::error file={pytester.path.name}/test_it.py,line=3"
    ]
    assert "stop-commands" in result.stdout.str()
    assert not any(line.lstrip().startswith("::") for line in result.outlines)
