"""Says why a job's fault-free run leaves nothing to audit."""

from __future__ import annotations

from faultlab.audit.profile import Profile
from faultlab.findings import Untested
from faultlab.runner.result import Run


def why_no_profile(run: Run) -> Untested | None:
    if run.refusal:
        return Untested("refusal", run.refusal)
    if run.verdict in ("error", "skip") or not (run.findings or _has_formed_a_group(run)):
        # The last reason may be the hint for a script that was written for another launcher.
        reasons = dict.fromkeys(run.reasons[:1] + run.reasons[-1:])
        return Untested(run.verdict, ". ".join(reasons) or "the job made no process group")
    return None


def why_no_steps(profile: Profile) -> Untested:
    loaded = [read.path for read in profile.training.reads if not read.call.failure]
    if loaded:
        return Untested(
            "no-steps",
            f"the job took no step, and may have resumed at its end from {loaded[0]}: give it an empty "
            "folder for its checkpoints, such as '${workdir}/out'",
        )
    return Untested("no-steps", "the job reaches no collective and no optimizer step")


def _has_formed_a_group(run: Run) -> bool:
    """Return whether the ranks met in a group. A group of one counts if the job has only one rank."""
    sizes = [group.size for launch in run.history.launches for group in launch.groups]
    return bool(sizes) and (max(sizes) > 1 or len(run.history.launches[0].ranks) == 1)
