"""What a process was doing while others waited for it, in words."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from faultlab.checks.analysis.blockers import is_gone
from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.history.model import Call, Firing, Process, Site
from faultlab.observe.sites import is_users
from faultlab.protocol.points import counts_bytes
from faultlab.wording import at, call_at, describe_ranks, error_text, exit_text, was, with_keys

_FRAME = re.compile(r'File "(.+)", line (\d+)')


class Activity(NamedTuple):
    """Equal for processes that did the same, so that they can share a sentence."""

    what: str  # "{was} killed"
    where: str = ""  # " before all_reduce #3 at train.py:31"

    def of(self, processes: Sequence[Process], *, where: bool = True) -> str:
        what = self.what.replace("{was}", was(processes), 1)
        return f"{describe_ranks(processes)} {what}{self.where if where else ''}"


def fault_activity(facts: LaunchFacts, firing: Firing, process: Process) -> Activity:
    fault, call = facts.fault(firing), firing.call
    what, replaces = with_keys(fault.action.wording, fault), fault.effect.replaces_call
    if fault.effect.on_children:
        what = f"had child processes that {what.replace('{was}', 'were')}"
    if replaces == "skip":
        return Activity(f"{what} {call_at(call) if call else 'an operation'}")
    if call is None or call.process is not process:
        return Activity(what)
    moment: str = "after" if fault.later else "in" if fault.when in ("during", "blocked") else fault.when
    moment = "at" if call.op in ("start", "exit") else "in" if replaces else moment
    if fault.bytes:
        moment = "in" if counts_bytes(call.op) else f"{fault.bytes} bytes after reaching"
    return Activity(what, f" {moment} {call_at(call)}")


def last_call(process: Process, t: float) -> Call | None:
    """The latest of the program's own, not one that torch made inside it."""
    count = bisect_right(process.calls, t, key=attrgetter("t"))
    while count and process.calls[count - 1].op == "exit":
        count -= 1
    call = process.calls[count - 1] if count else None
    return (call.parent or call) if call else None


def unprompted(facts: LaunchFacts, process: Process, t: float, call: Call | None) -> Activity:
    """Of a process that no fault explains. `call` is the one that it was in."""
    ending = call is None and not any(later.t > t for later in process.calls[-1:])
    if process.exit and not process.exit.ended_as and (is_gone(process, t) or (ending and process.error)):
        if process.error:
            where = at(process.error.site, process.error.library)
            return Activity(f"raised {error_text(process.error)}", where)
        last = last_call(process, t)
        place = f" {'in' if last.done is None and last.waits else 'after'} {call_at(last)}" if last else ""
        return Activity(exit_text(process.exit), place)
    if call:
        return Activity(f"{{was}} in {call_at(call)}")
    stuck = facts.launch.stuck
    site = stack_site(process) if stuck and not any(later.t > t for later in process.calls[-1:]) else None
    last = last_call(process, t)
    after = f" after {call_at(last)}" if last and last.op != "start" else ""
    what = "{was} in Python's shutdown" if is_shutting_down(process, t) else "{was} busy elsewhere"
    return Activity(what, at(site) or after)


def is_shutting_down(process: Process, t: float) -> bool:
    """Its program and its atexit handlers are over."""
    return bool(process.leaving and process.leaving.how == "ordinary" and process.leaving.t <= t)


def stack_site(process: Process) -> Site | None:
    """The innermost line of the user's code when the launch was stuck."""
    main_first = "\n".join(reversed(process.stacks.split("\n\n")))  # faulthandler lists that thread last
    sites = (Site(file, int(line)) for file, line in _FRAME.findall(main_first))
    return next((site for site in sites if is_users(site.file)), None)
