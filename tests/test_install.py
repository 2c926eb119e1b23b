"""Installed outside the checkout, faultlab runs a scenario."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


def run(*words, cwd):
    return subprocess.run(words, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", str(ROOT), cwd=folder)
    (built,) = folder.glob("*.whl")
    with zipfile.ZipFile(built) as archive:
        assert {"faultlab/py.typed", "faultlab.pth"} <= set(archive.namelist())
    return str(built)


def git_url(_):
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    return f"git+{ROOT.as_uri()}"


# For a git URL, pip builds a wheel with the same hook, so a missing compiler needs only one case.
@pytest.mark.parametrize(
    ("source", "has_compiler"),
    [(wheel, True), (wheel, False), (git_url, True)],
    ids=["wheel", "wheel without a compiler", "git URL"],
)
def test_install(tmp_path, monkeypatch, source, has_compiler):
    monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
    if not has_compiler:
        monkeypatch.setenv("CC", "no-such-compiler")
    venv.create(tmp_path / "venv")
    programs = tmp_path / "venv" / "bin"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        programs / "python",
        "install",
        "-q",
        "--no-deps",
        source(tmp_path),
        cwd=tmp_path,
    )
    # The dependencies are borrowed, since torch is large. That folder's own .pth files stay unread.
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "venv"}))
    (packages / "borrowed.pth").write_text(str(Path(pytest.__file__).parents[1]))
    shutil.copytree(ROOT / "scenarios" / "forced_exit", tmp_path / "scenarios")

    home = run(programs / "python", "-c", "import faultlab; print(faultlab.__file__)", cwd=tmp_path)
    assert home.startswith(str(packages))
    report = run(programs / "faultlab", "run", "--clock", "virtual", "scenarios", cwd=tmp_path)
    assert "2 passed" in report
    assert ("library is not built" not in report) == has_compiler
    assert has_compiler == ("waiting took real time" not in report)
    assert len(list((tmp_path / ".faultlab").glob("*/*/report.html"))) == 2
    assert "2 passed" in run(
        programs / "python", "-m", "pytest", "--fault-scenario", "scenarios", cwd=tmp_path
    )
