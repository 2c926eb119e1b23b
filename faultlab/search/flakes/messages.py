"""Finds the exception in a failure's message, which often quotes the traceback of a rank."""

from __future__ import annotations

import itertools
import re

from faultlab.c10d.errors import without_rank_prefix
from faultlab.history.model import Site
from faultlab.observe.sites import is_users
from faultlab.wording import first_line

_TRACEBACK = "Traceback (most recent call last):"
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_FRAME = re.compile(r' +File "(.+)", line (\d+)')
_MARGIN = re.compile(r"^E {3}", re.MULTILINE)  # pytest's


def exception_in(message: str) -> str:
    """The one that ends the first chain of tracebacks; with no traceback, the first line."""
    found, is_inside, may_go_on = None, False, True
    marked = [_MARGIN.sub("", line) for line in message.splitlines() if _MARGIN.match(line)]
    lines = [without_rank_prefix(line) for line in marked or message.splitlines()]
    for line in lines:
        if line.startswith(_TRACEBACK):
            if not may_go_on:
                break
            is_inside, may_go_on = True, False
        elif is_inside and line.strip() and not line[0].isspace():
            found, is_inside = line, False
        may_go_on |= line.startswith(_CHAINED)
    return first_line(found or "\n".join(lines))


def site_in(text: str) -> Site | None:
    """The user's innermost line in the first traceback that has any."""
    for traceback in text.split(_TRACEBACK)[1:]:
        frames = itertools.takewhile(
            lambda line: line.startswith(" "), _MARGIN.sub("", traceback).splitlines()[1:]
        )
        found = filter(None, map(_FRAME.match, frames))
        if own := [Site(frame[1], int(frame[2])) for frame in found if is_users(frame[1])]:
            return own[-1]
    return None
