"""What an action is given."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from faultlab.observe.observer import ObservedCall
from faultlab.protocol.plan import FaultPlan

if TYPE_CHECKING:
    from faultlab.rank.recording.recorder import Recorder


@dataclass(frozen=True)
class ActionContext:
    """One firing of a fault."""

    recorder: Recorder
    fault: FaultPlan
    call: ObservedCall | None  # None for a fault that only `follows`
