import textwrap

import pytest

from faultlab.scenario import ScenarioError, load


@pytest.fixture
def write(tmp_path):
    """Writes a scenario file beside a program, train.py, that must never be executed."""
    (tmp_path / "train.py").write_text("raise SystemExit('executed')\ndef main(rank): ...\n")

    def write(content, name="case.yaml"):
        file = tmp_path / name
        file.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return file

    return write


@pytest.fixture
def one(write):
    def one(content):
        [scenario] = load(write(content))
        return scenario

    return one


@pytest.fixture
def problems(write):
    """The problems of a file that must be refused, each as `line:column: message`."""

    def problems(content):
        file = write(content)
        with pytest.raises(ScenarioError) as caught:
            load(file)
        assert {problem.file for problem in caught.value.problems} == {file}
        return [str(problem).removeprefix(f"{file}:") for problem in caught.value.problems]

    return problems
