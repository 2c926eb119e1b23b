"""Builds the model of one launch from its events.

The events arrive in order of time, and none is kept in its parsed form. An event refers to an earlier one by
the pair of process id and event number, so the assembler has an index for each thing that can be referred to:
forms, calls, open waits and so on. A run can have millions of calls and waits, which makes `_on_call`,
`_on_wait` and `_on_return` the only methods whose speed and memory matter.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
from array import array
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import inf
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_type_hints

from faultlab.history import model
from faultlab.history.model import Call, Group, Launch, Member, Process, Wait
from faultlab.history.output import Output
from faultlab.protocol import events
from faultlab.protocol.events import Error, Event, Site
from faultlab.protocol.points import path_of
from faultlab.sandbox.paths import is_within

T = TypeVar("T")

# These are dropped once faultlab has given up on a launch or stopped it, as its teardown then causes them.
_PROGRAM_EVENTS = frozenset(
    events.KINDS[kind]
    for kind in (
        events.Group, events.GroupReady, events.Call, events.Wait, events.Return, events.Done, events.Watch,
        events.WatchOver, events.Awaited, events.Unseen, events.Handler, events.Handled, events.LeftOut,
        events.Issued, events.Abort, events.Value, events.Uncaught, events.ThreadError, events.FileFailed,
        events.FileClosed, events.FileContent, events.Parameters, events.Weights, events.Generators,
        events.Snapshot, events.Restore, events.Trained, events.Missed, events.Wholes,
    )
)  # fmt: skip
_LONGEST_STACKS_BYTES = 1 << 20  # bounds the memory for a process with very many threads


def _site(line: events.Line | None) -> Site | None:
    return Site(*line) if line else None


# How to restore the types that JSON lacks, by a field's annotation.
_CONVERTERS: dict[object, Callable[[Any], object]] = {
    Site | None: _site,
    Sequence[str]: tuple,
    Error | None: lambda cause: _decode(Error, cause),
    Sequence[Error]: lambda members: tuple(_decode(Error, member) for member in members),
}


@functools.cache
def _converters_of(kind: type) -> dict[str, Callable[[Any], object] | None]:
    return {name: _CONVERTERS.get(hint) for name, hint in get_type_hints(kind).items()}


def _decode(kind: type[T], event: Mapping[str, Any], **overrides: object) -> T:
    """Build a dataclass of `protocol/events.py` from parsed JSON, ignoring fields that it does not have."""
    fields = {
        name: convert(event[name]) if convert else event[name]
        for name, convert in _converters_of(kind).items()  # type: ignore[arg-type]
        if event.get(name) is not None
    }
    return kind(**fields | overrides)


@functools.lru_cache(maxsize=1024, typed=True)
def shared(*values: Any) -> tuple[Any, ...]:
    """Return one copy of values that repeat. Parsing would make new objects of them for every event."""
    return values


class CallIndex:
    """Finds a call by its process id and number, in a tenth of the memory that a dict would take."""

    def __init__(self) -> None:
        self._sorted: dict[int, tuple[array[int], list[Call]]] = defaultdict(lambda: (array("q"), []))

    def __setitem__(self, key: tuple[int, int], call: Call) -> None:
        p, n = key
        numbers, calls = self._sorted[p]
        index = len(numbers) if numbers and numbers[-1] < n else bisect_left(numbers, n)
        numbers.insert(index, n)
        calls.insert(index, call)

    def __getitem__(self, key: tuple[int, int]) -> Call:
        p, n = key
        numbers, calls = self._sorted[p]
        index = -1 if numbers and numbers[-1] == n else bisect_left(numbers, n)
        if index == len(numbers) or numbers[index] != n:
            raise KeyError(key)
        return calls[index]

    def get(self, key: tuple[int, int]) -> Call | None:
        try:
            return self[key]
        except KeyError:
            return None


class _CallTemplate(NamedTuple):
    """What the calls of one form share, looked up once for all of them."""

    process: Process
    op: str
    nths: Iterator[int]
    form: model.Form


class Assembler:
    """Has one `_on_KIND` method for each kind of event, and ignores kinds that it does not know."""

    def __init__(self, first: events.Launch, folder: Path | None) -> None:
        """`first` is the `launch` event. The output and stacks of the processes are read from `folder`."""
        self._launch = Launch(
            first["launch"], first["time_limit"], bool(first.get("state")), first.get("storage")
        )
        self._origin_s: float = first["t"]
        self._folder = folder
        kinds = set(events.KINDS.values()) - {"launch", "process"}
        self._apply = {kind: getattr(self, f"_on_{kind}") for kind in kinds}
        self._processes: dict[int, Process] = {}
        self._latest_groups: dict[tuple[str, str], Group] = {}  # by store and prefix
        self._nths: dict[tuple[int, str], Iterator[int]] = defaultdict(lambda: itertools.count(1))
        # By process id and fault index.
        self._in_effect: dict[tuple[int, int], deque[model.Firing]] = defaultdict(deque)
        # By process id and event number.
        self._views: dict[tuple[int, int], tuple[Group, Member]] = {}
        self._templates: dict[tuple[int, int], _CallTemplate] = {}
        self._calls = CallIndex()
        self._open_waits: dict[tuple[int, int], Wait] = {}
        self._watches: dict[tuple[int, int], model.Watch] = {}
        self._running_handlers: dict[tuple[int, int], tuple[model.Pause, list[Wait]]] = {}
        self._parameters: dict[tuple[int, int], model.Parameters] = {}
        self._passes: dict[tuple[int, int], events.LoaderPass] = {}  # by process id and the pass's number

    def assemble(self, processes: Iterable[Event], in_order: Iterable[Event]) -> Launch:
        """Apply the events `in_order` of time, and return the launch.

        `processes` are the `process` events among them. They are applied first, because a forked rank can
        write events before the harness has learned its pid.
        """
        for event in processes:
            self._add_process(event)
        launch = self._launch
        for event in in_order:
            t = launch.end = event["t"] - self._origin_s
            apply = self._apply.get(event["e"])
            if (launch.stuck or launch.stopped) and event["e"] in _PROGRAM_EVENTS:
                continue
            if apply and ("p" not in event or event["p"] in self._processes):
                apply(event, t)
        launch.processes = [self._processes[p] for p in sorted(self._processes)]
        self._apply.clear()  # The bound methods form a cycle that would keep the indexes alive.
        return launch

    def _process(self, event: Event) -> Process:
        return self._processes[event["p"]]

    def _call(self, event: Event, n: int | None) -> Call | None:
        return None if n is None else self._calls.get((event["p"], n))

    def _group(self, event: events.Form | events.Abort) -> Group | None:
        n = event.get("group")
        view = None if n is None else self._views.get((event["p"], n))
        return view[0] if view else None

    # Processes

    def _add_process(self, event: Event) -> None:
        announced, earlier = _decode(events.Process, event), self._processes.get(event["p"])
        process = self._processes[announced.p] = Process(
            id=announced.p,
            parent=announced.parent,
            started=earlier.started if earlier else event["t"] - self._origin_s,
            rank_identity=-1 if announced.rank_identity is None else announced.rank_identity,
            **vars(_decode(events.Identity, event)),
        )
        if self._folder and announced.files is not None:
            stem = Path(announced.files).name  # A stored run must not be able to point outside its folder.
            process.output = Output(self._folder / f"{stem}.stdout", self._folder / f"{stem}.stderr")
            process.stacks = Output(self._folder / f"{stem}.stacks").tails(_LONGEST_STACKS_BYTES)[0]

    def _on_child(self, event: events.Child, t: float) -> None:
        self._process(event).children.append(event["pid"])

    def _on_value(self, event: events.Value, t: float) -> None:
        self._process(event).values[event["name"]] = event.get("value")

    def _on_options(self, event: events.Options, t: float) -> None:
        self._process(event).options += event["options"]

    def _on_peak_memory(self, event: events.PeakMemory, t: float) -> None:
        self._launch.peak_memory = event["used"]

    def _on_out_of_memory(self, event: events.OutOfMemory, t: float) -> None:
        self._launch.out_of_memory = event

    def _on_unresolved(self, event: events.Unresolved, t: float) -> None:
        self._process(event).unresolved[event["point"]] = tuple(event["near"])

    def _on_resolved(self, event: events.Resolved, t: float) -> None:
        self._process(event).unresolved.pop(event["point"], None)

    def _on_slow_import(self, event: events.SlowImport, t: float) -> None:
        self._process(event).slow_imports[event["module"]] = event["seconds"]

    def _on_uncaught(self, event: Event, t: float) -> None:
        self._process(event).error = _decode(Error, event)

    def _on_thread_error(self, event: Event, t: float) -> None:
        self._process(event).thread_errors[event["n"]] = t, _decode(Error, event)

    def _on_thread_error_read(self, event: events.ThreadErrorRead, t: float) -> None:
        self._process(event).thread_errors.pop(event["error"], None)

    def _on_exiting(self, event: Event, t: float) -> None:
        process = self._process(event)  # multiprocessing catches a SystemExit, and later raises another.
        process.exiting = process.exiting or _decode(events.Exiting, event, t=t)

    def _on_leaving(self, event: Event, t: float) -> None:
        self._process(event).leaving = _decode(
            events.Leaving, event, t=t, alive=_decode(events.Census, event)
        )

    def _on_exit(self, event: Event, t: float) -> None:
        self._process(event).exit = _decode(events.Exit, event, t=t)

    # Groups and stores

    def _on_group(self, event: events.Group, t: float) -> None:
        """Add a process's view to the group that it belongs to.

        As in gloo, the members of a group share one prefix in one store. A restart or a second init reuses
        both, so a view joins the latest group there only if that group still has room for it.
        """
        member = Member(
            process=self._process(event),
            t=t,
            index=event["index"],
            size=event["size"],
            ranks=tuple(event["ranks"]),
            timeout_s=event["timeout"],
            asked_s=event["asked"],
            call=self._call(event, event.get("call")),
        )
        member.process.torch = event.get("torch")
        key = event["store"], event["prefix"]
        group = self._latest_groups.get(key)
        if group is None or not _has_room(group, member):
            group = self._latest_groups[key] = Group(event["name"], *key, member.size, member.ranks)
            self._launch.groups.append(group)
        group.members[member.index] = member
        self._views[event["p"], event["n"]] = group, member
        if member.call:
            member.call.form = dataclasses.replace(member.call.form, group=group)

    def _on_group_ready(self, event: events.GroupReady, t: float) -> None:
        _, member = self._views[event["p"], event["group"]]
        member.ready, member.backend = True, event.get("backend")
        member.has_blocking_wait = bool(event.get("blocking_wait"))

    def _on_store(self, event: Event, t: float) -> None:
        self._process(event).stores.append(_decode(events.Store, event, t=t))

    def _on_unseen_rendezvous(self, event: events.UnseenRendezvous, t: float) -> None:
        self._process(event).unseen_rendezvous = True

    def _on_transport(self, event: events.Transport, t: float) -> None:
        self._process(event).transports.add(event["name"])

    def _on_simulated_nccl(self, event: events.SimulatedNccl, t: float) -> None:
        self._process(event).simulates_nccl = True
        if "group" in event:
            self._views[event["p"], event["group"]][0].imitates = event["backend"]

    def _on_unsimulated(self, event: events.Unsimulated, t: float) -> None:
        self._process(event).unsimulated.append((event["call"], _site(event.get("site"))))

    # Calls and waits

    def _on_form(self, event: events.Form, t: float) -> None:
        p, op, thread = shared(event["p"], event["op"], event["thread"])
        form = model.Form(
            site=_site(event.get("site")),
            thread=thread,
            detail=event["detail"],
            group=self._group(event),
            parent=self._call(event, event.get("parent")),
            library=_site(event.get("library")),
            callers=tuple(Site(*site) for site in event.get("callers") or ()),
            library_callers=tuple(Site(*site) for site in event.get("library_callers") or ()),
        )
        self._templates[p, event["n"]] = _CallTemplate(self._processes[p], op, self._nths[p, op], form)

    def _on_call(self, event: events.Call, t: float) -> Call:
        p = event["p"]
        process, op, nths, form = self._templates[p, event["form"]]
        call = self._calls[p, event["n"]] = Call(process, op, t, next(nths), form)
        process.calls.append(call)
        self._launch.calls.append(call)
        return call

    def _on_left_out(self, event: events.LeftOut, t: float) -> None:
        self._calls[event["p"], event["call"]].left_out = True

    def _on_issued(self, event: events.Issued, t: float) -> None:
        """Move a call to the present, because the faults that kept it back are over."""
        call = self._calls[event["p"], event["call"]]
        call.left_out, call.t = False, t
        for calls in (self._launch.calls, call.process.calls):
            calls.append(calls.pop(_index_from_end(calls, call)))

    def _on_done(self, event: events.Done, t: float) -> None:
        self._calls[event["p"], event["call"]].done = t

    def _on_awaited(self, event: events.Awaited, t: float) -> None:
        self._launch.awaited.add(self._calls[event["p"], event["call"]])

    def _on_wait(self, event: events.Wait, t: float) -> None:
        call = self._calls[event["p"], event["call"]]
        timeout_s = event.get("timeout")
        fields = shared(event.get("thread", call.thread), timeout_s, event.get("asked", timeout_s))
        self._begin(event, Wait(call, t, *fields))

    def _begin(self, event: Event, wait: Wait) -> None:
        self._open_waits[event["p"], event["n"]] = wait
        wait.call.waits += (wait,)
        self._launch.waits.append(wait)

    def _on_return(self, event: events.Return, t: float) -> None:
        key = event["p"], event["wait"]
        if key not in self._open_waits and event["ended"] == "raised":
            return  # A signal handler raised while the spool made room for the wait, so it never began.
        wait = self._open_waits.pop(key)
        if event["ended"] == "passed":  # Native code that might have waited for this call did not.
            wait.call.waits = tuple(other for other in wait.call.waits if other is not wait)
            del self._launch.waits[_index_from_end(self._launch.waits, wait)]
            return
        wait.end = t
        wait.ended, wait.error = shared(event["ended"], event.get("error"))
        if wait.call.done is None:
            wait.call.done = t

    def _on_queued(self, event: events.Queued, t: float) -> None:
        if wait := self._open_waits.get((event["p"], event["wait"])):
            wait.pauses += (model.Pause(wait.start, wait.start + event["seconds"]),)

    def _on_unseen(self, event: events.Unseen, t: float) -> None:
        """Time a wait both without this span and with it, because it may have ended at any moment of it."""
        if wait := self._open_waits.get((event["p"], event["wait"])):
            end = t if "seconds" in event else None
            wait.pauses += (model.Pause(t - event.get("seconds", 0.0), end or inf),)
            watch = model.Watch(wait.process, wait.thread, wait.call.site, "stream", None, wait.start, end)
            self._launch.watches.append(watch)

    def _on_watch(self, event: events.Watch, t: float) -> None:
        site, call = _site(event.get("site")), self._call(event, event.get("call"))
        watch = model.Watch(self._process(event), event["thread"], site, event["how"], call, t)
        self._watches[event["p"], event["n"]] = watch
        self._launch.watches.append(watch)

    def _on_watch_over(self, event: events.WatchOver, t: float) -> None:
        if watch := self._watches.pop((event["p"], event["watch"]), None):
            watch.end = t

    def _on_abort(self, event: events.Abort, t: float) -> None:
        # A listed wait may have returned before the event was written. The abort did not affect it.
        listed = (self._open_waits.get((event["p"], n)) for n in event["waits"])
        waits = tuple(wait for wait in listed if wait)
        group, site = self._group(event), _site(event.get("site"))
        abort = model.Abort(t, self._process(event), event["via"], event.get("fault"), waits, group, site)
        self._launch.aborts.append(abort)

    # Signals

    def _on_handler_set(self, event: Event, t: float) -> None:
        self._process(event).signal_handlers.append(_decode(events.HandlerSet, event, t=t))

    def _on_caught(self, event: events.Caught, t: float) -> None:
        """Record a native handler for each signal that is caught although Python has no handler for it."""
        process = self._process(event)
        for signal in event["signals"]:
            if not process.handler_of(signal):
                process.signal_handlers.append(
                    events.HandlerSet(t=t, p=process.id, signal=signal, kind="native")
                )

    def _on_handler(self, event: events.Handler, t: float) -> None:
        """Pause the waits of the thread in which a signal handler has begun to run."""
        self._process(event).handled.append((t, event["signal"]))
        waits = [
            wait
            for (p, _), wait in self._open_waits.items()
            if p == event["p"]
            and wait.thread == event["thread"]
            and wait.end is None
            and not wait.is_paused(t)
        ]
        pause = model.Pause(t)
        self._running_handlers[event["p"], event["n"]] = pause, waits
        for wait in waits:
            wait.pauses += (pause,)

    def _on_handled(self, event: events.Handled, t: float) -> None:
        """End the pause. If the handler raised, end its waits too, since not all of them will say so."""
        pause, waits = self._running_handlers.pop((event["p"], event["handler"]))
        pause.end = t
        if "error" in event:
            for wait in waits:
                wait.end, wait.ended, wait.error = t, "raised", event["error"]

    def _on_signal(self, event: events.Signal, t: float) -> None:
        target = self._processes[event["target"]]
        self._launch.signals.append(model.Signal(t, self._process(event), target, event["signal"]))

    def _on_sent(self, event: events.Sent, t: float) -> None:
        self._process(event).sent.append((t, event["signal"]))

    def _on_requeued(self, event: events.Requeued, t: float) -> None:
        self._launch.requeued = t

    # Files and training state

    def _on_missed(self, event: Event, t: float) -> None:
        self._process(event).missed.append(_decode(events.Missed, event, t=t))

    def _on_wholes(self, event: Event, t: float) -> None:
        self._process(event).state.wholes.append(_decode(events.Wholes, event, t=t))

    def _on_file_failed(self, event: events.FileFailed, t: float) -> None:
        self._process(event).file_failures[self._calls[event["p"], event["call"]]] = event["error"]

    def _on_file_closed(self, event: Event, t: float) -> None:
        closed = _decode(events.FileClosed, event, t=t)
        self._process(event).closed_files[self._calls[closed.p, closed.call]] = closed

    def _on_file_content(self, event: Event, t: float) -> None:
        content = _decode(events.FileContent, event, t=t)
        self._process(event).state.contents[self._calls[content.p, content.call]] = content

    def _on_changed_files(self, event: events.ChangedFiles, t: float) -> None:
        self._launch.unobserved_files = _unobserved_files(self._launch, event["paths"])
        text = set(event.get("text", ()))
        self._launch.unobserved_data = tuple(p for p in self._launch.unobserved_files if p not in text)

    def _on_parameters(self, event: events.Parameters, t: float) -> None:
        groups = tuple(None if n is None else self._views[event["p"], n][0] for n in event["groups"])
        self._parameters[event["p"], event["n"]] = model.Parameters(
            tuple(event["names"]),
            groups,
            tuple(map(tuple, event.get("shapes", ()))),
            tuple(Site(*site) if site else None for site in event.get("sites", ())),
            tuple(event.get("buffers", ())),
        )

    def _on_weights(self, event: events.Weights, t: float) -> None:
        parameters = self._parameters[event["p"], event["parameters"]]
        non_finite = {parameters.names[index]: value for index, value in event["non_finite"]}
        t -= event.get("age", 0.0)
        gradients = event.get("gradients") or ""
        weights = model.Weights(t, parameters, event["digests"], non_finite, event.get("step"), gradients)
        self._process(event).state.weights.append(weights)

    def _on_trained(self, event: events.Trained, t: float) -> None:
        state = self._process(event).state
        for batch in event["batches"]:  # As lists, the numbers would take five times the memory.
            batch["rows"], batch["indices"] = array("q", batch["rows"]), array("q", batch.get("indices", ()))
            if loader_pass := batch.get("loader_pass"):
                batch["loader_pass"] = self._passes.setdefault(
                    (event["p"], loader_pass["number"]), loader_pass
                )
        if step := next((weights for weights in reversed(state.weights) if weights.step), None):
            state.batches.setdefault(step, event["batches"])

    def _on_generators(self, event: events.Generators, t: float) -> None:
        self._process(event).state.generators = event["states"]

    def _on_snapshot(self, event: Event, t: float) -> None:
        self._process(event).state.snapshots.append(_decode(events.Snapshot, event, t=t))

    def _on_restore(self, event: Event, t: float) -> None:
        self._process(event).state.restores.append(_decode(events.Restore, event, t=t))

    # Faults

    def _on_fault(self, event: events.Fault, t: float) -> None:
        targets, call = [self._processes[p] for p in event["targets"]], self._call(event, event.get("call"))
        firing = model.Firing(
            event["index"], t, self._process(event), targets, call, thread=event.get("thread")
        )
        self._launch.firings.append(firing)
        self._in_effect[event["p"], event["index"]].append(firing)

    def _on_fault_over(self, event: events.FaultOver, t: float) -> None:
        if firings := self._in_effect[event["p"], event["index"]]:
            firing = firings.popleft()
            firing.until, firing.ended_by = t, event.get("ended_by")

    def _on_grace_over(self, event: events.GraceOver, t: float) -> None:
        if firings := self._in_effect[event["p"], event["index"]]:
            firings[0].killed = tuple(self._processes[p] for p in event["killed"])

    def _on_corrupted(self, event: events.Corrupted, t: float) -> None:
        if firings := self._in_effect[event["p"], event["index"]]:
            firings.pop().damaged = event["what"]

    def _on_nothing_to_corrupt(self, event: events.NothingToCorrupt, t: float) -> None:
        if firings := self._in_effect[event["p"], event["index"]]:
            firings.pop().why_undamaged = event["reason"]

    def _on_link(self, event: events.Link, t: float) -> None:
        target = self._processes[event["target"]]
        link = model.Link(t, self._process(event), target, event["state"], event["store"], event["fault"])
        self._launch.links.append(link)

    # The launch as a whole, and what it left behind

    def _on_refused(self, event: Event, t: float) -> None:
        self._launch.refusals.append(_decode(events.Refused, event))

    def _on_cold_start(self, event: events.ColdStart, t: float) -> None:
        self._launch.cold_starts.append(event["reason"])

    def _on_starved(self, event: events.Starved, t: float) -> None:
        self._launch.starved.append((t - event["seconds"], t))

    def _on_blind(self, event: events.Blind, t: float) -> None:
        if event["reason"] not in self._launch.blind:
            self._launch.blind.append(event["reason"])

    def _on_stuck(self, event: events.Stuck, t: float) -> None:
        running = tuple(self._processes[p] for p in event["running"])
        self._launch.stuck = model.Stuck(t, event["early"], running, event.get("from_outside", False))

    def _on_stop_reached(self, event: events.StopReached, t: float) -> None:
        """Keep the first of an attempt. A rank that lags behind its peers can cause a second."""
        reached_s = self._launch.stop_reached
        if reached_s is None or any(
            p.role == "rank" and p.started > reached_s for p in self._processes.values()
        ):
            self._launch.stop_reached = t

    def _on_stopped(self, event: events.Stopped, t: float) -> None:
        self._launch.stopped = t

    def _on_file(self, event: events.File, t: float) -> None:
        self._process(event).files[event["glob"]] = event["found"]

    def _on_dump(self, event: Event, t: float) -> None:
        self._process(event).dump = _decode(events.Dump, event, t=t)

    def _on_store_file(self, event: events.StoreFile, t: float) -> None:
        self._launch.store_files[event["path"]] = event["left"]

    def _on_leak(self, event: events.Leak, t: float) -> None:
        ids = event.get("owner"), event.get("process")
        owner, process = (None if p is None else self._processes.get(p) for p in ids)
        self._launch.leaks.append(model.Leak(t, event["pid"], event["command"], owner, process))

    def _on_clock(self, event: Event, t: float) -> None:
        self._launch.clock = _decode(events.Clock, event)

    def _on_end(self, event: events.End, t: float) -> None:
        self._launch.finished = True


def _has_room(group: Group, newcomer: Member) -> bool:
    """Return whether the newcomer's rank in the group is free, and the group can still form."""
    has_formed = len(group.members) >= group.size and all(member.ready for member in group.members.values())
    if has_formed or newcomer.index in group.members:
        return False
    is_restart = newcomer.process.attempt > 1
    return not is_restart or any(not member.process.exit for member in group.members.values())


def _unobserved_files(launch: Launch, changed: Iterable[str]) -> tuple[str, ...]:
    """Return the changed files that no recorded write or rename explains."""
    written: set[str] = set()
    unfinished: set[str] = set()  # how the names of the temporary files that safetensors has left begin
    for call in launch.calls:
        path = path_of(call.op)
        if path is None or call.left_out:
            continue
        if call.op.startswith("write:"):
            written.add(path)
            if call.detail.get("mode") == "replace" and not call.closed:
                unfinished.add(os.path.join(os.path.dirname(path), ".tmp"))
        elif (to := call.detail.get("to")) and not call.failure:
            moved = [path] if path in written else [file for file in written if is_within(file, path)]
            written.update(to + file.removeprefix(path) for file in moved)
    return tuple(path for path in changed if path not in written and not path.startswith(tuple(unfinished)))


def _index_from_end(items: Sequence[object], item: object) -> int:
    return next(index for index in range(len(items) - 1, -1, -1) if items[index] is item)
