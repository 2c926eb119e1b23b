"""Runs the program of a plan: in a process that faultlab has started itself."""

from __future__ import annotations

import os
import signal
import sys
from typing import NoReturn

from faultlab.c10d import library
from faultlab.protocol.plan import Plan
from faultlab.rank.startup import function, script, session


def run(plan: Plan) -> NoReturn:
    program = plan.program
    assert program
    if program.kind == "script":
        script.prepare(program.argv)
        script.run(session.begin(plan), program.argv)
    recorder = session.begin(plan)
    if program.kind == "function":
        function.run(recorder, program)
    _store = library.serve_store(int(os.environ["MASTER_PORT"]))
    while True:
        signal.pause()


def run_cold() -> NoReturn:
    run(Plan.read(sys.argv.pop()))
