"""The rest of the `outcome` check: a command's exit status, and a rank's `within`, `output` and `files`."""

from __future__ import annotations

from math import inf, nextafter

from faultlab.checks.analysis import endings
from faultlab.checks.analysis.blame import blame, fault_activity, open_waits
from faultlab.checks.analysis.deadlines import Start, within_start
from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.checks.hints import hint
from faultlab.findings import Finding, Untested
from faultlab.grouping import grouped
from faultlab.history.model import Process
from faultlab.wording import describe_ranks, exit_text, limit, listed, measured, quoted, wait_text

TRACEBACK_LINES = 8  # A finding quotes only the end of a traceback, as the report shows all of it.
_TIMER_SLACK_S = 0.05  # faultlab ends a stopped rank just as its `within` runs out, which may be a bit early.


def last_output(process: Process) -> list[str]:
    """Return the last lines of a process's traceback, or else of its stderr if it failed."""
    text = ""
    if process.error:
        text = process.error.traceback
    elif process.exit and not endings.is_clean(process, process.exit):
        _, text = process.output.tails()
    return text.rstrip().splitlines()[-TRACEBACK_LINES:]


def judge_commands(facts: LaunchFacts) -> Results:
    return _commands_as_stated(facts) if facts.expect.command_exit else _commands_by_default(facts)


def _commands_by_default(facts: LaunchFacts) -> Results:
    """Require a command to exit 0, unless a fault did harm or one of its ranks failed."""
    unharmed = [p for p in facts.launch.processes if facts.gone_at(p) < facts.harm_s]
    if not all(p.exit and endings.is_clean(p, p.exit) for p in set(unharmed).intersection(facts.ranks)):
        return
    commands = [p for p in facts.launch.commands if p in unharmed]
    ends = {p: p.exit for p in commands if p.exit and p.has_failed}
    for processes in grouped(ends, lambda process: exit_text(ends[process])):
        first, end = processes[0], ends[processes[0]]
        has_ranks = any(rank.launcher == first.launcher for rank in facts.ranks)
        when = "although no rank had failed" if has_ranks else "before it had started any rank"
        yield facts.finding(
            "outcome",
            f"{describe_ranks(processes)} {exit_text(end)} {when}",
            t=end.t,
            processes=processes,
            culprits=processes,
            kind=f"launcher {exit_text(end)}",
            code="fatal-signal" if end.signal else "exit-status",
            detail=last_output(first),
        )


def _commands_as_stated(facts: LaunchFacts) -> Results:
    if not facts.ran_as_written:
        return
    asked = facts.expect.command_exit or ()
    for command in facts.launch.commands:
        end = command.exit
        if end is None or end.ended_as:
            message = f"{command.name} did not end by itself, so `command_exit` could not be judged"
            yield Untested("nothing-to-check", message)
        elif not endings.has_status(asked, end):
            yield facts.finding(
                "outcome",
                f"{command.name} {exit_text(end)}; expected exit {listed(list(map(str, asked)), 'or')}",
                t=end.t,
                processes=[command],
                culprits=[command],
                kind=f"command {exit_text(end)}",
                code="unexpected-ending",
                detail=last_output(command),
            )


def judge_ranks(facts: LaunchFacts) -> Results:
    """Judge what `expect.ranks` asks for besides the way in which each rank ends."""
    if facts.expect.ranks:
        yield from _unmatched_selectors(facts)
        yield from _within(facts)
        yield from _output(facts)
        yield from _files(facts)


def _unmatched_selectors(facts: LaunchFacts) -> Results:
    for selector, asked in facts.expect.ranks.items():
        selected = [
            p
            for p in facts.ranks
            if selector in ("all", p.rank, "victims" if p.rank_identity in facts.victims else "survivors")
        ]
        if not facts.ranks:
            why = "matched no rank: no rank appeared"
        elif not selected and isinstance(selector, int):
            why = f"matched no rank: rank {selector} never appeared"
        elif not selected:
            why = f"matched no rank: there were no {selector}"
        elif endings.states_ending(asked) and all(_never_ended(facts, process) for process in selected):
            why = f"had no ending to judge: faultlab itself ended {describe_ranks(selected)}"
        else:
            continue
        yield Untested("nothing-to-check", f"expect.ranks.{selector} {why}")


