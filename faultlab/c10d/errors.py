"""What the backends' error messages say. It imports no torch, so the checks can read stored runs with it."""

from __future__ import annotations

import re

_REFUSAL = re.compile(
    r"^(ProcessGroupGloo::|Cannot use ReduceOp|Invalid scalar type|Split sizes )|to be contiguous$"
    r"|ProcessGroupGloo\.cpp:\d+\] Check failed"
)


def is_refusal(message: str) -> bool:
    """Whether torch rejected a call's arguments: the program's mistake, whatever became of its peers."""
    return bool(_REFUSAL.search(message))
