"""`do: partition`, `reset`, `latency` and `throttle`. The relay defines what each does to the traffic."""

from faultlab.harness.actions.context import ActionContext


def change_links(action: ActionContext) -> None:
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
