"""Decides which ways for a rank to end are acceptable, and classifies the errors that ranks end with.

Without a harmful fault, a rank must exit cleanly (`is_clean`). After one, it may also end with an error or a
signal that the fault, its launcher or NCCL's watchdog explains (`is_tolerated`). `expect.ranks` can replace
both rules (`unmet`). An error is explained by where it was raised, not by its text.
"""

from __future__ import annotations

import re

from faultlab.c10d.errors import is_lost_connection, is_timeout
from faultlab.checks.analysis import nccl
from faultlab.checks.analysis.facts import LaunchFacts
from faultlab.history.model import Process
from faultlab.protocol.events import Error, Exit
from faultlab.protocol.plan import INJECTED_MESSAGE
from faultlab.scenario import RankExpect
from faultlab.scenario.placeholders import PATTERN
from faultlab.wording import first_line, inner_errors, listed, quoted

_LAUNCHER_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGKILL")
_SIGNAL_ERRORS = ("KeyboardInterrupt", "SignalException")
_CHECKS_OF_DATA = frozenset({"builtins.AssertionError", "builtins.FloatingPointError"})
_PROGRAMMING_ERRORS = frozenset(
    f"builtins.{kind.__name__}"
    for kind in (
        *(ArithmeticError, AssertionError, AttributeError, ImportError, LookupError, NameError),
        *(RecursionError, SyntaxError, TypeError),
    )
)


def pattern_for(regex: str, process: Process) -> str:
    """Fill in the placeholders of a regex. The run's folder and ports are not recorded, so any will match."""
    known = {None: r"\$\{", "rank": str(process.rank), "workdir": "/.+?", "port": r"\d+"}
    return PATTERN.sub(lambda found: known.get(found[1] and found[1].partition(".")[0], found[0]), regex)


def states_ending(asked: RankExpect) -> bool:
    return bool(asked.exit or asked.raises or asked.match)


def unmet(facts: LaunchFacts, asked: RankExpect, process: Process, end: Exit) -> str | None:
    """Describe the ending that `expect.ranks` asked for if the rank ended otherwise, or else return None."""
    error = process.error
    known = end.code is not None or end.signal
    if asked.exit and known and not has_status(asked.exit, end):
        return f"exit {listed([str(status) for status in asked.exit], 'or')}"
    if asked.raises and not (error and any(_is_instance(error, name) for name in asked.raises)):
        return f"an uncaught {listed(asked.raises, 'or')}"
    if asked.match and not (error and re.search(pattern_for(asked.match, process), error.message)):
        return f"an uncaught exception that matches {quoted(asked.match)}"
    if not asked.exit and end.signal and not _signal_explained(facts, process, end.signal):
        return "the exception alone"
    return None


def has_status(statuses: tuple[int | str, ...], end: Exit) -> bool:
    return end.code in statuses or end.signal in statuses or ("nonzero" in statuses and end.code != 0)


def _is_instance(error: Error, name: str) -> bool:
    """Compare by package and class name only, because torch exports classes under several modules."""
    package, last = name.partition(".")[0], name.rpartition(".")[2]
    if "." not in name and error.type == name:
        return True
    return any(
        base.rpartition(".")[2] == last and ("." not in name or base.startswith(f"{package}."))
        for base in error.bases
    )


def is_clean(process: Process, end: Exit) -> bool:
    return not (end.code or end.signal or process.error)


def chosen_ending(facts: LaunchFacts, process: Process, end: Exit) -> Exit:
    """Return a rank's ending, or the failure that it had chosen before a signal cut its shutdown short."""
    exiting = process.exiting
    if exiting and not process.error and end.signal and exiting.t < facts.harm_s:
        is_overtaken = _signal_explained(facts, process, end.signal)
        return Exit(t=end.t, code=exiting.code) if is_overtaken else end
    return end


def is_tolerated(facts: LaunchFacts, process: Process, end: Exit) -> bool:
    """Return whether a rank may end in this way once a fault has done harm."""
    if process.error and not _error_explained(facts, process, process.error):
        return False
    return end.signal is None or _signal_explained(facts, process, end.signal)


def chain(error: Error | None) -> list[Error]:
    """Return an error followed by its explicit causes."""
    return [error, *chain(error.cause)] if error else []


def is_programming_error(error: Error) -> bool:
    """Return whether an error's class shows a mistake in the code, and no fault caused the error."""
    if any(link.origin for link in chain(error)):
        return False
    return not _PROGRAMMING_ERRORS.isdisjoint(error.bases) or any(map(is_programming_error, error.members))


