"""The types in which the checks report their results."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from faultlab import codes
from faultlab.history.model import Call, Process
from faultlab.protocol.events import Site

Severity = Literal["failure", "warning"]
# A cause for which an audit can look in the source: ranks set other learning rates, or checkpoints are
# sorted by their names as text.
Clue = Literal["rates differ", "sorted as text"]
ValueProblem = Literal["missing", "unequal", "too_low", "too_high"]

TO_CHANGE = "this is the line to change"


class Place(NamedTuple):
    """A line of the program, and what a report says about it."""

    label: str  # An example is "the checkpoint was saved here".
    site: Site
    library: Site | None = None


@dataclass(frozen=True)
class Finding:
    """One thing that went wrong, however many ranks it happened to."""

    check: str
    launch: int  # from 1
    message: str  # one sentence, cause first
    code: str = ""  # the public name of this kind of finding, such as "torn-checkpoint"
    severity: Severity = "failure"
    site: Site | None = None  # the line to change, if the evidence shows one
    library: Site | None = None  # the line of a library, such as Trainer, that `site` had called
    ranks: tuple[int, ...] = ()  # the ranks that it affected
    culprits: tuple[int, ...] = ()  # the ranks that caused it
    t: float = 0.0  # when the failure began, in seconds since the start of the launch
    processes: tuple[Process, ...] = ()
    culprit_processes: tuple[Process, ...] = ()
    calls: tuple[Call, ...] = ()  # the evidence
    detail: tuple[str, ...] = ()  # further lines for the report
    hint: str | None = None
    consequence: bool = False  # true if an earlier finding explains this one
    signature: str = ""  # equal for the same failure in another run, or at another world size
    value_problem: ValueProblem | None = None  # for a value that is missing or not as `expect.values` says
    clue: Clue | None = None
    own_title: str = ""  # This is set if one code stands for several things.
    places: tuple[Place, ...] = ()  # If no line to change is known, the mistake may be near one of these.

    @property
    def title(self) -> str:
        """A few words that say what went wrong."""
        return self.own_title or codes.title(self.code)

    @property
    def place_to_change(self) -> Place | None:
        """The `site`, or else the line at which a culprit raised an exception by mistake."""
        if self.site:
            return Place(TO_CHANGE, self.site, self.library)
        # An exception is no mistake if a fault or a peer caused it, or if it only reports a problem.
        for error in (process.error for process in self.culprit_processes if self.check == "outcome"):
            if error and error.site and not (error.origin or error.on_purpose):
                return Place(f"the {error.type} was raised here", error.site, error.library)
        return None


class Untested(NamedTuple):
    """Something that was asked for and not tested, so that the result cannot be a pass.

    Code that reacts to a particular case compares `code`, and `message` is only for the user. Reasons of the
    same kind share a code: for example, "nothing-to-check" is for any expectation that applied to nothing,
    "not-observed" for a fact that the history lacks, and "starved" for a deadline that an overloaded machine
    may have caused the run to miss.
    """

    code: str
    message: str


class Note(NamedTuple):
    """A remark on something that a check left out. It does not change the verdict."""

    text: str


class Routine(str):
    """A note on how runs were made that asks nothing of the user. A terminal shows it only with `-v`."""

    __slots__ = ()


class Checked(NamedTuple):
    """Something that a check really compared, in a few words for the list after PASSED."""

    text: str


class ResumeCost(NamedTuple):
    """What a relaunch or restart cost. A field is None if the history does not show it."""

    steps_lost: int | None
    seconds: float | None  # from the fault until the job had done a step again
    resumed_from: int | None  # the steps that it did not repeat


@dataclass(frozen=True)
class Judgement:
    """The verdict on a whole run."""

    verdict: Literal["pass", "fail", "invalid"]
    findings: tuple[Finding, ...] = ()  # the first cause first
    untested: tuple[Untested, ...] = ()  # why the run is invalid
    notes: tuple[str, ...] = ()
    recovery: ResumeCost | None = None
    warnings: tuple[Finding, ...] = ()  # These do not change the verdict.
    needs_real_gpus: bool = False  # `untested` names what could not be simulated, and the run is skipped
    checked: tuple[str, ...] = ()  # what the checks really compared

    @property
    def reasons(self) -> tuple[str, ...]:
        """Return the messages that say why the run is invalid."""
        return tuple(reason.message for reason in self.untested)
