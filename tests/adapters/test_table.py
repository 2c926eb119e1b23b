"""The table of launchers and libraries."""

import subprocess
import sys

import pytest

from faultlab import Scenario
from faultlab.adapters import ADAPTERS, is_elastic_agent, is_launcher, torchrun

PROGRAMS = [program for adapter in ADAPTERS for program in adapter.programs]


def test_each_program_belongs_to_one_adapter():
    assert len(PROGRAMS) == len(set(PROGRAMS))


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_launcher_is_recognized_in_a_process_and_refused_in_run(program):
    assert is_launcher(program)
    with pytest.raises(ValueError, match="faultlab starts the ranks itself"):
        Scenario(run=f"{program} train.py")


@pytest.mark.parametrize("program", ["train.py", "torchrun.py", "my_accelerate", "python", "-c", ""])
def test_other_programs_are_not_launchers(program):
    assert not is_launcher(program)


def test_only_torchrun_is_trusted_to_have_no_timers():
    assert [name for name in PROGRAMS if is_elastic_agent(name)] == ["torchrun", "torch.distributed.run"]


def test_a_rank_that_faultlab_starts_looks_like_a_worker_of_torchrun(monkeypatch):
    variables = torchrun.worker_variables(1, 4, "127.0.0.1", 1234, agent_store=True)
    assert {*torchrun.PLACEMENT_VARIABLES, *torchrun.ROUND_VARIABLES} <= variables.keys()
    assert (variables["RANK"], variables["WORLD_SIZE"], variables["MASTER_PORT"]) == ("1", "4", "1234")
    monkeypatch.delenv("TORCHELASTIC_RUN_ID", raising=False)
    assert not torchrun.is_torchrun_worker()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert torchrun.is_torchrun_worker()


def test_the_package_imports_only_the_standard_library():
    code = (
        "import sys; before = set(sys.modules); import faultlab.adapters.torchrun; "
        "print(*(name for name in sys.modules.keys() - before "
        "if name.partition('.')[0] not in sys.stdlib_module_names))"
    )
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    own = ("adapters", "adapters.torchrun", "protocol", "protocol.nodes")
    assert set(imported) <= {"faultlab", *(f"faultlab.{name}" for name in own)}
