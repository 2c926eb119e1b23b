"""A reproducer's paths hold in another checkout, and at another place in the project."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from faultlab.scenario import ScenarioError, build, load
from faultlab.scenario.masking import dump_masked

PROGRAMS = os.path.dirname(sys.executable)


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "Ann's project"
    for name in ("job/train.py", "job/pkg/train.py", ".faultlab/a/0001/x", "tests/x"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    monkeypatch.chdir(folder)
    return folder


def reproducer(project, **keys):
    (scenario,) = build({"name": "job", **keys}, here=project)
    file = project / ".faultlab/a/0001/failure-1.yaml"
    file.write_text(dump_masked(scenario, movable_from=file.parent))
    return file


@pytest.mark.parametrize("place", [".faultlab/a/0001", "tests", "."])
@pytest.mark.parametrize(
    "keys",
    [
        {"run": "job/train.py --data ${here}/data", "env": {"PYTHONPATH": "${here}:${here}/lib:/opt"}},
        {"run": "-m pkg.train", "cwd": "job", "sandbox": {"write": ["logs", "/data"]}},
        {"command": "python ${here}/job/train.py", "expect": {"resumes": {"args": "--in=${here}/out"}}},
        {"command": "bash -c 'python train.py'", "cwd": "job", "then": [{"cwd": "tests"}]},
    ],
)
def test_it_names_the_files_of_the_checkout_that_it_is_in(project, tmp_path, keys, place):
    text = reproducer(project, **keys).read_text()
    assert str(tmp_path) not in text
    other = Path(shutil.copytree(project, tmp_path / "other"))
    (other / place / "kept.yaml").write_text(text)
    assert load(other / place / "kept.yaml") == build({"name": "job", "version": 1, **keys}, here=other)


def test_outside_the_project_it_needs_the_current_folder_to_be_inside(project, tmp_path, monkeypatch):
    downloaded = shutil.copy(reproducer(project, run="job/train.py"), tmp_path)
    assert load(downloaded)[0].run == (str(project / "job/train.py"),)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ScenarioError, match=r"failure-1.yaml:4:14: root_marker: no folder .* move this file"):
        load(downloaded)


def test_only_the_programs_of_this_environment_and_the_projects_own_paths_change(project):
    others = (f"{project}2/x", f"/mnt{project}", "/usr/bin/env")
    file = reproducer(project, command=[[f"{PROGRAMS}/python", "train.py", *others]], cwd="job")
    assert load(file)[0].command == (("python", "train.py", *others),)


def test_the_rest_of_a_git_checkout_is_the_projects_too(project, tmp_path):
    (tmp_path / ".git").mkdir()
    text = reproducer(project, run=["job/train.py", str(tmp_path / "data")]).read_text()
    assert "job/train.py ${here}/../data" in text


def test_one_with_no_path_needs_no_project(project):
    assert "root_marker" not in reproducer(project, ranks=2).read_text()


def test_with_no_file_to_find_the_project_by_it_says_so(project):
    (project / "job/train.py").unlink()
    file = reproducer(project, command="env", cwd="job")
    assert "adjust them if you move it" in file.read_text()
    assert load(file)[0].cwd == str(project / "job")
