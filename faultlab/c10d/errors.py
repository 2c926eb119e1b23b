"""What the backends' error messages say. It imports no torch, so the checks can read stored runs with it."""

from __future__ import annotations

import re

_REFUSAL_IN_TURN = re.compile(
    r"^(Cannot use ReduceOp|Invalid scalar type|Split sizes |Number of tensor splits )"
)
ABORT_MARK = "aborted by faultlab.recovery"

_REFUSAL = re.compile(
    rf"{_REFUSAL_IN_TURN.pattern}|^ProcessGroupGloo::|(to|must) be contiguous$"
    r"|ProcessGroupGloo\.cpp:\d+\] Check failed|server socket has failed to listen"
)
_TRANSPORT_ERROR = re.compile(
    r"/gloo/|Connection (closed|reset) by peer|Timed out waiting \d+ms|timeout caused pair closure"
    rf"|{re.escape(ABORT_MARK)}"
)


def is_refusal(message: str) -> bool:
    """Whether torch rejected a call's arguments: the program's mistake, whatever became of its peers."""
    return bool(_REFUSAL.search(message))


def is_refusal_at_issue(message: str) -> bool:
    """gloo checks most arguments before it gives an operation a sequence number, and the rest as it runs."""
    return is_refusal(message) and not _REFUSAL_IN_TURN.search(message)


def is_transport_error(message: str) -> bool:
    return bool(_TRANSPORT_ERROR.search(message))
