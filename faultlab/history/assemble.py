"""Turns the events of one launch into the model.

Finds the call that an event refers to.

Works out which processes' views of a group belong together.

Which of the files that changed in the working folder no recorded write explains.
"""

from __future__ import annotations

import functools
import itertools
import os
from array import array
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from math import inf
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from faultlab.history import model, rank_identity
from faultlab.history.model import Call, Group, Launch, Member, Process, Site, Wait
from faultlab.history.output import Output
from faultlab.protocol import events
from faultlab.protocol.events import Event
from faultlab.protocol.points import path_of
from faultlab.sandbox.paths import is_within

_PROGRAM_EVENTS = frozenset(
    events.KINDS[kind]
    for kind in (
        *(events.Group, events.GroupReady, events.Call, events.Block, events.Wait),
        *(events.Return, events.Done, events.Watch, events.WatchOver, events.Awaited, events.Unseen),
        *(events.Handler, events.Handled, events.LeftOut, events.Issued, events.Abort),
        *(events.Value, events.Uncaught, events.ThreadError, events.FileFailed, events.FileClosed),
        *(events.FileContent, events.Parameters, events.Weights, events.Generators),
    )
)


def assemble(recorded: list[Any], folder: Path | None = None) -> Launch:
    """`recorded` begins with its `launch` event. Output and stacks are looked for in `folder`."""
    in_order = sorted(recorded[1:], key=itemgetter("t"))
    return assemble_stream(recorded[0], [e for e in in_order if e["e"] == "process"], in_order, folder)


def assemble_stream(
    first: events.Launch, processes: Iterable[events.Process], in_order: Iterable[Event], folder: Path | None
) -> Launch:
    """Keeps no event. `processes` are the `process` events among those `in_order` of time."""
    return _Assembly(first, folder).take(processes, in_order)


@functools.lru_cache(maxsize=1024, typed=True)
def _shared(*values: Any) -> tuple[Any, ...]:
    """One copy of values that repeat. Parsing makes a new object of each, in every event."""
    return values


_shared_site = functools.lru_cache(maxsize=1024)(Site)


def _site(line: events.Line | None) -> Site | None:
    return Site(*line) if line else None


def _error(event: events.Error) -> model.Error:
    return model.Error(
        type=event["type"],
        message=event["message"],
        bases=tuple(event.get("bases", ())),
        traceback=event.get("traceback", ""),
        site=_site(event.get("site")),
        library=_site(event.get("library")),
        origin=event.get("origin"),
        on_purpose=event.get("on_purpose", False),
        cause=_error(event["cause"]) if "cause" in event else None,
        members=tuple(map(_error, event.get("members", ()))),
    )


def _with_key(form: model.Form, key: str) -> model.Form:
    return replace(form, detail=form.detail | {"keys": [key]})


class _Form(NamedTuple):
    """What calls share, looked up once for them all."""

    process: Process
    op: str
    nths: Iterator[int]
    form: model.Form
    timeouts: tuple[float | None, float | None]  # of a `block` event's wait


