from pathlib import Path

from tests.support import fault

PROGRAMS = Path(__file__).parent / "programs"
PATIENT = {"gpus": "simulated", "clock": "virtual", "time_limit": "1h"}
IN_THE_LOOP = {"at": "point:iteration", "nth": 3}
KILL, HANG = fault("kill", **IN_THE_LOOP), fault("hang", **IN_THE_LOOP)

ON_GPU = """
torch.cuda.set_device(RANK)
dist.init_process_group("nccl")
ones = torch.ones(1, device="cuda")
"""
