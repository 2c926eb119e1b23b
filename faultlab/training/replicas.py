"""Works out which parameters should be equal on which ranks, and whether they are.

Equal names, shapes and seeds prove nothing, because shards, pipeline stages, experts and the members of an
ensemble have those too. A parameter is a replica within a process group only if

- DDP wraps it with that group, or
- at some step its gradient was the same on the group's members, and they had just exchanged enough data, in
  tensors that are flat or shaped like the parameters, to account for that, or
- before every step, the members all-reduced one tensor of each parameter's shape.

The members' steps are lined up in rows by how many exchanges came before them, so a rank that skips a step is
still compared at the right moments. Replicas must agree in the last row. They may differ in earlier rows, and
in the last one too if the job brings them together between its steps, as local SGD does.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from operator import attrgetter
from typing import Literal, NamedTuple

from faultlab.grouping import by_key
from faultlab.history.model import Call, Group, Launch, Parameters, Process, Weights
from faultlab.protocol.events import DIGEST_LENGTH, UNIFORM, UNREADABLE_DIGEST, Samples, Site

# Only these give every member the same bits. A ring of sends adds in another order on each rank.
_EXCHANGES = frozenset({"all_reduce", "all_gather", "broadcast"})
_TIME = attrgetter("t")


class RankStep(NamedTuple):
    """One optimizer step of one rank."""

    number: int  # from 1, among the steps of this launch that updated the same parameters
    weights: Weights
    samples: Samples
    call: Call | None
    exchanges: list[Call]  # those in the group since the previous step
    previous: Weights | None

    @property
    def began_changed(self) -> bool:
        """Whether something other than the optimizer had changed the weights since the previous step."""
        earlier = self.previous.step if self.previous else None
        return earlier is not None and earlier["weights"][1] != self.samples["weights"][0]


Row = dict[Process, RankStep]  # the same step on several ranks

# What is known of a replicated parameter:
# - "periodic": the job brings the copies together now and then, and it ended in between.
# - "undecided": the copies differ, and the job ended before it could show whether that is on purpose.
# - "abandoned": the job kept the copies equal by hand, and took its last steps without doing so.
State = Literal["equal", "periodic", "undecided", "abandoned", "different"]


class Outcome(NamedTuple):
    name: str
    state: State
    row: Row | None = None  # the first step of the difference, if the copies differ


def _is_exchange(call: Call) -> bool:
    return call.op in _EXCHANGES and "float" in call.detail.get("dtype", "") and not call.left_out


def _shapes(call: Call) -> list[tuple[int, ...]]:
    """Return the shapes of the tensors that an exchange leaves equal on all members."""
    return [tuple(shape) for shape in call.detail.get("out_shapes") or call.detail.get("shapes", ())]


def _all_equal(values: Iterable[object]) -> bool:
    first, *others = values
    return all(other == first for other in others)


def _began_equal(row: Row) -> bool:
    return _all_equal(step.samples["weights"][0] for step in row.values())


def had_equal_gradients(row: Row) -> bool:
    return _all_equal(list(step.samples["gradients"]) for step in row.values())


class Copies:
    """Parameters that several members of a group hold under the same names, and update in the same steps."""

    def __init__(
        self, launch: _Index, group: Group, layouts: Collection[Parameters], names: list[str]
    ) -> None:
        self.group, self.names, self._launch, self._layouts = group, names, launch, layouts
        self._layout = next(iter(layouts))
        self.holders = list(dict.fromkeys(launch.owner[layout] for layout in layouts))
        self.is_under_ddp = self._layout.groups[self._position(self._layout, names[0])] is not None
        shapes = dict(zip(self._layout.names, self._layout.shapes, strict=False))
        self._shapes = {name: shapes[name] for name in names if name in shapes}
        self._exchanges = {process: launch.exchanges[process][group] for process in self.holders}
        self._rows: dict[tuple[int, int], Row] = defaultdict(dict)
        self.last: Row = {}  # each holder's own last step
        for process in self.holders:
            self._line_up(process)
        self.rows = [row for _, row in sorted(self._rows.items()) if len(row) == len(self.holders)]

    def _position(self, layout: Parameters, name: str) -> int:
        return self._launch.positions[layout][name]

    def _line_up(self, process: Process) -> None:
        exchanges, step_calls = self._exchanges[process], self._launch.step_calls[process]
        repeats: Counter[int] = Counter()
        start = 0
        for weights in process.state.weights:
            if not weights.step or weights.parameters not in self._layouts:
                continue
            called = bisect_right(step_calls, weights.t, key=_TIME)
            call = step_calls[called - 1] if called else None
            end = bisect_right(exchanges, weights.t, key=_TIME)
            # A job that replaces its group after an error takes no step with what the old one exchanged.
            start = max(start, bisect_right(exchanges, self._launch.joined_s(process, weights.t), key=_TIME))
            before = self.last.get(process)
            number, previous = (before.number + 1, before.weights) if before else (1, None)
            step = RankStep(number, weights, weights.step, call, exchanges[start:end], previous)
            self.last[process] = self._rows[end, repeats[end]][process] = step
            repeats[end] += 1
            start = end

    def digest(self, weights: Weights, name: str) -> str:
        return self._launch.digest(weights, name)

    def _gradient(self, step: RankStep, name: str) -> str:
        start = self._position(step.weights.parameters, name) * DIGEST_LENGTH
        return step.weights.gradients[start : start + DIGEST_LENGTH] or UNREADABLE_DIGEST

    def site(self, name: str) -> Site | None:
        """Return the line that built the parameter's model."""
        return self._layout.sites[self._position(self._layout, name)] if self._layout.sites else None

    def differs(self, row: Row, name: str) -> bool:
        return not _all_equal(self.digest(step.weights, name) for step in row.values())

    def began_equal(self, row: Row, name: str) -> bool:
        """Return whether the copies were equal as a step began. After the first, only samples show that."""
        if not all("began_with" in step.samples for step in row.values()):
            return _began_equal(row)
        starts = ((s.samples["began_with"], self._position(s.weights.parameters, name)) for s in row.values())
        return _all_equal(digests[n * DIGEST_LENGTH : (n + 1) * DIGEST_LENGTH] for digests, n in starts)

    # Which of the parameters are replicas

    @cached_property
    def replicas(self) -> list[str]:
        if self.is_under_ddp or not self.rows:
            return self.names if self.rows else []
        shared: set[str] = set()
        for row in self.rows:
            shared.update(self._shared(row))
            if len(shared) == len(self.names):
                break
        return [name for name in self.names if name in shared] or self._reduced_in_vain()

    def carries(self, calls: Iterable[Call], names: Iterable[str], *, exactly: bool = False) -> bool:
        """Return whether the exchanges could have carried these parameters, or their gradients.

        Each needs a tensor of its own shape, or room in the flat ones. With `exactly`, it must fill one.
        """
        carried = Counter(shape for call in calls for shape in _shapes(call))
        wanted = Counter(self._shapes.get(name, ()) for name in names)
        missing = sum(map(math.prod, (wanted - carried).elements()))
        flat = [shape[0] for shape in (carried - wanted).elements() if len(shape) == 1]
        return bool(carried) and (not missing or (missing in flat if exactly else missing <= sum(flat)))

    def _shared(self, row: Row) -> list[str]:
        """Return the parameters whose gradients the exchanges of this step made equal."""
        if not all(step.exchanges for step in row.values()) or self._are_shards(row):
            return []
        digests = {name: {self._gradient(step, name) for step in row.values()} for name in self.names}
        readable = {name: found for name, found in digests.items() if found != {UNREADABLE_DIGEST}}
        equal = [name for name, found in readable.items() if len(found) == 1]
        if len(equal) < len(readable):  # The bias under a plain sum has the same gradient on any data.
            equal = [name for name in equal if not min(readable[name]).startswith(UNIFORM)]
        # In tensor parallelism a bias may have one gradient on all ranks with no reduction, so a few vectors
        # prove nothing by fitting into some flat tensor.
        is_few = len(equal) < len(readable) and all(len(self._shapes.get(name, ())) < 2 for name in equal)
        is_carried = all(self.carries(step.exchanges, equal, exactly=is_few) for step in row.values())
        return equal if is_carried else []

    def _are_shards(self, row: Row) -> bool:
        """Return whether the group scatters gradients to unequal weights, and so shares none of them."""
        scatters = all(self.group in self._launch.scattering[process] for process in row)
        return scatters and not _began_equal(row)

    def _reduced_in_vain(self) -> list[str]:
        """Return the parameters of a job that all-reduces copies of its gradients, and drops the result."""
        steps = [row[self.holders[0]] for row in self.rows]
        names = [name for name in self._shapes if self._gradient(steps[-1], name) != UNREADABLE_DIGEST]
        wanted = Counter(self._shapes[name] for name in names)
        if len(steps) < 2 or len(names) < 2 or max(map(len, wanted)) < 2:
            return []  # So few shapes could match by chance.
        for step in steps:
            calls = (call for call in step.exchanges if call.op == "all_reduce")
            if step.began_changed or wanted - Counter(shape for call in calls for shape in _shapes(call)):
                return []
        return names

    def is_reduced(self, row: Row) -> bool:
        """Return whether the job set out to give all ranks the same gradient in this step."""
        steps = row.values()
        if self.is_under_ddp:  # A communication hook reduces from Python.
            by_ddp = (c.op == "all_reduce" and c.detail.get("native") for s in steps for c in s.exchanges)
            return any(by_ddp) or (any(step.exchanges for step in steps) and had_equal_gradients(row))
        if not any(self.carries(step.exchanges, self._trained(step)) for step in steps):
            return False
        return not any(step.began_changed for step in steps) or bool(self._shared(row))

    def _trained(self, step: RankStep) -> list[str]:
        """Return the replicas that had a gradient in a step. All count if that is none, as after a NaN."""
        names = [name for name in self.replicas if self._gradient(step, name) != UNREADABLE_DIGEST]
        return names or self.replicas

    # Whether the job lets them differ on purpose

    def _is_rejoined(self, row: Row) -> bool:
        """Return whether an exchange had made the copies equal again since the previous step."""
        earlier = [step.previous.step for step in row.values() if step.previous and step.previous.step]
        if not earlier or _all_equal(samples["weights"][1] for samples in earlier) or not _began_equal(row):
            return False
        return any(self._could_rejoin(step.exchanges) for step in row.values())

    def _could_rejoin(self, calls: Iterable[Call]) -> bool:
        return self.carries(calls, self._changing)

    @cached_property
    def _changing(self) -> list[str]:
        """The replicas that the steps change. A job need not exchange those that are frozen."""
        first, last = self.rows[0][self.holders[0]].weights, self.last[self.holders[0]].weights
        return [n for n in self.replicas if self.digest(first, n) != self.digest(last, n)] or self.replicas

    @cached_property
    def is_averaged(self) -> bool:
        """Whether the job showed that it averages the weights themselves."""
        if any(map(self._is_rejoined, self.rows)):
            return True
        # After a warm-up, torch's averagers may first run while the copies are still equal.
        flat = [(sum(math.prod(self._shapes.get(name, ())) for name in self._changing),)]
        return self.is_under_ddp and any(
            call.op == "all_reduce" and not call.detail.get("native") and _shapes(call) == flat
            for earlier, row in zip(self.rows, self.rows[1:], strict=False)
            if not self.is_reduced(row) and self.is_reduced(earlier)
            for call in row[self.holders[0]].exchanges
        )

    # The outcome

    def outcomes(self, *, has_finished: bool) -> Iterator[Outcome]:
        """Yield what became of each replica. Unless the holders have finished, they may yet have averaged."""
        if not self.replicas:
            return
        rows = list(self.rows)
        while len(rows) > 1 and not self.is_under_ddp and not self.is_reduced(rows[-1]):
            rows.pop()
        by_first: dict[int, State] = {}
        for name in self.replicas:
            if any(self.digest(step.weights, name) == UNREADABLE_DIGEST for step in rows[-1].values()):
                continue
            if self.differs(rows[-1], name):
                first = self._first_of_difference(rows, name)
                if first not in by_first:
                    by_first[first] = self._state_from(rows, first, has_finished=has_finished)
                yield self._after_last_step(Outcome(name, by_first[first], rows[first]))
            elif has_finished and self.differs(self.last, name):
                yield self._after_last_step(self._outcome_of_last_steps(rows, name))
            else:
                yield Outcome(name, "equal")

    def _first_of_difference(self, rows: list[Row], name: str) -> int:
        first = len(rows) - 1
        while first and self.differs(rows[first - 1], name) and not self._is_rejoined(rows[first]):
            first -= 1
        return first

    def _state_from(self, rows: list[Row], first: int, *, has_finished: bool) -> State:
        """Judge a difference that lasts from the row `first` to the end."""
        is_last = first == len(rows) - 1
        if self._is_rejoined(rows[first]) and (is_last or not self.is_reduced(rows[-1])):
            return "periodic"
        if first == 0 and not _began_equal(rows[0]) and self.is_reduced(rows[-1]):
            return "different"
        if not self.is_reduced(rows[first]):
            return "periodic" if self.is_averaged else "different" if has_finished else "undecided"
        # A sharded optimizer that is written by hand gathers the weights after its step.
        return "undecided" if len(rows) == 1 and not has_finished else "different"

    def _outcome_of_last_steps(self, rows: list[Row], name: str) -> Outcome:
        """Judge copies that agree in the last of `rows`, and were changed by later steps."""
        if self._is_uneven:
            return Outcome(name, "different", self.last)
        if self.is_under_ddp or self.is_averaged:  # Under DDP, some ranks went on alone.
            return Outcome(name, "periodic" if self.is_averaged else "equal")
        later = (row for row in self.rows[len(rows) :] if self.differs(row, name))
        return Outcome(name, "abandoned", row) if (row := next(later, None)) else Outcome(name, "equal")

    @cached_property
    def _is_uneven(self) -> bool:
        """Whether only some ranks took a step after the last reduction, in which all had taken part."""
        row = self._rows[max(self._rows)]
        is_partial = len(row) < len(self.holders)
        return is_partial and any(self.carries(s.exchanges, self._trained(s)) for s in row.values())

    def _after_last_step(self, outcome: Outcome) -> Outcome:
        """Excuse a difference that an exchange removed after the last step.

        The weights at the end never count against a job, as one rank may cast them or load its best ones.
        """
        if outcome.state == "equal" or self._last_exchanges is None:
            return outcome
        ends = [self._launch.outside_steps[process].get(outcome.name) for process in self.holders]
        digests = [
            self.digest(end, outcome.name)
            for end, t in zip(ends, self._last_exchanges, strict=True)
            if end and end.t >= t
        ]
        if len(digests) == len(ends):
            return Outcome(outcome.name, "equal") if _all_equal(digests) else outcome
        # The weights were not read after that exchange. It cannot make up for steps that went wrong earlier.
        row = outcome.row
        has_lasted = row is not None and row != self.last and self.is_reduced(row)
        return outcome if has_lasted or outcome.state == "periodic" else outcome._replace(state="undecided")

    @cached_property
    def _last_exchanges(self) -> list[float] | None:
        """When each holder had exchanged the weights, or as much data, after the last step that any took."""
        tails = [calls[max(self._rows)[0] :] for calls in self._exchanges.values()]
        if not all(map(self._could_rejoin, tails)):
            return None
        return list(map(self._when_rejoined, tails))

    def _when_rejoined(self, calls: list[Call]) -> float:
        return calls[bisect_left(range(len(calls)), True, key=lambda n: self._could_rejoin(calls[: n + 1]))].t


