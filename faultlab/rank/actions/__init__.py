"""The actions that happen inside a process. The harness carries out those on signals and network links."""

from __future__ import annotations

import functools
import pkgutil
import threading
from collections.abc import Callable

from faultlab.observe.observer import ObservedCall
from faultlab.protocol.actions import ACTIONS
from faultlab.protocol.plan import FaultPlan
from faultlab.rank import control_thread
from faultlab.rank.actions.context import ActionContext
from faultlab.rank.recording import code_coverage
from faultlab.rank.recording.recorder import Recorder

# All are imported now, since a fault may fire in a signal handler or during another import.
_FUNCTIONS: dict[str, Callable[[ActionContext], None]] = {
    name: pkgutil.resolve_name(f"{__name__}.{action.function}")
    for name, action in ACTIONS.items()
    if action.runs_in == "rank"
}


def request_action(
    recorder: Recorder, fault: FaultPlan, call: ObservedCall | None
) -> Callable[[], None] | None:
    """Tell the harness that a fault is due. Return the action, if this thread is to carry it out.

    The harness has the last word, because only it knows whether the fault has fired before a restart.
    """
    snapshot = None
    if fault.effect.hangs:  # If the hung thread holds the GIL, neither of these can be done later.
        code_coverage.save()
        snapshot = control_thread.snapshot(recorder)
    thread = threading.get_native_id()
    answer = recorder.ask("fire", fault=fault.index, call=call and call.n, thread=thread, snapshot=snapshot)
    if not answer.get("act"):
        return None
    return functools.partial(_FUNCTIONS[fault.do], ActionContext(recorder, fault, call))
