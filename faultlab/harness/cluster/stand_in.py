"""Stands in for `hostname`, `srun` and the other commands that `commands.py` answers.

It is run as a script with `python -I -S`, so that it starts fast and joins no launch.
"""

from __future__ import annotations

import os
import signal
import sys
from typing import Any

_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def main() -> int:
    sys.path.insert(0, os.path.abspath(os.path.join(__file__, *[os.pardir] * 4)))
    from faultlab.protocol import wire
    from faultlab.protocol.plan import CONTROL_SOCKET

    folder, *argv = sys.argv[1:]

    def ask(request: str, **fields: Any) -> wire.Message:
        connection = wire.connect(os.path.join(folder, CONTROL_SOCKET))
        connection.send(ask=request, pid=os.getpid(), **fields)
        return connection.reply()

    for number in _PASSED_ON if argv[0] == "srun" else ():
        signal.signal(number, lambda number, _: ask("srun_signal", signal=number))
    try:
        answer = ask("command", argv=argv, env=dict(os.environ), cwd=os.getcwd())
    except (OSError, EOFError):  # The launch is over.
        return 1
    for stream, name in ((sys.stdout, "stdout"), (sys.stderr, "stderr")):
        stream.buffer.write(os.fsencode(answer.get(name, "")))
    return int(answer.get("status", 0))


if __name__ == "__main__":
    sys.exit(main())
