"""On macOS and Windows, imitated by taking away what only Linux has."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT

ELSEWHERE = """
import ctypes, os, select, signal, sys
sys.platform = "darwin"
for module, names in [(signal, "SIGRTMAX SIGRTMIN"), (select, "epoll"), (os, "fork register_at_fork")]:
    for name in names.split():
        delattr(module, name)
ctypes.CDLL = None
"""


def elsewhere(code, *words, before="", cwd=None):
    command = [sys.executable, "-c", before + ELSEWHERE + code, *words]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300, check=False)


def test_point_and_record_do_nothing():
    done = elsewhere("import faultlab; faultlab.point('a'); faultlab.record('a', 1)")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_the_command_and_the_api_say_why_they_cannot_run():
    done = elsewhere("from faultlab.__main__ import main; main()", "run", "a.yaml")
    assert (done.returncode, done.stderr.startswith("faultlab runs only on Linux")) == (4, True)
    assert "ImportError: faultlab runs only on Linux" in elsewhere("from faultlab import run").stderr


@pytest.mark.slow
def test_pytest_runs_the_ordinary_tests_and_skips_the_rest(pytester):
    pytester.makeini("[pytest]\nfault_scenarios = a.yaml\nfilterwarnings = error")
    pytester.makepyfile(
        """
        import pytest
        def test_ordinary(): pass
        def test_lab(lab): pass
        @pytest.mark.faultlab(ranks=3)
        def test_marked(rank): pass
        """
    )

    def run(*words):
        code = "sys.exit(pytest.main(['-p', 'no:hypothesispytest', *sys.argv[1:]]))"
        return elsewhere(code, *words, before="import pytest, sysconfig; sysconfig.get_config_vars()")

    output = run().stdout
    assert ("1 passed, 2 skipped" in output, "`fault_scenarios` did not run" in output) == (True, True)
    assert run("--fault-scenario", "a.yaml").returncode == 2


def test_nothing_calls_what_condas_python_is_built_without():
    lacking = re.compile(r"\b(os|signal)\.(memfd_create|pidfd_\w+|eventfd|copy_file_range)\(")
    sources = (ROOT / "faultlab").rglob("*.py")
    assert [path.name for path in sources if lacking.search(path.read_text())] == []
