"""What a job achieved across its launches and restarts, and how that compares with an uninterrupted run."""

from faultlab.checks.analysis.recovery.differences import Difference, differences
from faultlab.checks.analysis.recovery.figures import recovery_of
from faultlab.checks.analysis.recovery.files import Change, File, Folder, Read
from faultlab.checks.analysis.recovery.job import FinalState, Job, has_succeeded
from faultlab.checks.analysis.recovery.judging import (
    NOTHING_TO_RESUME,
    RELAUNCH_SKIPPED,
    comparison_of,
    needs_relaunch,
)
from faultlab.checks.analysis.recovery.reference import NOT_COMPARABLE, Comparison, Reference, reference_of
from faultlab.checks.analysis.recovery.saves import Save

__all__ = [
    "NOTHING_TO_RESUME",
    "NOT_COMPARABLE",
    "RELAUNCH_SKIPPED",
    "Change",
    "Comparison",
    "Difference",
    "File",
    "FinalState",
    "Folder",
    "Job",
    "Read",
    "Reference",
    "Save",
    "comparison_of",
    "differences",
    "has_succeeded",
    "needs_relaunch",
    "recovery_of",
    "reference_of",
]
