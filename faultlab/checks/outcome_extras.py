"""outcome, second half: the `within`, `output` and `files` of `expect.ranks`, and whether it had subjects."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf

from faultlab.checks.analysis.activity import struck
from faultlab.checks.analysis.blame import blame, open_waits
from faultlab.checks.analysis.delays import Start, within_start
from faultlab.checks.analysis.endings import pattern_for, states_ending
from faultlab.checks.analysis.facts import LaunchFacts, Results, grouped
from faultlab.checks.finding import Finding
from faultlab.checks.hints.waits import hint
from faultlab.checks.words import describe_ranks, limit, measured, quoted, wait_text
from faultlab.history.model import Process

_TIMER_SLACK_S = 0.05  # faultlab ends a stopped rank as its `within` runs out


def check(facts: LaunchFacts) -> Results:
    if facts.expect.ranks:
        yield from _subjects(facts)
        yield from _within(facts)
        yield from _output(facts)
        yield from _files(facts)


def _subjects(facts: LaunchFacts) -> Iterator[str]:
    for selector, asked in facts.expect.ranks.items():
        subjects = [
            process
            for process in facts.ranks
            if selector
            in ("all", process.rank, "victims" if process.rank_identity in facts.victims else "survivors")
        ]
        if not subjects:
            why = (
                f"rank {selector} never appeared"
                if isinstance(selector, int)
                else f"there were no {selector}"
            )
            yield f"expect.ranks.{selector} had no subject: {why if facts.ranks else 'no rank appeared'}"
        elif states_ending(asked) and all(_never_ended(facts, process) for process in subjects):
            ended = describe_ranks(subjects)
            yield f"expect.ranks.{selector} had no ending to judge: faultlab itself ended {ended}"


def _never_ended(facts: LaunchFacts, process: Process) -> bool:
    ended_as = process.exit.ended_as if process.exit else None
    if ended_as == "stopped" or (ended_as and facts.stopped_indefinitely(process, facts.last_seen(inf))):
        return True
    return {"stuck": "hang", "leaked": "leak"}.get(ended_as or "") in facts.expect.ignore  # or else it fails


def _within(facts: LaunchFacts) -> Results:
    timed = {process: s for process in facts.ranks if (s := facts.asked[process].within) is not None}
    starts = {p: start for p, allowed_s in timed.items() if (start := within_start(facts, p, allowed_s))}
    if timed and not starts:
        yield "`within` had nothing to count from: there was no fault"
        return
    late, cut_short, excuses = [], [], []
    for process, allowed_s in timed.items():
        end = facts.gone_at(process)
        late_s = end - starts[process].t - allowed_s
        if process.exit and process.exit.ended_as:
            if late_s < -_TIMER_SLACK_S:
                cut_short.append(process)
                continue
            late_s = max(late_s, allowed_s / 2)  # it never left by itself, so the miss is unknown
        if late_s > 0:
            doubt = facts.excuse("`within`", starts[process].t, end, late_s)
            excuses += [doubt] if doubt else []
            late += [] if doubt else [process]
    yield from excuses[:1]
    if cut_short:
        yield f"`within` had not run out when faultlab ended {describe_ranks(cut_short)}"
    for alike in grouped(late, timed.__getitem__):
        yield _too_late(facts, alike, starts[max(alike, key=facts.gone_at)], timed[alike[0]])


def _too_late(facts: LaunchFacts, late: list[Process], start: Start, allowed_s: float) -> Finding:
    worst, fault = max(late, key=facts.gone_at), start.fault
    took = measured(facts.gone_at(worst) - fault.t)
    lingered = f"had not left {took}" if worst.exit and worst.exit.ended_as else f"left only {took}"
    hit = fault.targets or [fault.process]
    moment = facts.last_seen(start.t + allowed_s)
    wait = None if facts.stop_at(worst, moment) else next(iter(open_waits(facts, worst, moment)), None)
    diagnosis = blame(facts, [wait.call] if wait else [], moment)
    return facts.finding(
        "outcome",
        f"{describe_ranks(late)} {lingered} after {struck(facts, fault, hit[0]).of(hit, where=False)} "
        f"(allowed: {limit(allowed_s)})",
        t=start.t + allowed_s,
        processes=late,
        culprits=diagnosis.culprits or late,
        calls=[wait.call] if wait else [],
        op=wait.op if wait else "",
        site=wait.call.site if wait else None,
        kind="within",
        detail=[wait_text(wait), *diagnosis.detail()] if wait else [],
        hint=hint(facts, [wait] if wait else [], diagnosis),
        may_follow=True,
    )


def _lacking(
    facts: LaunchFacts, processes: list[Process], message: str, kind: str, detail: list[str]
) -> Finding:
    return facts.finding(
        "outcome",
        message,
        t=facts.launch.end,
        processes=processes,
        culprits=processes,
        kind=kind,
        detail=detail,
        may_follow=True,
    )


def _output(facts: LaunchFacts) -> Results:
    wanted = {process: regex for process in facts.ranks if (regex := facts.asked[process].output)}
    silent = [p for p, regex in wanted.items() if not p.output.last_match(pattern_for(regex, p))]
    for alike in grouped(silent, wanted.__getitem__):
        regex, first = wanted[alike[0]], alike[0]
        last = [tail.rstrip().rpartition("\n")[2] for tail in first.output.tails()]
        detail = [
            f"{first.name}'s {name} ends: {line}"
            for name, line in zip(("stdout", "stderr"), last, strict=True)
            if line
        ]
        message = f"{describe_ranks(alike)} printed nothing that matches /{regex}/"
        yield _lacking(facts, alike, message, f"output {regex}", detail)


def _files(facts: LaunchFacts) -> Results:
    wanted = [(glob, process) for process in facts.ranks for glob in facts.asked[process].files]
    for alike in grouped(wanted, lambda one: one[0]):
        glob = alike[0][0]
        if lacking := [process for _, process in alike if process.files.get(glob) is False]:
            message = f"no file matches {quoted(glob)}, which {describe_ranks(lacking)} should have left"
            yield _lacking(facts, lacking, message, f"files {glob}", [])
        elif any(glob not in process.files for _, process in alike):
            yield f"the files {quoted(glob)} were not looked for"
