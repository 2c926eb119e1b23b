"""The question `nodes`: does the job also work on two nodes, whatever their disks, and if one is lost?

A run with no fault comes first, and the faults are planned from that. NFS shows all that a shared disk does,
and its stale look-ups besides. So unless the user has stated the storage, the runs are on NFS, and one is
repeated on a plain shared disk only if it has met a stale look-up.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from faultlab.audit import alike, evidence, spreading, symptoms
from faultlab.audit.profile import FAULT_FREE, Profile, Visit, late, middle
from faultlab.audit.questions import crash, race
from faultlab.checks import missed_paths
from faultlab.checks.samples import ranks_with_same_samples
from faultlab.checks.writers import TWO_WRITERS
from faultlab.findings import Untested
from faultlab.history.model import Group
from faultlab.protocol.nodes import Storage
from faultlab.protocol.points import OPERATIONS
from faultlab.runner.result import Run
from faultlab.search.experiments import Experiment, Priority, Symptom, Target
from faultlab.training.model import Training, has_succeeded
from faultlab.training.reference import Reference, reference_from

_COMPLETE = {"complete_on_success": True}
_ON = {"shared": "a shared disk", "nfs": "NFS", "local": "local disks"}
_CANNOT_SPREAD = "cannot-spread"
_GIVE_COMMAND = "give a command that runs on each node, with --nodes 2 and ${node} for the node's number"
_SILENT = ("state-not-restored", "state-of-another-rank", "replicas-differ", "samples")


def plan(profile: Profile) -> Iterator[Experiment | Untested]:
    if spreading.world_size(profile) < 2:
        yield Untested("one-rank", "the job has one rank")
    elif (keys := spreading.on_nodes(profile)) is None:
        yield Untested(_CANNOT_SPREAD, f"the program starts its ranks itself: {_GIVE_COMMAND}")
    else:
        yield _plain_run(profile, keys, profile.storage or "nfs")


def _plain_run(profile: Profile, keys: dict[str, Any], storage: Storage) -> Experiment:
    expect = {
        **(FAULT_FREE.expect or {}),
        "distinct_samples": ranks_with_same_samples(profile.training) == [],
    }
    experiment = Experiment(expect=expect, target=Target("no fault", "", "", (0, 0)), survey=True)
    return _on(experiment, keys, storage)


def _on(experiment: Experiment, keys: dict[str, Any], storage: Storage) -> Experiment:
    return experiment.with_keys(f"on {_ON[storage]}", **keys | {"storage": storage})


def follow_ups(profile: Profile, experiment: Experiment, run: Run) -> Iterator[Experiment]:
    keys, launches = dict(experiment.keys), run.history.launches
    if not launches:
        return
    if _why_not_spread(profile, run):
        # A job may need as many GPUs on each node as its command has.
        size = spreading.world_size(profile)
        if keys.get("ranks") == size and run.scenario.gpus:
            more = _plain_run(profile, spreading.on_nodes(profile, is_repeated=True) or {}, keys["storage"])
            yield more.with_keys(f"with {size} ranks on each node")
        return
    is_stale = any(
        missed.stale_s is not None for each in launches for rank in each.ranks for missed in rank.missed
    )
    if is_stale and not profile.storage:
        assert experiment.target
        setting = tuple(words for words in experiment.target.setting if words != f"on {_ON['nfs']}")
        target = experiment.target._replace(setting=setting)
        yield _on(replace(experiment, target=target), keys, "shared")
    elif not (experiment.faults or symptoms.is_fatal(run)):
        spread = Profile({FAULT_FREE: run}, profile.resume_args)
        if spread.main_loop:
            yield from _faults(profile, spread, keys)


def _faults(profile: Profile, spread: Profile, keys: dict[str, Any]) -> Iterator[Experiment]:
    assert spread.main_loop
    storage: Storage = keys["storage"]
    is_alike = _ends_as_on_one_node(profile, spread.run)  # Its runs can then share the baselines.
    saving = {file.writer.node for save in spread.training.saves for file in save.files}
    if storage != "local":
        if not any(finding.code == TWO_WRITERS for finding in spread.run.findings):
            yield from (_on(hold, keys, profile.storage or "shared") for hold in _holds(profile, spread))
        # The first node is lost, and the others move up.
        hosts = tuple(range(1, spread.launch.nodes + 1))
        lost = _loss(profile, spread, spread.main_loop.lowest or spread.main_loop.highest, hosts)
        yield _on(replace(lost, is_like_profile=is_alike), keys, storage)
    if profile.storage in (None, "local"):
        local = _on_local_disks(profile, spread, saving)
        yield from (
            _on(replace(each, is_like_profile=is_alike and saving <= {0}), keys, "local") for each in local
        )


def _ends_as_on_one_node(profile: Profile, run: Run) -> bool:
    both = reference_from([profile.run.history, run.history], 1)
    usual = profile.reference.left_out if profile.reference else []
    return isinstance(both, Reference) and both.left_out == usual


def _holds(profile: Profile, spread: Profile) -> Iterator[Experiment]:
    """Hold the ranks where `race` has not: at new lines, or anywhere if ranks now meet within a node."""

    def ranks_of(group: Group) -> frozenset[int | None]:
        return frozenset(member.process.rank for member in group.members.values())

    def place_of(hold: Experiment) -> object:
        return hold.target and (hold.target.rank == "0", hold.target.site)

    def holds(of: Profile) -> list[tuple[Experiment, ...]]:
        planned = (each for each in race.plan(of) if isinstance(each, Experiment) and each.is_required)
        return [each.parts or (each,) for each in planned]

    used = {call.group for call in spread.launch.calls if call.group and call.op in OPERATIONS}
    local = {ranks_of(group) for group in used if not group.spans_nodes}
    is_new = bool(local - set(map(ranks_of, profile.launch.groups)))
    held = set() if is_new else {place_of(hold) for together in holds(profile) for hold in together}
    for together in holds(spread):
        if parts := [hold for hold in together if place_of(hold) not in held]:
            yield Experiment.combining(parts)


def _loss(profile: Profile, spread: Profile, steps: list[Visit], hosts: tuple[int, ...]) -> Experiment:
    """Kill a node at the step at which the job on one node was killed, and launch the job on these hosts."""
    killed = profile.killed_step
    step = next((each for each in steps if killed and each.arrival.nth == killed.arrival.nth), late(steps))
    expect: dict[str, Any] = _COMPLETE
    if not profile.why_no_relaunch():
        expect = {"resumes": {"args": profile.resume_args or None, "hosts": hosts}}
    experiment = step.experiment(Priority.EVERY_POINT, expect, do="kill", target="node")
    return experiment.with_keys(f"with all of node {step.call.process.node}")


def _on_local_disks(profile: Profile, spread: Profile, saving: set[int | None]) -> Iterator[Experiment]:
    assert spread.main_loop
    steps, nodes = spread.main_loop.highest, spread.launch.nodes
    same, last = tuple(range(nodes)), steps[0].call.process.node
    with_empty = tuple(nodes if node == last else node for node in same)
    yield _loss(profile, spread, steps, same if last in saving else with_empty)
    if profile.storage and last in saving and not profile.why_no_relaunch():
        yield _loss(profile, spread, steps, with_empty).with_keys("which comes back empty")
    if any(handler.is_try for handler in alike.kind_at(spread, middle(steps).call).handlers):
        yield middle(steps).experiment(Priority.EVERY_POINT, _COMPLETE, do="raise")


def judge(profile: Profile, run: Run) -> Iterator[Symptom | Untested]:
    if not run.history.launches:
        return
    if reason := _why_not_spread(profile, run):
        yield reason
        return
    found = list(_symptoms(profile, run))
    bugs = [each for each in found if isinstance(each, Symptom)]
    yield from (each for each in found if isinstance(each, Untested))
    storage, miss = run.scenario.storage, missed_paths.likeliest(run.history.launches)
    others = [bug for bug in bugs if not (bug.findings and bug.findings[0].check in ("writers", "samples"))]
    if miss and (worst := min(others, key=lambda bug: bug.severity, default=None)):
        message = f"{miss.text}; so {worst.message}"
        blamed = replace(worst, signature=miss.code, code=miss.code, message=message, hint=miss.hint)
        bugs = [bug for bug in bugs if bug not in others]
        bugs.append(evidence.blaming(blamed, miss.missed.site, miss.missed.library))
    for bug in bugs:
        where, severity = f"on {run.history.launches[0].nodes} nodes", bug.severity
        if storage == "local" or bug.code == "stale-look-up":
            where, severity = f"{where} with {_ON[storage]}", severity if profile.storage else "warning"
        names_nodes = bug.findings and bug.findings[0].code == TWO_WRITERS
        yield bug if names_nodes else replace(bug, message=f"{where}, {bug.message}", severity=severity)


def _why_not_spread(profile: Profile, run: Run) -> Untested | None:
    """A program that faultlab may have started wrongly, or that refuses to run on two nodes, has no bug."""
    launch = run.history.launches[0]
    if run.scenario.faults:
        return None
    failure = next((f.message for f in run.findings if f.check in symptoms.FATAL_CHECKS), None)
    has_refused = any(process.error and process.error.on_purpose for process in launch.processes)
    if failure and has_refused and not (Training([launch]).turns or missed_paths.likeliest([launch])):
        return Untested(_CANNOT_SPREAD, f"the job refuses to run on {launch.nodes} nodes: {failure}")
    size = spreading.world_size(profile)
    stated = {call.detail.get("world_size") for call in launch.calls if call.op == "init"}
    if failure and stated == {size} and len(launch.last_attempts) > size:
        return Untested(_CANNOT_SPREAD, f"the job sets its own world size of {size}: {_GIVE_COMMAND}")
    has_met = any(group.spans_nodes for group in launch.groups)
    is_spread = has_met and len(launch.last_attempts) >= size
    if not is_spread and (spreading.starts_own_ranks(profile) or not failure or launch.nodes < 2):
        return Untested(_CANNOT_SPREAD, f"the command started no job on several nodes: {_GIVE_COMMAND}")
    # FSDP's HYBRID_SHARD, for one, stops reducing gradients if a node's group has a single rank.
    is_alone = len(launch.ranks) == launch.nodes and run.scenario.gpus and profile.launch.nodes == 1
    has_lone_group = is_alone and any(group.size == 1 for group in launch.groups)
    if has_lone_group and not (failure or _ends_as_on_one_node(profile, run)):
        return Untested(_CANNOT_SPREAD, "the job forms a group on each node, which needs more than one rank")
    return None


def _symptoms(profile: Profile, run: Run) -> Iterator[Symptom | Untested]:
    faults, launches = run.scenario.faults, run.history.launches
    if not faults:
        causes = [finding for finding in run.findings if not finding.consequence]
        fatal = [finding for finding in causes if finding.check in symptoms.FATAL_CHECKS]
        if any(finding.check == "writers" for finding in causes):  # That explains a crash, and nothing else.
            causes, fatal = [finding for finding in causes if finding not in fatal], []
        yield from map(Symptom.of, fatal[:1] or causes)
        return
    if faults[0].effect.holds:
        yield from race.judge(profile, run)
        return
    yield from (symptom for symptom in crash.judge(profile, run) if symptom.severity == "failure")
    if len(launches) < 2:
        return
    known = {finding.signature for finding in symptoms.after_kill(profile)}
    found = [each for each in symptoms.bad_resume(profile, run) if not any(map(each.shows, known))]
    savers = {file.writer.host for save in Training(launches[:1]).saves for file in save.files}
    if run.scenario.storage == "local" and savers - {rank.host for rank in launches[1].ranks}:
        # A part of the checkpoint has gone with its node, so the job may fail or start over.
        silent = (
            f for f in run.findings if f.launch == 2 and f.code in _SILENT and has_succeeded(launches[1])
        )
        yield from map(Symptom.of, silent)
    elif symptoms.fails_to_resume(profile):
        yield Untested("fails-anyway", "the job does not resume on one node either")
    else:
        yield from found