def _never_ended(facts: LaunchFacts, process: Process) -> bool:
    ended_as = process.exit.ended_as if process.exit else None
    if ended_as in ("stopped", "stop_after"):
        return True
    if ended_as and facts.stopped_indefinitely(process, facts.last_seen(inf)):
        return True
    # A stuck or leaked rank fails another check, unless the scenario ignores that check.
    return {"stuck": "hang", "leaked": "leak"}.get(ended_as or "") in facts.expect.ignore


def _within(facts: LaunchFacts) -> Results:
    timed = {process: s for process in facts.ranks if (s := facts.asked[process].within) is not None}
    starts = {p: start for p, allowed_s in timed.items() if (start := within_start(facts, p, allowed_s))}
    if timed and not starts:
        yield Untested("nothing-to-check", "`within` had nothing to count from: there was no fault")
        return
    late, cut_short, starved = [], [], []
    for process, allowed_s in timed.items():
        end = facts.gone_at(process)
        late_s = end - starts[process].t - allowed_s
        if process.exit and process.exit.ended_as:
            if late_s < -_TIMER_SLACK_S:
                cut_short.append(process)
                continue
            late_s = max(late_s, allowed_s / 2)  # The rank never left, so it is unknown how late it was.
        if late_s <= 0:
            continue
        if reason := facts.starvation("`within`", starts[process].t, end, late_s):
            starved.append(reason)
        else:
            late.append(process)
    if starved:
        yield starved[0]
    if cut_short:
        message = f"`within` had not run out when faultlab ended {describe_ranks(cut_short)}"
        yield Untested("nothing-to-check", message)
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
    cause = fault_activity(facts, fault, hit[0]).of(hit, where=False)
    return facts.finding(
        "outcome",
        f"{describe_ranks(late)} {lingered} after {cause} (allowed: {limit(allowed_s)})",
        t=nextafter(moment, -inf),  # This sorts the finding before a hang that was declared early.
        processes=late,
        culprits=diagnosis.culprits or late,
        calls=[wait.call] if wait else [],
        op=wait.op if wait else "",
        site=wait.call.site if wait else None,
        kind="within",
        code="late-exit",
        detail=[wait_text(wait), *diagnosis.detail()] if wait else [],
        hint=hint(facts, [wait] if wait else [], diagnosis),
        may_follow=True,
    )


def _lacking(
    facts: LaunchFacts, code: str, ranks: list[Process], message: str, kind: str, *detail: str
) -> Finding:
    return facts.finding(
        "outcome",
        message,
        processes=ranks,
        culprits=ranks,
        kind=kind,
        code=code,
        detail=detail,
        may_follow=True,
    )


def _output(facts: LaunchFacts) -> Results:
    wanted = {process: regex for process in facts.ranks if (regex := facts.asked[process].output)}
    silent = [p for p, regex in wanted.items() if not p.output.last_match(endings.pattern_for(regex, p))]
    for alike in grouped(silent, wanted.__getitem__):
        regex, first = wanted[alike[0]], alike[0]
        stdout, stderr = (tail.rstrip().rpartition("\n")[2] for tail in first.output.tails())
        last_lines = {"stdout": stdout, "stderr": stderr}
        detail = [f"{first.name}'s {name} ends: {line}" for name, line in last_lines.items() if line]
        message = f"{describe_ranks(alike)} printed nothing that matches /{regex}/"
        yield _lacking(facts, "missing-output", alike, message, f"output {regex}", *detail)


def _files(facts: LaunchFacts) -> Results:
    wanted = [(glob, process) for process in facts.ranks for glob in facts.asked[process].files]
    for alike in grouped(wanted, lambda pair: pair[0]):
        glob = alike[0][0]
        if lacking := [process for _, process in alike if process.files.get(glob) is False]:
            message = f"no file matches {quoted(glob)}, which {describe_ranks(lacking)} should have left"
            yield _lacking(facts, "missing-file", lacking, message, f"files {glob}")
        elif any(glob not in process.files for _, process in alike):
            yield Untested("not-observed", f"the files {quoted(glob)} were not looked for")