class _Index:
    """The records of one launch, arranged for look-up."""

    def __init__(self, launch: Launch) -> None:
        ranks = [process for process in launch.ranks if process.state.weights]
        self.owner = {weights.parameters: process for process in ranks for weights in process.state.weights}
        self.positions = {layout: {name: n for n, name in enumerate(layout.names)} for layout in self.owner}
        self.exchanges = {p: by_key(filter(_is_exchange, p.calls), attrgetter("group")) for p in ranks}
        self.scattering = {p: {call.group for call in p.calls if call.op == "reduce_scatter"} for p in ranks}
        self.step_calls = {p: [call for call in p.calls if call.op == "step"] for p in ranks}
        self.stepped = {p: dict.fromkeys(w.parameters for w in p.state.weights if w.step) for p in ranks}
        # For each parameter, the last record that no step produced.
        self.outside_steps = {
            p: {name: w for w in p.state.weights if not w.step for name in w.parameters.names} for p in ranks
        }
        members = (member for group in launch.groups for member in group.members.values())
        self._joins = by_key(sorted(members, key=_TIME), attrgetter("process"))

    def digest(self, weights: Weights, name: str) -> str:
        if weights.non_finite.get(name) == "NaN":  # The bits of a NaN mean nothing.
            return "NaN"
        start = self.positions[weights.parameters][name] * DIGEST_LENGTH
        return weights.digests[start : start + DIGEST_LENGTH]

    def joined_s(self, process: Process, t: float) -> float:
        """Return when a process had last joined a group, as of time `t`."""
        count = bisect_right(self._joins[process], t, key=_TIME)
        return self._joins[process][count - 1].t if count else 0.0


