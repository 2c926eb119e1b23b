from pathlib import Path

import torch

from faultlab.c10d.backends import NCCL2, nccl_for
from faultlab.c10d.facts import release_of
from tests.support import fault

PROGRAMS = Path(__file__).parent / "programs"
IS_NCCL2 = nccl_for("nccl", release_of(torch.__version__)) is NCCL2
PATIENT = {"gpus": "simulated", "clock": "virtual", "time_limit": "1h"}
IN_THE_LOOP = {"at": "point:iteration", "nth": 3}
KILL, HANG = fault("kill", **IN_THE_LOOP), fault("hang", **IN_THE_LOOP)

ON_GPU = """
torch.cuda.set_device(RANK)
dist.init_process_group("nccl")
ones = torch.ones(1, device="cuda")
"""
