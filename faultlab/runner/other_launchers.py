"""Advice for a script whose ranks did not meet because it is written for another launcher or library."""

from __future__ import annotations

import os
import re
from dataclasses import replace

from faultlab.checks import Judgement
from faultlab.findings import Untested
from faultlab.history.model import History
from faultlab.sandbox.harness.named_paths import scripts_of
from faultlab.scenario import Scenario
from faultlab.scenario.placeholders import literal
from faultlab.system import linux

_RANK_VARIABLES = {  # each with the one that gives the world size
    "SLURM_PROCID": "SLURM_NTASKS",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
}
_OTHER_LIBRARY = re.compile(r"^\s*(?:import|from)\s+(mpi4py|jax)\b", re.MULTILINE)


def with_advice(scenario: Scenario, history: History, judgement: Judgement) -> Judgement:
    """As the first finding's hint, or else as a further reason. The verdict stays."""
    has_met = any(len(group.members) > 1 for launch in history.launches for group in launch.groups)
    if judgement.verdict == "pass" or has_met or not (advice := _advice(scenario)):
        return judgement
    if judgement.findings:
        return replace(
            judgement, findings=(replace(judgement.findings[0], hint=advice), *judgement.findings[1:])
        )
    return replace(judgement, untested=(*judgement.untested, Untested("other-launcher", advice)))


def _advice(scenario: Scenario) -> str | None:
    paths = (os.path.join(literal(scenario.cwd or "") or "", script) for script in scripts_of(scenario))
    source = "\n".join(linux.read(path).decode(errors="replace") for path in paths)
    for rank, size in _RANK_VARIABLES.items():
        if scenario.run and rank in source and rank not in scenario.env:
            return (
                f"The script reads {rank}, but faultlab sets torchrun's variables. In a scenario file, add "
                f"`env: {{{rank}: '${{rank}}', {size}: {scenario.ranks}}}`."
            )
    if (found := _OTHER_LIBRARY.search(source)) and "init_process_group" not in source:
        return f"The script uses {found[1]}, which faultlab does not support: it needs torch.distributed."
    return None