def _error_explained(facts: LaunchFacts, process: Process, error: Error) -> bool:
    if any(link.origin or _carries_only_faults(facts, link) for link in chain(error)):
        return True
    if _reports_damage(facts, process, error):
        return True
    if (fatal := nccl.watchdog_call(process)) and any(wait.ended == "aborted" for wait in fatal.waits):
        return True  # The watchdog had freed the rank with wrong tensors, just before it ended the process.
    signalled = process.launcher is not None or bool(_injected_signals(facts, process) - {"SIGKILL"})
    return signalled and any(link.type in _SIGNAL_ERRORS for link in chain(error))


def _reports_damage(facts: LaunchFacts, process: Process, error: Error) -> bool:
    """Return whether an error may report corrupted data or a lost child, which raise nothing themselves."""
    left = process.leaving.t if process.leaving else facts.gone_at(process)
    if any(facts.fault(firing).effect.corrupts and firing.t <= left for firing in facts.launch.firings):
        return not is_programming_error(error) or not _CHECKS_OF_DATA.isdisjoint(error.bases)
    lost_child = any(facts.fault(firing).effect.on_children for firing in facts.hits(process, left))
    return lost_child and not is_programming_error(error)


def _carries_only_faults(facts: LaunchFacts, error: Error) -> bool:
    """Return whether faults explain all that a CheckpointException quotes, if only its text is known."""
    inner = [] if error.members else inner_errors(error)
    return bool(inner) and all(_was_injected(facts, e) or _came_from_a_wait(facts, e) for e in inner)


def _was_injected(facts: LaunchFacts, error: Error) -> bool:
    return any(
        fault.effect.raises
        and fault.error.rpartition(".")[2] == error.type
        and (fault.message or INJECTED_MESSAGE).strip() == error.message
        for fault in map(facts.fault, facts.launch.firings)
    )


def _came_from_a_wait(facts: LaunchFacts, error: Error) -> bool:
    gist = first_line(error.message)
    return any(wait.error and first_line(wait.error) == gist for wait in facts.launch.waits)


def _injected_signals(facts: LaunchFacts, process: Process) -> set[str]:
    sent = {name for firing in facts.hits(process) if (name := facts.fault(firing).effect.signal)}
    sent |= {name for _, name in process.sent}
    outlasted_grace = any(process in firing.killed for firing in facts.launch.firings)  # of a `preempt`
    return sent | {"SIGKILL"} if outlasted_grace else sent


def _signal_explained(facts: LaunchFacts, process: Process, signal: str) -> bool:
    if signal == "SIGINT" and process.error and process.error.type == "KeyboardInterrupt":
        return True  # This is how Python ends after that exception.
    if signal in _injected_signals(facts, process) or ended_by_launcher(facts, process):
        return True
    return nccl.watchdog_call(process) is not None or nccl.ended_by_monitor(process)


def ended_by_launcher(facts: LaunchFacts, process: Process) -> bool:
    if process.launcher is None or process.exit is None:
        return False
    if process.error and process.error.type in _SIGNAL_ERRORS:
        return process.exit.signal in (None, *_LAUNCHER_SIGNALS)
    senders = {
        s.sender for s in facts.launch.signals if s.target is process and s.signal == process.exit.signal
    }
    is_self_inflicted = process in senders or bool(process.leaving and process.leaving.how == "forced")
    # A handler may tidy up and then send the launcher's signal again.
    if any(sender.role == "launcher" for sender in senders):
        return True
    # A launcher such as a shell forwards the signals that faults send to it.
    launchers = (p for p in facts.launch.processes if p.role == "launcher" and p.launcher == process.launcher)
    forwarded = {signal for launcher in launchers for signal in _injected_signals(facts, launcher)}
    is_launcher_signal = process.exit.signal in (*_LAUNCHER_SIGNALS, *forwarded)
    return is_launcher_signal and (not is_self_inflicted or bool(senders - {process}))


_PATH = re.compile(r"(?<![\w.])/[^\s'\"]+")
_NUMBERS = re.compile(r"0x[0-9a-f]+|\b(?=[a-f]*\d)[0-9a-f]{8,}\b|-?\d+(?:\.\d+)*(?:e[-+]?\d+)?")
_BRACED = re.compile(r"\{.*\}")
_SEVERAL = re.compile(r"N(?:[,\s]+N)+")


def scrubbed(text: str) -> str:
    """Replace the parts of a message that vary between runs: paths, data in braces, and all numbers."""
    line = _BRACED.sub("{}", first_line(text))
    return _SEVERAL.sub("N", _NUMBERS.sub("N", _PATH.sub("PATH", line)))


def kind_of(error: Error) -> str:
    """Return an error's part in a signature, which is the same in every run and at every world size."""
    if inner := inner_errors(error):
        return f"{error.type}: " + ", ".join(sorted(set(map(kind_of, inner))))
    if error.origin == "communication":
        if is_lost_connection(error.message):
            return "connection lost"
        if is_timeout(error.message):
            return "timed out"
    return f"{error.type}: {scrubbed(error.message)}"
