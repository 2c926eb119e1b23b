"""Installed outside the checkout, faultlab audits a job and runs a scenario."""

import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support import ROOT, script

pytestmark = pytest.mark.slow

OLDEST_GLIBC = 17
JOB = """
    dist.init_process_group("gloo", timeout=timedelta(seconds=20))
    for _ in range(3):
        dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()
"""


def run(*words, cwd):
    return subprocess.run(words, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", str(ROOT), cwd=folder)
    (built,) = folder.glob("*.whl")
    with zipfile.ZipFile(built) as archive:
        assert {"faultlab/py.typed", "faultlab.pth"} <= set(archive.namelist())
        assert archive.read("faultlab/codes/findings.md").startswith(b"# Findings")
        (library,) = (archive.read(name) for name in archive.namelist() if name.endswith(".so"))
    assert max(map(int, re.findall(rb"GLIBC_2\.(\d+)", library))) <= OLDEST_GLIBC
    return str(built)


def git_url(_):
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize(
    ("source", "has_compiler", "has_clock"),
    [(wheel, False, True), (git_url, True, True), (git_url, False, False)],
    ids=["wheel without a compiler", "git URL", "git URL without a compiler"],
)
def test_install(tmp_path, monkeypatch, source, has_compiler, has_clock):
    monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
    package = source(tmp_path)
    if not has_compiler:
        (tools := tmp_path / "tools").mkdir()
        for tool in filter(None, map(shutil.which, ("git", "uname"))):
            (tools / Path(tool).name).symlink_to(tool)
        monkeypatch.setenv("PATH", str(tools))
        monkeypatch.delenv("CC", raising=False)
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
        package,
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
    assert ("library is not built" not in report) == has_clock
    assert has_clock == ("waiting took real time" not in report)
    assert len(list((tmp_path / ".faultlab").glob("*/*/report.html"))) == 2
    assert "2 passed" in run(
        programs / "python", "-m", "pytest", "--fault-scenario", "scenarios", cwd=tmp_path
    )

    (job := tmp_path / "job").mkdir()
    script(job, JOB)
    report = run(programs / "faultlab", "audit", "--only", "crash", "--", "program.py", cwd=job)
    assert report.startswith("PASSED audit of program")
    assert "os.replace" in run(programs / "faultlab", "explain", "torn-checkpoint", cwd=job)
