"""faultlab uses parts of `faultlab.recovery` in every rank, but only the program imports the package."""

import pytest

from tests.support import script

IMPORTS_LATE = """
    from faultlab.c10d import native

    assert not {"faultlab.recovery", "faultlab.recovery.watchdog"} & set(sys.modules)
    native.Function("_ZN4gloo7missingEv")  # From here on, the build counts as unknown.
    wait = dist.Work.wait
    from faultlab import recovery

    assert dist.Work.wait is not wait, "the import installs the fallback"
    assert recovery.abort is sys.modules["faultlab.recovery.aborting"].abort
"""


@pytest.mark.parametrize("keys", [{}, pytest.param({"gpus": "simulated"}, marks=pytest.mark.slow)])
def test_the_package_runs_when_the_program_imports_it(lab, tmp_path, keys):
    assert lab.run(script(tmp_path, IMPORTS_LATE), ranks=1, **keys).verdict == "pass"


@pytest.mark.slow
def test_a_program_may_import_the_package_before_torch(lab, tmp_path):
    program = tmp_path / "program.py"
    program.write_text("from faultlab import recovery\nrecovery.abort()")
    assert lab.run(program, ranks=1, start_method="cold").verdict == "pass"
