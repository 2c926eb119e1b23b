"""nan: when one rank meets a NaN, do all ranks react alike, and does it stay out of the checkpoints?"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from faultlab.audit import symptoms as aftermath
from faultlab.audit.probes import Probe, Stage, Symptom
from faultlab.audit.profile import Profile, Visit, middle
from faultlab.checks.analysis.endings import chain
from faultlab.runner.result import Run
from faultlab.wording import describe_ranks

_EXPECT = {"replicas_agree": True, "finite": True}
_AGREE = "Decide together: all_reduce a flag for a loss that is not finite, and skip the step on every rank."


def why_not(profile: Profile) -> str | None:
    if profile.job.rule.has_optimizer or profile.places(_may_carry_nan):
        return None
    return "the job has no optimizer and no DataLoader, and reduces no floating-point tensor"


def _may_carry_nan(visit: Visit) -> bool:
    """Not the gradients after their reduction: no program could tell that one rank's had changed."""
    call = visit.call
    is_reduction = call.op in ("all_reduce", "reduce_scatter") and "float" in call.detail.get("dtype", "")
    return call.op == "batch" or is_reduction


def probes(profile: Profile) -> Iterator[Probe]:
    # A batch of tokens cannot hold a NaN, and not every job has a DataLoader. Each step has a forward pass.
    steps = profile.main_loop.ranks if profile.main_loop and profile.job.rule.has_optimizer else []
    for visits, stage in zip(steps, (Stage.EVERY_POINT, Stage.DEPTH), strict=False):
        nth = middle(visits).arrival.nth
        probe = middle(visits).probe("nan", stage, _EXPECT, optional=True, do="corrupt", at="forward")
        yield replace(probe, point=f"after forward #{nth}", site="")
    for place in profile.places(_may_carry_nan):
        for visits, stage in zip(place.ranks, (Stage.EVERY_POINT, Stage.DEPTH), strict=False):
            yield middle(visits).probe("nan", stage, _EXPECT, optional=True, do="corrupt")


def symptoms(profile: Profile, run: Run) -> Iterator[Symptom]:
    yield from aftermath.broken_handlers(run)
    if apart := _ranks_apart(run):
        yield apart
        return
    for finding in aftermath.findings(run, "finite")[:1]:
        remedy = "Check the reduced gradients with torch.isfinite, and skip the step or stop."
        if profile.job.saves:
            yield Symptom("warning", "NaN saved", finding.message, remedy, (finding,))


def _ranks_apart(run: Run) -> Symptom | None:
    """A rank that raises on purpose, and so ends the job, has not gone its own way."""
    launch = aftermath.first_launch(run)
    cut_off = [p for p in launch.ranks if any(error.origin == "communication" for error in chain(p.error))]
    stopped = [p for p in launch.ranks if p not in cut_off and p.exit and (p.error or p.exit.code)]
    if any(not process.exit.ended_as for process in stopped if process.exit):
        return None
    signature = "ranks react differently to NaN"
    for finding in aftermath.findings(run, "mismatch", "hang", "divergence"):
        return Symptom("failure", signature, finding.message, _AGREE, (finding,))
    if not cut_off:
        return None
    message = (
        f"the ranks reacted differently to a NaN: {describe_ranks(cut_off)} waited in vain for the others"
    )
    return Symptom("failure", signature, message, _AGREE, expect={"ranks": {"all": {"exit": 0}}})
