"""`do: partition`, `reset`, `latency` and `throttle`. What each does to traffic is defined in the relay."""

from faultlab.harness.actions.context import ActionContext


def act(action: ActionContext) -> None:
    network = action.context.network
    assert network, "a launch with a network fault has a relay"
    duration_s = action.fault.options["duration"]

    def heal(rule: int) -> None:
        network.remove(rule)
        action.note_over()

    def start_clock(rule: int) -> None:
        if duration_s is not None:
            action.later(duration_s, action.child, lambda: heal(rule))

    def on_spent(rule: int) -> None:
        if action.take_effect():
            network.begin(rule)
            start_clock(rule)

    rule = network.add(action.fault, action.child, on_spent)
    if action.fault.link_bytes is None:
        start_clock(rule)
