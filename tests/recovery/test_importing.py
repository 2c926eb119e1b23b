"""faultlab uses parts of `faultlab.recovery` in every rank, but only the program imports the package."""

import pytest


@pytest.mark.slow
def test_a_program_may_import_the_package_before_torch(lab, tmp_path):
    program = tmp_path / "program.py"
    program.write_text("from faultlab import recovery\nrecovery.abort()")
    assert lab.run(program, ranks=1, start_method="cold").verdict == "pass"
