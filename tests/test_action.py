"""The shell step of action.yml, with a stand-in for faultlab that prints its arguments."""

import json
import os
import subprocess
import sys

import pytest
from ruamel.yaml import YAML

from tests.support import ROOT

STEPS = YAML(typ="safe").load(ROOT / "action.yml")["runs"]["steps"]


@pytest.fixture
def audit(tmp_path):
    (tmp_path / "faultlab.py").write_text("import json, sys; print(json.dumps(sys.argv[1:])); sys.exit(3)")
    (step,) = (step for step in STEPS if step.get("id") == "audit")

    def run(command, args):
        inputs = dict(zip(step["env"], (sys.executable, command, args), strict=True))
        env = os.environ | inputs | {"RUNNER_TEMP": str(tmp_path), "GITHUB_OUTPUT": str(tmp_path / "outputs")}
        words = ["bash", "-eo", "pipefail", "-c", step["run"]]
        result = subprocess.run(words, env=env, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert f"exit-code={result.returncode}\n" in (tmp_path / "outputs").read_text()
        return result

    return run


def test_no_input_is_put_into_a_script():
    assert not any("${{" in step.get("run", "") for step in STEPS)


@pytest.mark.parametrize(
    ("command", "words"), [("", []), ("python 'a b.py' $(id) *", ["--", "python", "a b.py", "$(id)", "*"])]
)
def test_the_inputs_are_split_but_not_expanded_and_the_exit_code_is_kept(audit, command, words):
    result = audit(command, "--resume '--from ${checkpoint}'")
    assert result.returncode == 3
    assert json.loads(result.stdout)[3:] == ["--resume", "--from ${checkpoint}", *words]


def test_an_input_with_an_open_quote_is_bad_input(audit):
    result = audit("python 'train.py", "")
    assert (result.returncode, "the input `command` cannot be split" in result.stdout) == (2, True)