class _Assembly:
    """One `_on_KIND` method for each kind of event. A kind that is unknown is passed over."""

    def __init__(self, first: events.Launch, folder: Path | None) -> None:
        self._launch = Launch(first["launch"], first["time_limit"], bool(first.get("state")))
        self._origin_s: float = first["t"]
        self._folder = folder
        self._groups = Groups()
        self._processes: dict[int, Process] = {}
        self._views: dict[tuple[int, int], tuple[Group, Member]] = {}
        self._forms: dict[tuple[int, int], _Form] = {}
        self._with_key = functools.lru_cache(maxsize=1024)(_with_key)
        self._calls = CallIndex()
        self._open: dict[tuple[int, int], Wait] = {}
        self._watches: dict[tuple[int, int], model.Watch] = {}
        self._handlers: dict[tuple[int, int], tuple[model.Pause, list[Wait]]] = {}
        self._nths: dict[tuple[int, str], Iterator[int]] = defaultdict(lambda: itertools.count(1))
        self._in_effect: dict[tuple[int, int], deque[model.Firing]] = defaultdict(deque)

    def take(self, processes: Iterable[events.Process], in_order: Iterable[Event]) -> Launch:
        handlers = {
            kind: getattr(self, f"_on_{kind}") for kind in {*events.KINDS.values()} - {"launch", "process"}
        }
        # A forked rank can write before the harness has heard its pid.
        for process in processes:
            self._add_process(process)
        for event in in_order:
            t = self._launch.end = event["t"] - self._origin_s
            handler = handlers.get(event["e"])
            # What a program does once faultlab has given up on it is faultlab's doing.
            if self._launch.stuck and event["e"] in _PROGRAM_EVENTS:
                continue
            if handler and ("p" not in event or event["p"] in self._processes):
                handler(event, t)
        self._launch.processes = [self._processes[p] for p in sorted(self._processes)]
        self._launch.groups = self._groups.all
        _add_rank_identities(self._launch.ranks)
        return self._launch

    def _add_process(self, event: events.Process) -> None:
        """A later event for the same id says what the process turned out to be."""
        earlier = self._processes.get(event["p"])
        process = self._processes[event["p"]] = Process(
            id=event["p"],
            role=event["role"],
            name=event["name"],
            pid=event["pid"],
            started=earlier.started if earlier else event["t"] - self._origin_s,
            rank=event.get("rank"),
            world_size=event.get("world_size"),
            launcher=event.get("launcher"),
            attempt=event.get("attempt", 1),
            slot=event.get("slot"),
            rank_identity=-1 if (identity := event.get("rank_identity")) is None else identity,
            parent=event.get("parent"),
            argv=tuple(event.get("argv", ())),
        )
        if self._folder and "files" in event:
            stem = Path(event["files"]).name  # a stored run cannot point outside its folder
            process.output = Output(self._folder / f"{stem}.stdout", self._folder / f"{stem}.stderr")
            process.stacks = Output(self._folder / f"{stem}.stacks").tails(1 << 20)[0]

    def _process(self, event: Event) -> Process:
        return self._processes[event["p"]]

    def _call(self, event: Event, n: int | None) -> Call | None:
        return None if n is None else self._calls.get((event["p"], n))

    def _group(self, event: events.Form | events.Abort) -> Group | None:
        view = None if (n := event.get("group")) is None else self._views.get((event["p"], n))
        return view[0] if view else None

    def _on_group(self, event: events.Group, t: float) -> None:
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
        group = self._groups.join(member, name=event["name"], store=event["store"], prefix=event["prefix"])
        self._views[event["p"], event["n"]] = group, member
        if member.call:
            member.call.form = replace(member.call.form, group=group)

    def _on_group_ready(self, event: events.GroupReady, t: float) -> None:
        member = self._views[event["p"], event["group"]][1]
        member.ready, member.backend = True, event.get("backend")

    def _on_simulated_nccl(self, event: events.SimulatedNccl, t: float) -> None:
        self._process(event).simulates_nccl = True

    def _on_unsimulated(self, event: events.Unsimulated, t: float) -> None:
        self._process(event).unsimulated.append((event["call"], _site(event.get("site"))))

    def _on_transport(self, event: events.Transport, t: float) -> None:
        self._process(event).transports.add(event["name"])

    def _on_store(self, event: events.Store, t: float) -> None:
        store = model.Store(t, event["kind"], event["address"], event["hosted"], event.get("world_size"))
        self._process(event).stores.append(store)

    def _on_unseen_rendezvous(self, event: events.UnseenRendezvous, t: float) -> None:
        self._process(event).unseen_rendezvous = True

    def _on_form(self, event: events.Form, t: float) -> None:
        p, op, thread = _shared(event["p"], event["op"], event["thread"])
        form = model.Form(
            site=_site(event.get("site")),
            thread=thread,
            detail=event["detail"],
            group=self._group(event),
            parent=self._call(event, event.get("parent")),
            library=_site(event.get("library")),
            callers=tuple(Site(*site) for site in event.get("callers") or ()),
        )
        timeouts = _shared(event.get("timeout"), event.get("asked"))
        self._forms[p, event["n"]] = _Form(self._processes[p], op, self._nths[p, op], form, timeouts)

    def _on_call(self, event: events.Call, t: float) -> Call:
        p = event["p"]
        process, op, nths, form, _ = self._forms[p, event["form"]]
        call = self._calls[p, event["n"]] = Call(process, op, t, next(nths), form)
        process.calls.append(call)
        self._launch.calls.append(call)
        return call

    def _on_block(self, event: events.Block, t: float) -> None:
        """A call and its wait in one. They share a number."""
        call = self._on_call(event, t)
        if "key" in event:
            call.form = self._with_key(call.form, event["key"])
        self._begin(event, Wait(call, t, call.thread, *self._forms[event["p"], event["form"]].timeouts))

    def _on_wait(self, event: events.Wait, t: float) -> None:
        call = self._calls[event["p"], event["call"]]
        timeout_s = event.get("timeout")
        shared = _shared(event.get("thread", call.thread), timeout_s, event.get("asked", timeout_s))
        self._begin(event, Wait(call, t, *shared))

    def _begin(self, event: Event, wait: Wait) -> None:
        self._open[event["p"], event["n"]] = wait
        wait.call.waits += (wait,)
        self._launch.waits.append(wait)

    def _on_return(self, event: events.Return, t: float) -> None:
        key = event["p"], event["wait"]
        if key not in self._open and event["ended"] == "raised":
            return  # a signal handler raised while the spool made room for the wait, so it never began
        wait = self._open.pop(key)
        if event["ended"] == "passed":  # native code that might have waited for this call did not
            wait.call.waits = tuple(other for other in wait.call.waits if other is not wait)
            del self._launch.waits[_index_from_end(self._launch.waits, wait)]
            return
        wait.end = t
        wait.ended, wait.error = _shared(event["ended"], event.get("error"))
        if wait.call.done is None:
            wait.call.done = t

    def _on_queued(self, event: events.Queued, t: float) -> None:
        if wait := self._open.get((event["p"], event["wait"])):
            wait.pauses += (model.Pause(wait.start, wait.start + event["seconds"]),)

    def _on_unseen(self, event: events.Unseen, t: float) -> None:
        """It may have ended at any time in this span, so it is timed both with the span and without."""
        if wait := self._open.get((event["p"], event["wait"])):
            end = t if "seconds" in event else None
            wait.pauses += (model.Pause(t - event.get("seconds", 0.0), end or inf),)
            watch = model.Watch(wait.process, wait.thread, wait.call.site, "stream", None, wait.start, end)
            self._launch.watches.append(watch)

    def _on_watch(self, event: events.Watch, t: float) -> None:
        watch = model.Watch(
            self._process(event),
            event["thread"],
            _site(event.get("site")),
            event["how"],
            self._call(event, event.get("call")),
            t,
        )
        self._watches[event["p"], event["n"]] = watch
        self._launch.watches.append(watch)

    def _on_watch_over(self, event: events.WatchOver, t: float) -> None:
        if watch := self._watches.pop((event["p"], event["watch"]), None):
            watch.end = t

    def _on_awaited(self, event: events.Awaited, t: float) -> None:
        self._launch.awaited.add(self._calls[event["p"], event["call"]])

    def _on_handler(self, event: events.Handler, t: float) -> None:
        own = (
            wait for (p, _), wait in self._open.items() if p == event["p"] and wait.thread == event["thread"]
        )
        pause, waits = model.Pause(t), [wait for wait in own if wait.end is None and not wait.is_paused(t)]
        self._handlers[event["p"], event["n"]] = pause, waits
        for wait in waits:
            wait.pauses += (pause,)

    def _on_handled(self, event: events.Handled, t: float) -> None:
        """An exception ends the waits that it passes through. Most go on to say so themselves."""
        pause, waits = self._handlers.pop((event["p"], event["handler"]))
        pause.end = t
        for wait in waits if "error" in event else ():
            wait.end, wait.ended, wait.error = t, "raised", event["error"]

    def _on_done(self, event: events.Done, t: float) -> None:
        self._calls[event["p"], event["call"]].done = t

    def _on_file_failed(self, event: events.FileFailed, t: float) -> None:
        self._process(event).file_failures[self._calls[event["p"], event["call"]]] = event["error"]

    def _on_file_closed(self, event: events.FileClosed, t: float) -> None:
        call = self._calls[event["p"], event["call"]]
        call.process.closed_files[call] = model.Closed(t, event.get("size"))

    def _on_file_content(self, event: events.FileContent, t: float) -> None:
        self._process(event).state.add_content(event, self._calls[event["p"], event["call"]], t)

    def _on_parameters(self, event: events.Parameters, t: float) -> None:
        self._process(event).state.add_parameters(event, lambda n: self._views[event["p"], n][0])

    def _on_weights(self, event: events.Weights, t: float) -> None:
        self._process(event).state.add_weights(event, t - event.get("age", 0.0))

    def _on_generators(self, event: events.Generators, t: float) -> None:
        self._process(event).state.generators = event["states"]

    def _on_changed_files(self, event: events.ChangedFiles, t: float) -> None:
        self._launch.unobserved_files = unobserved_files(self._launch, event["paths"])

    def _on_left_out(self, event: events.LeftOut, t: float) -> None:
        self._calls[event["p"], event["call"]].left_out = True

    def _on_issued(self, event: events.Issued, t: float) -> None:
        """The faults before this call are over, so it takes its place in time now."""
        call = self._calls[event["p"], event["call"]]
        call.left_out, call.t = False, t
        for calls in (self._launch.calls, call.process.calls):
            calls.append(calls.pop(_index_from_end(calls, call)))

    def _on_refused(self, event: events.Refused, t: float) -> None:
        self._launch.refusals.append(model.Refusal(event["kind"], event["target"], event["program"]))

    def _on_cold_start(self, event: events.ColdStart, t: float) -> None:
        self._launch.cold_starts.append(event["reason"])

    def _on_slow_import(self, event: events.SlowImport, t: float) -> None:
        self._process(event).slow_imports[event["module"]] = event["seconds"]

    def _on_abort(self, event: events.Abort, t: float) -> None:
        # A wait that returned between the look and the event was not met.
        met = (self._open.get((event["p"], n)) for n in event["waits"])
        waits = tuple(wait for wait in met if wait)
        group = self._group(event)
        abort = model.Abort(
            t, self._process(event), event["via"], event.get("fault"), waits, group, _site(event.get("site"))
        )
        self._launch.aborts.append(abort)

    def _on_fault(self, event: events.Fault, t: float) -> None:
        targets = [self._processes[p] for p in event["targets"]]
        firing = model.Firing(
            event["index"], t, self._process(event), targets, self._call(event, event.get("call"))
        )
        firing.thread = event.get("thread")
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

    def _on_handler_set(self, event: events.HandlerSet, t: float) -> None:
        handler = model.SignalHandler(t, event["signal"], event["kind"], _site(event.get("site")))
        self._process(event).signal_handlers.append(handler)

    def _on_caught(self, event: events.Caught, t: float) -> None:
        """The kernel's list. A handler that Python did not install is native."""
        process = self._process(event)
        native = [signal for signal in event["signals"] if not process.handler_of(signal)]
        process.signal_handlers += [model.SignalHandler(t, signal, "native") for signal in native]

    def _on_signal(self, event: events.Signal, t: float) -> None:
        target = self._processes[event["target"]]
        self._launch.signals.append(model.Signal(t, self._process(event), target, event["signal"]))

    def _on_link(self, event: events.Link, t: float) -> None:
        target = self._processes[event["target"]]
        link = model.Link(t, self._process(event), target, event["state"], event["store"], event["fault"])
        self._launch.links.append(link)

    def _on_value(self, event: events.Value, t: float) -> None:
        self._process(event).values[event["name"]] = event.get("value")

    def _on_child(self, event: events.Child, t: float) -> None:
        self._process(event).children.append(event["pid"])

    def _on_unresolved(self, event: events.Unresolved, t: float) -> None:
        self._process(event).unresolved[event["point"]] = tuple(event["near"])

    def _on_resolved(self, event: events.Resolved, t: float) -> None:
        self._process(event).unresolved.pop(event["point"], None)

    def _on_uncaught(self, event: events.Uncaught, t: float) -> None:
        self._process(event).error = _error(event)

    def _on_thread_error(self, event: events.ThreadError, t: float) -> None:
        self._process(event).thread_errors[event["n"]] = t, _error(event)

    def _on_thread_error_read(self, event: events.ThreadErrorRead, t: float) -> None:
        self._process(event).thread_errors.pop(event["error"], None)

    def _on_leaving(self, event: events.Leaving, t: float) -> None:
        alive = model.Census(
            threads=tuple(event.get("threads", ())),
            sockets=event.get("sockets", 0),
            stores=tuple(event.get("stores", ())),
            holders=tuple(event.get("holders", ())),
        )
        self._process(event).leaving = model.Leaving(
            t,
            event["how"],
            alive,
            event.get("via"),
            _site(event.get("site")),
            tuple(event.get("remained", ())),
        )

    def _on_exit(self, event: events.Exit, t: float) -> None:
        self._process(event).exit = model.Exit(
            t, event.get("code"), event.get("signal"), event.get("ended_as"), event.get("needed")
        )

    def _on_file(self, event: events.File, t: float) -> None:
        self._process(event).files[event["glob"]] = event["found"]

    def _on_dump(self, event: events.Dump, t: float) -> None:
        self._process(event).dump = model.Dump(event["path"], event["state"])

    def _on_store_file(self, event: events.StoreFile, t: float) -> None:
        self._launch.store_files[event["path"]] = event["left"]

    def _on_leak(self, event: events.Leak, t: float) -> None:
        ids = event.get("owner"), event.get("process")
        owner, process = (None if p is None else self._processes.get(p) for p in ids)
        self._launch.leaks.append(model.Leak(t, event["pid"], event["command"], owner, process))

    def _on_starved(self, event: events.Starved, t: float) -> None:
        self._launch.starved.append((t - event["seconds"], t))

    def _on_blind(self, event: events.Blind, t: float) -> None:
        if event["reason"] not in self._launch.blind:
            self._launch.blind.append(event["reason"])

    def _on_stuck(self, event: events.Stuck, t: float) -> None:
        running = tuple(self._processes[p] for p in event["running"])
        self._launch.stuck = model.Stuck(t, event["early"], running)

    def _on_clock(self, event: events.Clock, t: float) -> None:
        self._launch.clock = model.ClockUse(event["skipped"], tuple(event["reasons"]), event["cut_short"])

    def _on_end(self, event: events.End, t: float) -> None:
        self._launch.finished = True


