"""A forced exit that leaves no group or store behind."""

import os
from typing import NoReturn

from faultlab.recovery.durations import Duration, seconds
from faultlab.recovery.teardown import exit_after_teardown


def forced_exit(code: int, *, grace: Duration = 5.0) -> NoReturn:
    """Aborts and deletes every group, releases every store, flushes output, and calls `os._exit(code)`.

    Any thread may call it; the others stop where they are. What is left after `grace` is named on standard
    error, and the process exits all the same.
    """
    if not isinstance(code, int):
        raise TypeError(f"code must be an exit status from 0 to 255, not {code!r}")
    if not -255 <= code <= 255:  # 256 would pass for success
        raise ValueError(f"code must be an exit status from 0 to 255, not {code!r}")
    exit_after_teardown(code, seconds("grace", grace, may_be_zero=True), _report)


def _report(remained: list[str]) -> None:
    if remained:
        # Not through logging or sys.stderr, whose locks a stopped thread may hold.
        os.write(
            2, f"faultlab: the forced exit is not clean: {'; '.join(remained)}\n".encode(errors="replace")
        )
