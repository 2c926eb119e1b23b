"""`do: skip` and `do: timeout`. The tap that saw the call knows what to do in its place."""

from faultlab.rank.actions.context import Shot


def act(shot: Shot) -> None:
    assert shot.call, "the scenario's rules tie these actions to a call"
    shot.call.instead = shot.fault.do
