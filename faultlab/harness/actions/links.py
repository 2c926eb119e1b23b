"""`do: partition`, `reset`, `latency` and `throttle`. What each does to traffic is the relay's business."""

from faultlab.harness.actions.context import Blow


def act(blow: Blow) -> None:
    network = blow.stage.network
    assert network, "a launch with a network fault has a relay"
    duration_s = blow.fault.options["duration"]

    def heal(rule: int) -> None:
        network.remove(rule)
        blow.note_over()

    def start_clock(rule: int) -> None:
        if duration_s is not None:
            blow.later(duration_s, blow.child, lambda: heal(rule))

    def on_spent(rule: int) -> None:
        if blow.take_effect():
            network.begin(rule)
            start_clock(rule)

    rule = network.add(blow.fault, blow.child, on_spent)
    if blow.fault.link_bytes is None:
        start_clock(rule)
