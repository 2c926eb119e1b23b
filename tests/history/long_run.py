"""Writes the history of a long training loop, without holding it in memory."""

import json

from faultlab.history.reader import HISTORY_FILE
from faultlab.protocol.events import HISTORY_VERSION
from tests.history.builder import TIMED_OUT, WORLD, Story, site

STEP_S = 0.001
_FORM = 1_000_000  # above the numbers that a Story gives


def write_long_run(folder, steps, *, ranks=2, blocks=False, killed=False):
    """Each step is an all_reduce. With `killed`, rank 1 is killed after the last, and the others time out.

    With `blocks`, a call and its wait are one event. The loop is written rank by rank, which is as far from
    the order of time as the harness can leave it.
    """
    story = Story(ranks, timeout=2.0)
    detail = {"dtype": "float32", "shapes": [[4]]}
    for p in story.world:
        form = {"op": "all_reduce", "thread": 1, "detail": detail, "group": WORLD, "site": site(31)}
        story.emit("form", p, n=_FORM, timeout=2.0, asked=2.0, **form)
    before, start_s = len(story.events), story.now + STEP_S
    story.sleep((steps + 1) * STEP_S)
    if killed:
        story.fault(0, 1, at="all_reduce")
        story.exit(1, signal="SIGKILL")
        waits = [story.block(p, "all_reduce") for p in story.world if p != 1]
        story.sleep(2)
        story.fail(*waits, error=TIMED_OUT)
    else:
        for p in story.world:
            story.value(p, "loss", 0.5)
    story.end()
    with (folder / HISTORY_FILE).open("wb") as file:
        file.write(b'{"version":%d}\n' % HISTORY_VERSION)
        file.writelines(map(_line, story.events[:before]))
        for p in story.world:
            file.writelines(_step(p, step, start_s + step * STEP_S, blocks) for step in range(steps))
        file.writelines(map(_line, story.events[before:]))


def _line(event):
    return json.dumps(event | {"t": round(event["t"], 6)}, separators=(",", ":")).encode() + b"\n"


def _step(p, step, t, blocks):
    n = _FORM + 1 + 2 * step
    if blocks:
        begun = f'{{"e":"block","t":{t:.6f},"p":{p},"n":{n + 1},"form":{_FORM}}}\n'
    else:
        begun = (
            f'{{"e":"call","t":{t:.6f},"p":{p},"n":{n},"form":{_FORM}}}\n'
            f'{{"e":"wait","t":{t + 1e-5:.6f},"p":{p},"n":{n + 1},"call":{n},"thread":1001,"timeout":2.0}}\n'
        )
    return f'{begun}{{"e":"return","t":{t + 5e-4:.6f},"p":{p},"wait":{n + 1},"ended":"completed"}}\n'.encode()
