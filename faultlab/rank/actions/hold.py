"""`do: hold`. The harness sees all ranks, so it decides when the thread goes on."""

from faultlab.protocol import events
from faultlab.rank.actions.context import ActionContext
from faultlab.rank.probe import spare_s


def act(action: ActionContext) -> None:
    recorder, answer = action.recorder, {}
    try:
        answer = recorder.ask("hold", duration=action.fault.options["duration"], spare=spare_s(recorder))
    finally:
        recorder.emit(events.FaultOver, index=action.fault.index, ended_by=answer.get("ended_by"))