def _add_rank_identities(ranks: list[Process]) -> None:
    """Older histories record none. They count each process with a LOCAL_RANK seen before as an attempt."""
    for index, new in enumerate(ranks):
        if new.rank_identity < 0:
            earlier = rank_identity.last_attempts(ranks[:index]) if new.attempt > 1 else []
            over = [old for old in earlier if old.rank == new.rank or (old.exit and old.exit.t < new.started)]
            old = rank_identity.predecessor(new, over, lambda _: True)
            new.rank_identity = old.rank_identity if old else new.id


def _index_from_end(items: Sequence[object], item: object) -> int:
    return next(index for index in range(len(items) - 1, -1, -1) if items[index] is item)


class CallIndex:
    """Like a dict with keys of (process id, call number), in a tenth of the memory."""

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


class Groups:
    """As in gloo, the members of a group share one prefix of one store.

    Restarts and a second init reuse both, so a view joins the latest group there only while its
    rank in it is free and some member of that group is still running.
    """

    def __init__(self) -> None:
        self.all: list[Group] = []
        self._latest: dict[tuple[str, str], Group] = {}

    def join(self, member: Member, *, name: str, store: str, prefix: str) -> Group:
        group = self._latest.get((store, prefix))
        if group is None or not _has_room(group, member):
            group = self._latest[store, prefix] = Group(name, store, prefix, member.size, member.ranks)
            self.all.append(group)
        group.members[member.index] = member
        return group


def _has_room(group: Group, newcomer: Member) -> bool:
    formed = len(group.members) >= group.size and all(member.ready for member in group.members.values())
    if formed or newcomer.index in group.members:
        return False
    restarted = newcomer.process.attempt > 1
    return any(not (restarted and member.process.exit) for member in group.members.values())


def unobserved_files(launch: Launch, changed: Iterable[str]) -> tuple[str, ...]:
    written: set[str] = set()
    unfinished: set[str] = set()  # the folders in which safetensors has left a temporary file
    for call in launch.calls:
        if (path := path_of(call.op)) is None or call.left_out:
            continue
        if call.op.startswith("write:"):
            written.add(path)
            if call.detail.get("mode") == "replace" and not call.closed:
                unfinished.add(os.path.join(os.path.dirname(path), ".tmp"))
        elif (to := call.detail.get("to")) and not call.failure:
            moved = [path] if path in written else [one for one in written if is_within(one, path)]
            written.update(to + one.removeprefix(path) for one in moved)
    return tuple(path for path in changed if path not in written and not path.startswith(tuple(unfinished)))
