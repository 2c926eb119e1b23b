"""Runs the program of a plan: in a process that faultlab has started itself."""

from __future__ import annotations

import os
import signal
import sys
from typing import NoReturn

import torch.distributed as dist

from faultlab.protocol.plan import Plan
from faultlab.rank.startup import function, script, session
from faultlab.system.loopback import LOOPBACK


def run(plan: Plan) -> NoReturn:
    program = plan.program
    assert program
    if program.kind == "script":
        script.prepare(program.argv)
        script.run(session.begin(plan), program.argv)
    recorder = session.begin(plan)
    if program.kind == "function":
        function.run(recorder, program)
    _store = dist.TCPStore(LOOPBACK, int(os.environ["MASTER_PORT"]), is_master=True, wait_for_workers=False)
    while True:
        signal.pause()


def run_cold() -> NoReturn:
    run(Plan.read(sys.argv.pop()))
