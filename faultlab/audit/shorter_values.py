"""Lists the values for a job's options that may shorten it, the likeliest first.

There are two ways, which `shortening` combines and tries: lighter steps, and fewer steps between saves. Each
guess brings along the values that must change with it. A shorter job needs a shorter warm-up, for example,
and whatever the job used to do just before each save must still be done before each one.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from faultlab.audit.option_roles import Options, Role, counts, number_of
from faultlab.audit.pace import FEW_STEPS, Pace
from faultlab.protocol.options import Option

Values = dict[str, object]  # by the option's name

# With these, the job saves inside its first epoch, at that epoch's end, and inside the second. The third
# save replaces the first.
_INTERVAL, _EPOCH_STEPS, _KEPT_SAVES = 2, 4, 2
_STEPS, _EPOCHS = 8, 3
_ACCUMULATION = 2  # The job still accumulates, and an even interval falls between steps in either unit.
_MOST_SAVES = 6
_LARGEST_BATCH = 512
_MOST_UNKNOWN, _LEAST_UNKNOWN_VALUE = 2, 20


class Schedule(NamedTuple):
    """Values with which the job may save sooner."""

    values: Values
    saves: int = 0  # So many saves would reach the second epoch.


def batch_sizes(ranks: int) -> list[int]:
    """Return the sizes to try, if the job rejects each. It may divide one among its ranks, or need pairs."""
    return sorted({2, max(4, 2 * ranks), 8 * ranks})


def lighter(options: Options, ranks: int, size: int) -> Values:
    """Return the values for steps and evaluations with batches of this size."""
    values = _at_most(options.in_use(Role.BATCH_SIZE), size)
    values |= _at_most(options.in_use(Role.ACCUMULATION), min(size, _ACCUMULATION))
    values |= _at_most(options.in_use(Role.WORKERS), 1)
    samples = min(size, options.number(Role.BATCH_SIZE, size)) * ranks
    tokens = samples * options.number(Role.SEQUENCE_LENGTH, 1)
    for option in options[Role.TOTAL_BATCH_SIZE]:
        if counts(option, "token") and options.in_use(Role.SEQUENCE_LENGTH):
            values |= _at_most([option], tokens)  # If it is off, the job computes a large one.
        elif number_of(option) > 0:
            values |= _at_most([option], samples * _after(values, options, Role.ACCUMULATION))
    for option in options.in_use(Role.EVAL_SIZE):
        is_in_samples = counts(option, "sample") or counts(option, "example")
        values |= _at_most(
            [option], tokens if counts(option, "token") else samples if is_in_samples else size
        )
    return values


def schedules(pace: Pace, light: Values, budget_s: float) -> list[list[Schedule]]:
    """Return the guesses for a job that has `light` too. Each has variants, for a job that rejects it."""
    options = pace.options
    used = options.in_use(Role.SAVE_INTERVAL)
    unused = [option for option in options[Role.SAVE_INTERVAL] if option not in used]
    guesses = [_with_interval(option, pace, light, budget_s) for option in used]
    if epoch := _short_epoch(pace, light, math.inf):  # The job may save at the end of each epoch.
        guesses.append([Schedule(epoch | _rotation(options)), Schedule(epoch)])
    guesses += [_with_interval(option, pace, light, budget_s) for option in unused]
    if not options[Role.SAVE_INTERVAL]:  # The job may save whenever it evaluates.
        guesses += [
            _with_interval(each, pace, light, budget_s) for each in options.in_use(Role.EVAL_INTERVAL)
        ]
    guesses += [[Schedule(values)] for values in _lengths(pace, budget_s)]
    unknown = [option for option in options[Role.UNKNOWN] if option["kind"] == "int"]
    unknown = [option for option in unknown if number_of(option) >= _LEAST_UNKNOWN_VALUE]
    if not options[Role.SAVE_INTERVAL]:  # An interval is a round number, and is less than the job's length.
        round_numbers = sorted((each for each in unknown if number_of(each) % 10 == 0), key=number_of)
        guesses += [[Schedule({option["name"]: _INTERVAL})] for option in round_numbers[:_MOST_UNKNOWN]]
    return [variants for guess in guesses if (variants := _distinct(guess, options))]


def _with_interval(option: Option, pace: Pace, light: Values, budget_s: float) -> list[Schedule]:
    options = pace.options
    base: Values = {each["name"]: "steps" for each in options[Role.SAVE_STRATEGY] if each["value"] == "epoch"}
    if counts(option, "epoch"):
        plain = _at_most([option], 1)
        return [Schedule(plain | _short_epoch(pace, light, math.inf) | _rotation(options)), Schedule(plain)]
    base |= _at_most([each for each in options.in_use(Role.ACCUMULATION) if each["name"] not in light], 2)
    if options.number(Role.ACCUMULATION, 1) > _ACCUMULATION and options.in_use(Role.TOTAL_BATCH_SIZE):
        base = {name: value for name, value in base.items() if value == "steps"}  # The two must agree.
    accumulation = _after(light | base, options, Role.ACCUMULATION)

    def every(steps: int, *roles: Role) -> Values:
        """Change the intervals in these roles too, if each save has so far come right after theirs."""
        others = (other for role in roles for other in options.in_use(role) if not counts(other, "epoch"))
        old = number_of(option)
        aligned = [each for each in others if old and old % number_of(each) == 0 and steps % number_of(each)]
        aligned = [each for each in aligned if old > 0 and number_of(each) >= 1]
        return {each["name"]: steps for each in (option, *aligned)} | base

    shortest = max(_INTERVAL, accumulation)
    interval, saves, epoch = shortest, 0, Values()
    if fitted := _fitted(_epoch_steps(pace, light | base), accumulation, pace, light, budget_s):
        interval, saves = fitted
    else:
        epoch = _short_epoch(pace, light | base, budget_s)
    both = Role.OTHER_INTERVAL, Role.EVAL_INTERVAL
    return [
        Schedule(every(interval, *both) | epoch | _rotation(options), saves),
        Schedule(every(shortest, *both)),
        Schedule(every(shortest, Role.OTHER_INTERVAL)),
    ]


def _fitted(
    epoch: int | None, accumulation: int, pace: Pace, light: Values, budget_s: float
) -> tuple[int, int] | None:
    """Return an interval and a number of saves that fit the job's own epoch, if that is short enough."""
    if not epoch or epoch > 6 * _EPOCH_STEPS or (not light and 2 * epoch * pace.step_s > budget_s):
        return None
    for parts in range(2, _MOST_SAVES):
        if epoch % (parts * accumulation) == 0:
            return epoch // parts, parts + 1
    return None


