"""Which of a process's calls a fault can strike."""

from __future__ import annotations

from faultlab.history.model import Call, Process


def calls_as_rank(process: Process) -> list[Call]:
    """From its last `start` on.

    A spawned process is a part of the launcher until it joins a group. It then reaches `start` again, as a
    rank, and only from there do that rank's faults count arrivals.
    """
    starts = [index for index, call in enumerate(process.calls) if call.op == "start"]
    return process.calls[starts[-1] :] if len(starts) > 1 else process.calls