class Replicas:
    """The parameters that several ranks of one launch hold."""

    def __init__(self, launch: Launch) -> None:
        self._index = _Index(launch)
        self.copies = [copies for group in launch.groups for copies in self._copies_in(group)]

    def _copies_in(self, group: Group) -> Iterator[Copies]:
        index = self._index
        layouts: dict[tuple[str, bool], list[Parameters]] = defaultdict(list)
        for _, member in sorted(group.members.items()):
            for layout in index.stepped.get(member.process, ()):
                for name, wrapped_in in zip(layout.names, layout.groups, strict=False):
                    if wrapped_in in (group, None):
                        layouts[name, wrapped_in is group].append(layout)
        for (together, _), keys in by_key(layouts, lambda key: (tuple(layouts[key]), key[1])).items():
            if len({index.owner[layout] for layout in together}) > 1:
                yield Copies(index, group, dict.fromkeys(together), [name for name, _ in keys])

    def unstepped(self) -> Iterator[tuple[str, dict[Process, str]]]:
        """Yield each parameter that DDP replicates and no optimizer updates, with each rank's digest."""
        found: dict[tuple[Group, str], dict[Process, str]] = defaultdict(dict)
        for process, records in self._index.outside_steps.items():
            stepped = {name for layout in self._index.stepped[process] for name in layout.names}
            for name, weights in records.items():
                group = weights.parameters.groups[self._index.positions[weights.parameters][name]]
                digest = self._index.digest(weights, name)
                if group and name not in stepped and digest != UNREADABLE_DIGEST:
                    found[group, name][process] = digest
        yield from ((name, digests) for (_, name), digests in found.items() if len(digests) > 1)
