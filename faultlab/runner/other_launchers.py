"""A hint for a script whose ranks never met because it was written for another launcher or library."""

from __future__ import annotations

import os
import re
from dataclasses import replace

from faultlab.adapters import ADAPTERS
from faultlab.findings import Judgement, Untested
from faultlab.history.model import History
from faultlab.sandbox.harness.named_paths import scripts_of
from faultlab.scenario import Scenario
from faultlab.scenario.placeholders import literal
from faultlab.system import linux


def with_launcher_hint(scenario: Scenario, history: History, judgement: Judgement) -> Judgement:
    """Add the hint to a run that did not pass and whose ranks never joined one group.

    It becomes the hint of the first finding or, if there is none, one more reason why the run is invalid.
    The verdict does not change.
    """
    ranks_met = any(len(group.members) > 1 for launch in history.launches for group in launch.groups)
    if judgement.verdict == "pass" or ranks_met:
        return judgement
    hint = _hint(scenario)
    if hint is None:
        return judgement
    if judgement.findings:
        first, *others = judgement.findings
        return replace(judgement, findings=(replace(first, hint=hint), *others))
    return replace(judgement, untested=(*judgement.untested, Untested("other-launcher", hint)))


def _hint(scenario: Scenario) -> str | None:
    """Search the scenario's scripts for another launcher's variables, or an unsupported library."""
    folder = literal(scenario.cwd or "") or ""
    paths = [os.path.join(folder, script) for script in scripts_of(scenario)]
    source = "\n".join(linux.read(path).decode(errors="replace") for path in paths)
    for adapter in ADAPTERS:
        if adapter.rank_variables and scenario.run:
            rank, size = adapter.rank_variables
            if rank in source and rank not in scenario.env:
                return (
                    f"The script reads {rank}, but faultlab sets torchrun's variables. In a scenario file, "
                    f"add `env: {{{rank}: '${{rank}}', {size}: {scenario.ranks}}}`."
                )
        module = adapter.unsupported_module
        if module and _imports(source, module) and "init_process_group" not in source:
            return f"The script uses {module}, which faultlab does not support: it needs torch.distributed."
    return None


def _imports(source: str, module: str) -> bool:
    return bool(re.search(rf"^\s*(?:import|from)\s+{re.escape(module)}\b", source, re.MULTILINE))
