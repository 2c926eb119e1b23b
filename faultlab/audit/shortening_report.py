"""Tells the user how a job was shortened, or why it could not be and what to type next."""

from __future__ import annotations

import math
import shlex
from collections.abc import Sequence

from faultlab.audit.option_roles import Role
from faultlab.audit.options import words_for
from faultlab.audit.pace import FEW_STEPS, Pace, is_complete
from faultlab.audit.shorter_values import Values
from faultlab.checks.printed_errors import printed_error
from faultlab.checks.validity import out_of_memory
from faultlab.findings import Untested
from faultlab.runner.result import Run
from faultlab.scenario import Scenario
from faultlab.scenario.masking import secrets_of
from faultlab.wording import counted, error_text, first_line, listed

_MOST_SIZES = 8
_BY_HAND = "lower its steps to about ten, with a save every few"


def adopted(first: Run, before: Pace, saves: int, values: Values, after: Pace, scenario: Scenario) -> str:
    """Return the note for a job that has been shortened. `scenario` has the new values."""
    more = scenario.stop_after.saves if scenario.stop_after and scenario.stop_after.saves != saves else None
    changes = _changes(before, values, after, scenario, more)
    return f"the audit shortened the job, as {_trouble(first, before, saves)}. {changes}"


def saves_more(before: Pace, values: Values, after: Pace, scenario: Scenario) -> str:
    """Return the note for a job that ended too soon for its interval, and has got a shorter one."""
    done = f"{counted(before.steps, 'step')} and {counted(len(before.saves), 'save')}"
    changes = _changes(before, values, after, scenario, None)
    return f"the audit made the job save more often, as it ended after {done}. {changes}"


def _changes(before: Pace, values: Values, after: Pace, scenario: Scenario, saves: int | None) -> str:
    old = before.options.all
    changes = [
        f"`{_words(before, {name: value})}` (was {_shown(old[name]['value'])})"
        for name, value in values.items()
    ]
    return (
        f"It set {listed(changes)}. {_coverage(after)}. To keep or change these values, audit this command"
        f"{f' with --saves {saves}' if saves else ''}: {_command(scenario)}"
    )


def outcome(run: Run, pace: Pace) -> str:
    """Say what a trial did that was not adopted."""
    if not run.history.launches:
        return first_line(run.reasons[0])
    launch = run.history.launches[0]
    done = f"{counted(pace.steps, 'step')} and {counted(len(pace.saves), 'save')}"
    if launch.out_of_memory:
        return "it ran out of memory"
    if any(weights.non_finite for rank in launch.ranks for weights in rank.state.weights):
        return "its weights were not finite"
    if not is_complete(run):
        return f"it was cut off after {done}" + (
            f", at {_duration(pace.step_s)} a step" if pace.step_s else ""
        )
    if run.verdict == "pass":
        return f"it ended after {done}"
    errors = filter(None, (process.error or printed_error(process) for process in launch.ranks))
    causes = [*map(error_text, errors), *(finding.message for finding in run.findings), *run.reasons]
    return f"it failed ({first_line(run.refusal or causes[0])})"


def refusal(
    first: Run,
    before: Pace,
    latest: Pace,
    tried: Sequence[tuple[Values, str]],
    best: Scenario,
    *,
    ends_unsaved: bool,
) -> Untested:
    """Explain that no trial has worked. `best` has the values that came closest."""
    sentences = [_what_happened(first, before)]
    sentences += [
        f"With {f'`{_words(before, values)}`' if values else 'its own values'}, {what}"
        for values, what in tried
    ]
    is_too_large = first.history.launches[0].out_of_memory or latest.steps < FEW_STEPS
    if ends_unsaved:
        sentences.append(
            "Give it a save every few steps. If it is not meant to save, audit this command: "
            + _command(best)
        )
        return Untested("too-long", ". ".join(sentences))
    if not is_too_large:
        sentences.append(_for_rare_saves(latest))
    if latest.steps < 2 and not first.history.launches[0].out_of_memory:
        sentences.append("If it is only slow to start, raise --time-limit")
    if is_too_large:
        sizes = _sizes(before)
        sentences.append(
            f"Make the model smaller: {sizes}" if sizes else f"Make the model smaller, and {_BY_HAND}"
        )
    if best != first.scenario.replace(expect=best.expect) and is_too_large:
        sentences.append(f"Start from this command: {_command(best)}")
    return _refused(first, ". ".join(sentences))


