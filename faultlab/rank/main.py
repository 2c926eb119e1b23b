"""Runs the program of a plan: in a process that faultlab has started itself."""

from __future__ import annotations

import json
import os
import signal
import sys
from typing import NoReturn

from faultlab.protocol.plan import Plan
from faultlab.rank import script, session


def run(plan: Plan) -> NoReturn:
    program = plan.program
    assert program
    if program.kind == "script":
        script.prepare(program.argv)
        script.run(session.begin(plan), program.argv)
    import torch.distributed as dist

    from faultlab.rank import function

    recorder = session.begin(plan)
    if program.kind == "function":
        function.run(recorder, program)
    _store = dist.TCPStore(
        "127.0.0.1", int(os.environ["MASTER_PORT"]), is_master=True, wait_for_workers=False
    )
    while True:
        signal.pause()


def read_plan(path: str) -> Plan:
    with open(path, "rb") as file:
        return Plan.parse(json.load(file))


def run_cold() -> NoReturn:
    run(read_plan(sys.argv.pop()))
