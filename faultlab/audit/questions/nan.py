"""The question `nan`: when one rank meets a NaN, do all ranks react alike, and is it never saved?"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from faultlab.audit import alike, evidence, symptoms
from faultlab.audit.profile import Place, Profile, Visit, middle
from faultlab.checks.analysis.endings import chain
from faultlab.findings import Finding, Untested
from faultlab.runner.result import Run
from faultlab.search.experiments import Experiment, Priority, Symptom
from faultlab.wording import at, describe_ranks

_EXPECT = {"replicas_agree": True, "finite": True}
_AGREE = "Decide together: all_reduce a flag for a loss that is not finite, and skip the step on every rank."
_CHECK_GRADIENTS = "Check the reduced gradients with torch.isfinite, and skip the step or stop."
_CHECK_OTHER_STATE = (
    "The parameters stayed finite, but other state did not: BatchNorm's statistics and running averages "
    "change even in a step that is skipped. Restore that state too, or check it before saving."
)


def _may_carry_nan(visit: Visit) -> bool:
    """Return whether a NaN could arise here. Gradients that are already reduced do not count.

    No program could tell that they had changed on one rank only.
    """
    call = visit.call
    is_reduction = call.op in ("all_reduce", "reduce_scatter") and "float" in call.detail.get("dtype", "")
    return (call.op == "batch" and "only_integers" not in call.detail) or is_reduction


def plan(profile: Profile) -> Iterator[Experiment | Untested]:
    if not (profile.training.rule.has_optimizer or profile.places(_may_carry_nan)):
        message = "the job has no optimizer, and neither loads nor reduces a floating-point tensor"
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
    places = sorted(profile.places(_may_carry_nan), key=lambda place: -_size(place.highest[0]))

    def kind_of(place: Place) -> alike.Kind | None:
        """A reduction gives its NaN to the whole group, so the largest, of the gradients, stands for all."""
        call = place.highest[0].call
        if call.op == "batch":
            return alike.Kind((call.site, call.library, call.callers))
        if not profile.training.rule.has_optimizer:
            return alike.Kind((call.site,))
        return alike.Kind((call.group,)) if call.group and call.group.size > 1 else None

    for place, priority in alike.one_of_each(places, kind_of):
        for visits, of_rank in zip(place.ranks, (priority, Priority.DEPTH), strict=False):
            yield middle(visits).experiment(of_rank, _EXPECT, may_not_fire=True, do="corrupt")


def _size(visit: Visit) -> int:
    return sum(map(prod, visit.call.detail.get("shapes", ())))


def judge(profile: Profile, run: Run) -> Iterator[Symptom]:
    yield from symptoms.broken_handlers(run)
    if disagreement := _disagreement(profile, run):
        branch = evidence.skipping_branch(profile, run)
        yield evidence.blaming(disagreement, branch) if branch else disagreement
        return
    not_finite = symptoms.findings(run, "finite")
    if not_finite and profile.training.saves:
        ranks = symptoms.faulty_launch(run).ranks
        is_in_weights = any(weights.non_finite for rank in ranks for weights in rank.state.weights)
        hint = _CHECK_GRADIENTS if is_in_weights else _CHECK_OTHER_STATE
        yield Symptom("warning", "NaN saved", not_finite[0].message, hint, (not_finite[0],), code="nan-saved")


def _disagreement(profile: Profile, run: Run) -> Symptom | None:
    """Find ranks that reacted differently. A rank that raises on purpose, and so ends the job, is correct."""
    launch = symptoms.faulty_launch(run)
    cut_off = [p for p in launch.ranks if any(error.origin == "communication" for error in chain(p.error))]
    stopped = [p for p in launch.ranks if p not in cut_off and p.exit and (p.error or p.exit.code)]
    if any(not process.exit.ended_as for process in stopped if process.exit):
        return None
    found = symptoms.findings(run, "mismatch", "hang", "divergence")[:1]
    if not (found or cut_off):
        return None
    waited = (
        f"the ranks reacted differently to a NaN: {describe_ranks(cut_off)} waited for peers that never came"
    )
    return Symptom(
        "failure",
        "ranks react differently to NaN",
        found[0].message if found else waited,
        _how_to_agree(profile, found),
        tuple(found),
        expect={} if found else {"ranks": {"all": {"exit": 0}}},
        code="ranks-disagree-on-nan",
    )


def _how_to_agree(profile: Profile, found: list[Finding]) -> str:
    if found and found[0].code == "collective-on-some-ranks":
        return "Only a rank that has met a NaN makes that call. Make it in every step, on every rank."
    if vote := evidence.flag_reduction(profile):
        return (
            f"The job reduces one value in each step{at(vote.site, vote.library)}. Let such a reduced "
            "value alone decide whether to skip a step, and let no rank skip a collective before that."
        )
    return _AGREE
