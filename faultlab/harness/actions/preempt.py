"""`do: preempt` sends SIGTERM to the targets and their descendants, and SIGKILL after a grace period."""

import signal

from faultlab.harness.actions.context import ActionContext
from faultlab.protocol import events
from faultlab.system import linux


def preempt(action: ActionContext) -> None:
    context, grace_s, warned = action.context, action.fault.options["grace"], action.pids()

    def end() -> None:
        if timers:
            action.note_over()
        while timers:
            cancel = timers.pop()
            cancel()

    def end_if_all_have_left(_: object) -> None:
        if not any(target.live for target in action.targets):
            end()

    def kill_all() -> None:
        # A launcher may have started new ranks during the grace period. They are killed with it.
        pids = list(filter(linux.is_running, action.pids()))
        killed = [child.id for pid in pids if (child := context.table.with_pid(pid))]
        context.journal.emit(events.GraceOver, p=action.child.id, index=action.fault.index, killed=killed)
        action.send(signal.SIGKILL, pids)
        end()

    def kill_orphans() -> None:
        action.send(signal.SIGKILL, [pid for pid in context.strays() if pid in warned])

    context.preempted.update(warned)
    # Parents are signalled first, so that a parent with no handler cannot see its children die.
    action.send(signal.SIGTERM, warned)
    timers = [action.later(grace_s, target, kill_all) for target in action.targets]
    context.table.on_end.append(end_if_all_have_left)
    # Children can outlive the program, and the injector's timers stop when the program ends.
    context.loop.after(grace_s, kill_orphans)
