"""The actions that come with faultlab and act from outside: signals, pre-emption and network faults."""

import signal

from faultlab.adapters.slurm import KILL_WAIT_S
from faultlab.harness.actions.context import ActionContext, Cancel
from faultlab.harness.errors import HarnessError
from faultlab.protocol import events
from faultlab.system import linux


def send_signal(action: ActionContext) -> None:
    """Carry out `kill`, `signal` or `freeze`. A freeze is the same as `signal: SIGSTOP`."""
    effect, pids = action.fault.effect.on_children or action.fault.effect, action.pids()
    if effect.freezes:
        _freeze(action, pids)
    elif effect.resumes:
        _resume(action, pids)
    elif effect.signal == "SIGKILL":
        _kill(action, pids)
    else:
        action.send(signal.Signals[effect.signal or ""], pids)


def _kill(action: ActionContext, pids: list[int]) -> None:
    """Kill processes. If the process that triggered the fault survives, wait until they have ended.

    A killed process takes some milliseconds to die. In that time it still accepts connections, and its
    parent sees it as alive. The triggering thread goes on when this returns, and must not race with that.
    """
    action.send(signal.SIGKILL, pids)
    if action.fault.target == "node" and action.context.scheduler.is_slurm:
        action.context.scheduler.terminate(action.later)  # By default, a job ends with any of its nodes.
    if action.child.pid in pids:
        return
    for pid in pids:
        if not linux.wait_for_end(pid, linux.DYING_S):
            raise HarnessError(f"process {pid} outlived SIGKILL by {linux.DYING_S:g} s")


def _freeze(action: ActionContext, pids: list[int]) -> None:
    """Stop processes. Freezes can overlap, and a process goes on when the last of them is over."""
    duration_s, freezes = action.fault.options["duration"], action.context.freezes
    may_be_resumed = any(fault.effect.resumes for fault in action.context.spec.faults)
    token = object()

    def end() -> None:
        action.note_over()
        for pid in pids:
            freezes[pid].discard(token)
        _resume(action, [pid for pid in pids if not freezes[pid]])

    for pid in pids:
        freezes[pid].add(token)
    action.send(signal.SIGSTOP, pids)
    for target in action.targets:
        if target.pid in pids:
            target.frozen = True
            target.stopped |= duration_s is None and not may_be_resumed
    if duration_s is not None:
        action.later(duration_s, action.targets[0], end)


def _resume(action: ActionContext, pids: list[int]) -> None:
    """Send SIGCONT, which ends every freeze of these processes."""
    for pid in pids:
        action.context.freezes.pop(pid, None)
    action.send(signal.SIGCONT, pids)
    for target in action.targets:
        if target.pid in pids:
            target.frozen = False


def preempt(action: ActionContext) -> None:
    """Warn the targets with a signal, and kill them and their descendants after a grace period.

    Under Slurm, a signal other than SIGTERM only announces that SIGTERM will follow.
    """
    context, grace_s, doomed = action.context, action.fault.options["grace"], action.pids()
    scheduler, number = context.scheduler, signal.Signals[action.fault.effect.signal or ""]
    is_of_job = action.fault.target == "job"
    has_second_warning = is_of_job and scheduler.is_slurm and number != signal.SIGTERM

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
        action.send(signal.SIGKILL, [pid for pid in context.strays() if pid in doomed])

    context.preempted.update(doomed)
    if is_of_job:
        scheduler.warn(number)
    else:  # Parents are signalled first, so that a parent with no handler cannot see its children die.
        has_children = action.fault.options["children"]
        action.send(number, doomed if has_children else [target.pid for target in action.targets])
    timers: list[Cancel] = []
    if has_second_warning:
        timers.append(action.later(grace_s, action.child, lambda: scheduler.terminate(action.later)))
        grace_s += KILL_WAIT_S
    timers += [action.later(grace_s, target, kill_all) for target in action.targets]
    context.table.on_end.append(end_if_all_have_left)
    # Children can outlive the program, and the injector's timers stop when the program ends.
    context.loop.after(grace_s, kill_orphans)


def change_links(action: ActionContext) -> None:
    """Carry out `partition`, `reset`, `latency` or `throttle`. The relay defines what each one does."""
    network = action.context.network
    assert network, "a launch with a network fault has a relay"
    duration_s = action.fault.options["duration"]

    def heal(rule: int) -> None:
        network.remove(rule)
        action.note_over()

    def schedule_healing(rule: int) -> None:
        if duration_s is not None:
            action.later(duration_s, action.child, lambda: heal(rule))

    def on_bytes_passed(rule: int) -> None:
        if action.take_effect():
            network.begin(rule)
            schedule_healing(rule)

    rule = network.add(action.fault, action.child, on_bytes_passed)
    if action.fault.link_bytes is None:
        schedule_healing(rule)
