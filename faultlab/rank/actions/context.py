"""The argument that every action's function takes."""

from typing import NamedTuple

from faultlab.observe.observer import ObservedCall
from faultlab.protocol.plan import FaultPlan
from faultlab.rank.recording.recorder import Recorder


class ActionContext(NamedTuple):
    """One firing of a fault."""

    recorder: Recorder
    fault: FaultPlan
    call: ObservedCall | None  # None for a fault that has no point, and only `follows` another
