"""`do: skip` and `do: timeout`. The tap that saw the call knows what to do in its place."""

from faultlab.rank.actions.context import ActionContext


def act(action: ActionContext) -> None:
    assert action.call, "the scenario's rules tie these actions to a call"
    action.call.instead = action.fault.effect.replaces_call
