"""Keeps `torch.compile` from tracing the taps, as it would any Python that a compiled function calls."""

from __future__ import annotations

import sys

RULES = "torch._dynamo.trace_rules"


def hide_taps() -> None:
    """Call it once `RULES` has been imported. The program's code that a tap calls is still compiled."""
    sys.modules[RULES].add("faultlab")
