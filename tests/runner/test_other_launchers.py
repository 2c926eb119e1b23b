"""Scripts that are written for Slurm, MPI or JAX."""

import pytest

from tests.support import script

SLURM = "rank = os.environ['SLURM_PROCID']\ndist.init_process_group('gloo')\ndist.destroy_process_group()"


def test_a_script_that_reads_slurms_variables_is_told_how_to_get_them(lab, tmp_path):
    path = str(script(tmp_path, SLURM))
    assert "env: {SLURM_PROCID: '${rank}', SLURM_NTASKS: 2}" in lab.run(path, check=False).findings[0].hint
    assert lab.run(path, env={"SLURM_PROCID": "${rank}"}).verdict == "pass"


def test_a_script_whose_ranks_met_gets_no_such_hint(lab, tmp_path):
    path = script(tmp_path, "os.environ.get('SLURM_PROCID')\ndist.init_process_group('gloo')\nsys.exit(3)")
    assert [finding.hint for finding in lab.run(str(path), check=False).findings] == [None]


@pytest.mark.parametrize("library", ["mpi4py", "jax"])
def test_other_libraries_are_named_as_not_supported(lab, tmp_path, library):
    (tmp_path / f"{library}.py").touch()
    run = lab.run(str(script(tmp_path, f"import {library}")), check=False)
    assert run.verdict == "invalid"
    assert f"uses {library}, which faultlab does not support" in run.reasons[-1]
