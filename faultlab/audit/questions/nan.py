"""The question `nan`: when one rank meets a NaN, do all ranks react alike, and is it never saved?"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from faultlab.audit import symptoms
from faultlab.audit.profile import Profile, Visit, middle
from faultlab.checks.analysis.endings import chain
from faultlab.findings import Untested
from faultlab.runner.result import Run
from faultlab.search.experiments import Experiment, Priority, Symptom
from faultlab.wording import describe_ranks

_EXPECT = {"replicas_agree": True, "finite": True}
_AGREE = "Decide together: all_reduce a flag for a loss that is not finite, and skip the step on every rank."


def _may_carry_nan(visit: Visit) -> bool:
    """Return whether a NaN could arise here. Gradients that are already reduced do not count.

    No program could tell that they had changed on one rank only.
    """
    call = visit.call
    is_reduction = call.op in ("all_reduce", "reduce_scatter") and "float" in call.detail.get("dtype", "")
    return call.op == "batch" or is_reduction


def plan(profile: Profile) -> Iterator[Experiment | Untested]:
    if not (profile.training.rule.has_optimizer or profile.places(_may_carry_nan)):
        message = "the job has no optimizer and no DataLoader, and reduces no floating-point tensor"
        yield Untested("nothing-to-corrupt", message)
        return
    # A batch of tokens cannot hold a NaN, and not every job has a DataLoader. Each step has a forward pass.
    steps = profile.main_loop.ranks if profile.main_loop and profile.training.rule.has_optimizer else []
    for visits, priority in zip(steps, (Priority.EVERY_POINT, Priority.DEPTH), strict=False):
        nth = middle(visits).arrival.nth
        experiment = middle(visits).experiment(
            priority, _EXPECT, may_not_fire=True, do="corrupt", at="forward"
        )
        assert experiment.target
        yield replace(experiment, target=experiment.target._replace(point=f"after forward #{nth}", site=""))
    for place in profile.places(_may_carry_nan):
        for visits, priority in zip(place.ranks, (Priority.EVERY_POINT, Priority.DEPTH), strict=False):
            yield middle(visits).experiment(priority, _EXPECT, may_not_fire=True, do="corrupt")


def judge(profile: Profile, run: Run) -> Iterator[Symptom]:
    yield from symptoms.broken_handlers(run)
    if disagreement := _disagreement(run):
        yield disagreement
        return
    not_finite = symptoms.findings(run, "finite")
    if not_finite and profile.training.saves:
        hint = "Check the reduced gradients with torch.isfinite, and skip the step or stop."
        yield Symptom("warning", "NaN saved", not_finite[0].message, hint, (not_finite[0],), code="nan-saved")


def _disagreement(run: Run) -> Symptom | None:
    """Find ranks that reacted differently. A rank that raises on purpose, and so ends the job, is correct."""
    launch = symptoms.faulty_launch(run)
    cut_off = [p for p in launch.ranks if any(error.origin == "communication" for error in chain(p.error))]
    stopped = [p for p in launch.ranks if p not in cut_off and p.exit and (p.error or p.exit.code)]
    if any(not process.exit.ended_as for process in stopped if process.exit):
        return None
    signature = "ranks react differently to NaN"
    if found := symptoms.findings(run, "mismatch", "hang", "divergence"):
        return Symptom(
            "failure", signature, found[0].message, _AGREE, (found[0],), code="ranks-disagree-on-nan"
        )
    if not cut_off:
        return None
    message = (
        f"the ranks reacted differently to a NaN: {describe_ranks(cut_off)} waited for peers that never came"
    )
    return Symptom(
        "failure",
        signature,
        message,
        _AGREE,
        expect={"ranks": {"all": {"exit": 0}}},
        code="ranks-disagree-on-nan",
    )
