"""`do: corrupt`. The tap that saw the call knows its tensors."""

from faultlab.rank.actions.context import ActionContext


def act(action: ActionContext) -> None:
    assert action.call, "the scenario's rules tie this action to a call"
    if action.call.corrupt_output:
        action.call.corrupt_output(action.fault)
    else:
        action.call.corruptions += (action.fault,)
