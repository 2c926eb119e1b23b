"""Lists the names that faultlab would patch and that torch lacks, so that no patch is lost unnoticed."""

import importlib.util

import pytest
import torch

from faultlab.observe import tap
from faultlab.simulated_gpus import patching
from tests.gpus.helpers import PROGRAMS

# Each of the three classes of a group has only one of the two methods that set its timeout.
NEVER = {"Backend._set_default_timeout", "ProcessGroup._set_default_timeout", "ProcessGroupGloo.set_timeout"}
ONLY_WITH_CUDA = {"torch._C._cuda_clearCublasWorkspaces"}
# By the first release that these tests have found them in.
SINCE = {
    "2.13": {
        *("Store.barrier", "Store.list_keys"),
        *("torch.accelerator.Graph", "torch.cuda.empty_host_cache", "torch.cuda.get_memory_info"),
        *("torch.distributed.distributed_c10d.shrink_group", "torch.distributed.shrink_group"),
    },
    "2.14": {"c10d::gather_into_tensor_", "Backend.reconfigure", "ProcessGroup.reconfigure"},
}


@pytest.mark.slow
def test_only_the_listed_targets_are_missing(lab):
    run = lab.run(run=PROGRAMS / "missing_targets.py", ranks=1, gpus="simulated", time_limit="5m")
    missing, absent_modules = (set(run.ranks[0].values[name]) for name in ("missing", "not imported"))
    later = {name for release, names in SINCE.items() if torch.__version__ < release for name in names}
    assert missing - later - (set() if torch.version.cuda else ONLY_WITH_CUDA) == NEVER
    assert absent_modules == (set() if importlib.util.find_spec("triton") else {"triton.runtime"})


def test_every_way_to_patch_records_a_missing_target(monkeypatch):
    class Owner:
        def present(self):
            return "real"

    monkeypatch.setattr(tap, "missing", set())
    tap.patch_present(Owner, ["tapped"], print)
    patching.around(Owner, "surrounded", print)
    patching.answer(Owner, "answered", print)
    patching.put(Owner, "replaced", None)
    patching.substitute((Owner, int), substituted=print, present=lambda self: "simulated")
    names = ("tapped", "surrounded", "answered", "replaced", "substituted")
    assert (tap.missing, Owner().present()) == ({f"Owner.{name}" for name in names}, "simulated")