def untried(first: Run, pace: Pace, guess: Values, scenario: Scenario) -> Untested:
    """Explain that the job is not shortened, as it can reach files or servers of the user's."""
    if not guess:
        return refusal(first, pace, pace, (), scenario, ends_unsaved=False)
    return _refused(
        first,
        f"{_what_happened(first, pace)}. `{_words(pace, guess)}` may shorten it. That was not tried, as the "
        "sandbox is off or has exceptions, and a job that saves more often may replace or delete your "
        f"checkpoints. If it cannot, audit this command: {_command(scenario)}",
    )


def _refused(first: Run, message: str) -> Untested:
    shortage = out_of_memory(first.history)
    return Untested(shortage.code if shortage else "too-long", message)


def _what_happened(first: Run, pace: Pace) -> str:
    if first.history.launches[0].out_of_memory:
        return "the job was stopped, as it was about to take the last of the memory"
    done = f"{counted(pace.steps, 'step')} and {counted(len(pace.saves), 'save')}"
    text = f"the job was cut off after {_duration(first.seconds)}, with {done}"
    if pace.step_s:
        text += f", at {_duration(pace.step_s)} a step"
    return f"{text}; an audit runs it dozens of times"


def _trouble(first: Run, pace: Pace, saves: int) -> str:
    if first.history.launches[0].out_of_memory:
        return "it did not fit in memory"
    seconds = pace.seconds_needed(saves)
    if is_complete(first):
        return f"each run would train for {_duration(pace.training_s)}"
    if pace.step_s and pace.steps_needed(saves) and math.isfinite(seconds):
        return f"each run would train for about {_duration(seconds)}"
    return f"it had made {counted(len(pace.saves), 'save')} after {_duration(first.seconds)}"


def _coverage(pace: Pace) -> str:
    """Say which kinds of save a trial has made, and which it has not."""
    if not pace.saves:
        return "It saves nothing, as with its own values"
    if pace.saves == (pace.steps,):
        return "It then saves only at its end, so any save that a longer run would make was not tested"
    ends = set(pace.epoch_ends)
    kinds = {
        "at an epoch's end": not ends.isdisjoint(pace.saves),
        "inside a later epoch": any(
            min(ends, default=save) < save < pace.steps for save in {*pace.saves} - ends
        ),
        "past a rotation": pace.has_rotated,
    }
    steps = listed([f"{save:,}" for save in pace.saves[:FEW_STEPS]])
    text = f"It then saves after step{'s' if len(pace.saves) > 1 else ''} {steps}"
    if seen := [kind for kind, is_seen in kinds.items() if is_seen]:
        text += f", which puts a save {listed(seen)}"
    if unseen := [kind for kind, is_seen in kinds.items() if not is_seen]:
        text += f"; no save {listed(unseen, 'or')} was seen"
    return text


def _for_rare_saves(pace: Pace) -> str:
    if not (pace.samples and pace.epoch_steps and pace.epoch_steps > pace.steps):
        return f"To shorten it yourself, {_BY_HAND}"
    return (
        f"An epoch has {pace.samples:,} samples: if the job saves only at an epoch's end, give it a data "
        f"set of about {16 * pace.ranks} and a batch size of 4. Otherwise {_BY_HAND}"
    )


def _sizes(pace: Pace) -> str:
    options = [*pace.options[Role.MODEL_SIZE], *pace.options[Role.SEQUENCE_LENGTH]]
    options.sort(key=lambda option: option["value"] is None)
    shown = [f"`{option['name']}` ({_shown(option['value'])})" for option in options[:_MOST_SIZES]]
    return f"{listed(shown)} look{'s' if len(shown) == 1 else ''} like its size" if shown else ""


def _words(pace: Pace, values: Values) -> str:
    options = pace.options.all
    return shlex.join(word for name, value in values.items() for word in words_for(options[name], value))


def _command(scenario: Scenario) -> str:
    commands = scenario.command or (scenario.run or (),)
    return secrets_of(scenario).mask(" and ".join(map(shlex.join, commands)))


def _shown(value: object) -> str:
    return "not set" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"
