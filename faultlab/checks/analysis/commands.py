"""The part of `outcome` that judges a command's own exit status."""

from __future__ import annotations

from faultlab.checks.analysis import endings
from faultlab.checks.analysis.facts import LaunchFacts, Results
from faultlab.grouping import grouped
from faultlab.history.model import Process
from faultlab.wording import describe_ranks, exit_text, listed

TRACEBACK_LINES = 8


def last_output(process: Process) -> list[str]:
    if process.error:
        text = process.error.traceback
    else:
        text = (
            process.output.tails()[1] if process.exit and not endings.is_clean(process, process.exit) else ""
        )
    return text.rstrip().splitlines()[-TRACEBACK_LINES:]


def judge(facts: LaunchFacts) -> Results:
    return _as_stated(facts) if facts.expect.command_exit else _by_default(facts)


def _by_default(facts: LaunchFacts) -> Results:
    """A command whose ranks failed is expected to fail too, and they have been judged."""
    unharmed = [p for p in facts.launch.processes if facts.gone_at(p) < facts.harm_s]
    if not all(p.exit and endings.is_clean(p, p.exit) for p in set(unharmed).intersection(facts.ranks)):
        return
    commands = [p for p in facts.launch.commands if p in unharmed]
    failed = [
        (p, p.exit) for p in commands if p.exit and not p.exit.ended_as and (p.exit.code or p.exit.signal)
    ]
    for alike in grouped(failed, lambda one: exit_text(one[1])):
        processes, (first, end) = [process for process, _ in alike], alike[0]
        has_ranks = any(rank.launcher == first.launcher for rank in facts.ranks)
        when = "although no rank had failed" if has_ranks else "before it had started any rank"
        yield facts.finding(
            "outcome",
            f"{describe_ranks(processes)} {exit_text(end)} {when}",
            t=end.t,
            processes=processes,
            culprits=processes,
            kind=f"launcher {exit_text(end)}",
            detail=last_output(first),
        )


def _as_stated(facts: LaunchFacts) -> Results:
    asked = facts.expect.command_exit or ()
    for command in facts.launch.commands if facts.played_out else ():
        end = command.exit
        if end is None or end.ended_as:
            yield f"{command.name} did not end by itself, so `command_exit` could not be judged"
        elif not endings.has_status(asked, end):
            yield facts.finding(
                "outcome",
                f"{command.name} {exit_text(end)}; expected exit {listed(list(map(str, asked)), 'or')}",
                t=end.t,
                processes=[command],
                culprits=[command],
                kind=f"command {exit_text(end)}",
                detail=last_output(command),
            )
