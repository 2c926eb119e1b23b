"""Recovers the exception of a rank whose entry point caught it, printed it and exited, as hydra does."""

from __future__ import annotations

import re

from faultlab.history.model import Process
from faultlab.observe.sites import is_users
from faultlab.protocol.events import Error, Site
from faultlab.wording import without_ansi

_HEADER = "Traceback (most recent call last):\n"
_TAIL_BYTES = 64 << 10  # The traceback of a deep stack is longer than the tail that reports show.
_FRAME = re.compile(r'^ +File "(.+)", line (\d+)', re.MULTILINE)
_EXCEPTION = re.compile(r"^(?:\w+\.|<locals>\.)*(\w+)(?:: (.*(?:\n[ \t]+\S.*)*))?$", re.MULTILINE)


def printed_error(process: Process) -> Error | None:
    """Return the last exception that a rank printed, if the rank then failed with no uncaught one."""
    if process.error or not (process.exit and process.exit.code):
        return None
    stdout, stderr = map(without_ansi, process.output.tails(_TAIL_BYTES))
    _, header, text = (stderr if _HEADER in stderr else stdout).rpartition(_HEADER)
    exception = _EXCEPTION.search(text)
    if not (header and exception):
        return None
    sites = [Site(file, int(line)) for file, line in _FRAME.findall(text[: exception.start()])]
    site = next((site for site in reversed(sites) if is_users(site.file)), None)
    return Error(exception[1], exception[2] or "", traceback=header + text[: exception.end()], site=site)