def _short_epoch(pace: Pace, light: Values, budget_s: float) -> Values:
    """Return values that make an epoch a few steps long: by its own option, or else by larger batches."""
    options, epoch = pace.options, _epoch_steps(pace, light)
    if epoch and epoch <= _EPOCH_STEPS:
        return {}
    batches = _EPOCH_STEPS * _after(light, options, Role.ACCUMULATION)
    size = _after(light, options, Role.BATCH_SIZE, default=pace.samples_in_step or 2)
    values: Values = {option["name"]: batches for option in options[Role.EPOCH_BATCHES][:1]}
    if not values:
        values = _at_most(options[Role.EPOCH_SAMPLES][:1], batches * size * pace.ranks)
    if not (values or options.in_use(Role.TOTAL_BATCH_SIZE)) and pace.step_s and pace.samples:
        larger = math.ceil(pace.samples / (batches * pace.ranks))
        fits = FEW_STEPS * pace.step_s * larger / size <= 4 * budget_s  # Not all of a step's time grows.
        sizes = [option["name"] for option in options.in_use(Role.BATCH_SIZE)[:1]]
        if size < larger <= _LARGEST_BATCH and fits and light.keys().isdisjoint(sizes):
            values = dict.fromkeys(sizes, larger)
    return values and values | _warm_ups(options, epochs=False)


def _lengths(pace: Pace, budget_s: float) -> Iterator[Values]:
    options = pace.options
    for option in options[Role.STEPS][:2]:
        if values := _at_most([option], _STEPS):
            yield values | _warm_ups(options, epochs=False)
    is_in_reach = _EPOCHS * (pace.epoch_steps or 0) * pace.step_s <= 6 * budget_s
    if is_in_reach and (values := _at_most(options.in_use(Role.EPOCHS)[:1], _EPOCHS)):
        yield values | _warm_ups(options, epochs=True)


def _warm_ups(options: Options, *, epochs: bool) -> Values:
    values = _at_most([each for each in options.in_use(Role.WARM_UP) if not counts(each, "epoch")], 2)
    in_epochs = [each for each in options.in_use(Role.WARM_UP) if counts(each, "epoch")]
    return values | (_at_most(in_epochs, 1) if epochs else {})


def _rotation(options: Options) -> Values:
    return _at_most(options.in_use(Role.KEPT_SAVES), _KEPT_SAVES)


def _epoch_steps(pace: Pace, values: Values) -> int | None:
    """Return how many steps an epoch would have with these values."""
    roles = Role.BATCH_SIZE, Role.ACCUMULATION
    old = math.prod(pace.options.number(role, 1) for role in roles)
    new = math.prod(_after(values, pace.options, role) for role in roles)
    if new == old or not (pace.samples and pace.samples_in_step):
        return pace.epoch_steps
    return math.ceil(pace.samples * old / (pace.samples_in_step * new * pace.ranks))


def _after(values: Values, options: Options, role: Role, default: int = 1) -> int:
    """Return the number that the main option in a role has once `values` apply."""
    changed = next((values.get(option["name"]) for option in options.in_use(role)), None)
    return changed if isinstance(changed, int) else options.number(role, default)


def _at_most(options: Iterable[Option], most: int) -> Values:
    """Lower each of the options to `most`. One that is off sets no bound, and so gets that value too."""
    return {option["name"]: most for option in options if not 0 < number_of(option) <= most}


def _distinct(variants: list[Schedule], options: Options) -> list[Schedule]:
    """Drop the values that the job has already, and the variants that then say nothing new."""
    kept: list[Schedule] = []
    for values, saves in variants:
        new = {name: value for name, value in values.items() if options.all[name]["value"] != value}
        if new and all(new != earlier.values for earlier in kept):
            kept.append(Schedule(new, saves))
    return kept
