"""Records which batches each optimizer step trained on.

A batch counts when an outermost module was called with it, and a backward pass then went through the output.
That leaves out validation, batches that are thrown away to skip ahead, and batches that are read ahead. The
module's input identifies the samples by content. To get their indices, the input is traced to a batch that a
DataLoader returned: by its memory, or else by its content, which survives a move to a GPU. If the program has
transformed the input, the batch is taken to be the newest one that was fetched.
"""

from __future__ import annotations

import functools
import sys
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from faultlab.c10d.taps import readback, steps
from faultlab.observe import sites, tap
from faultlab.observe.observer import Observer
from faultlab.protocol import events
from faultlab.training.recording import loaders, module_calls, rows, weights
from faultlab.training.recording.draws import Draws
from faultlab.training.recording.loaders import Fetch

_MOST_FEEDS = 256  # in one step


@dataclass(eq=False)
class _Feed:
    """A call of an outermost module with data."""

    tensors: list[rows.Reading]
    fetches: list[Fetch]  # those that the loaders had returned by then
    newest: Fetch | None  # the one that the program had most likely been given last
    is_first_layer: bool  # No argument is the output of another module, as one of a loss is.
    is_drawn: bool
    bypass: events.Site | None = None  # see `events.Batch`
    is_trained: bool = False
    is_discarded: bool = False

    def note_backward(self, gradients: object) -> None:
        self.is_trained = True


class _Recorder:
    def __init__(self) -> None:
        self._feeds: deque[_Feed] = deque(maxlen=_MOST_FEEDS)
        self._draws = Draws()
        self._has_stepped = False

    def call_module(self, observer: Observer, original: tap.Around, /, *args: Any, **kwargs: Any) -> Any:
        tensors = rows.tensors_in((args[1:], kwargs)) if torch.is_grad_enabled() else []
        data = [tensor for tensor in tensors if tensor.grad_fn is None and not _is_parameter(tensor)]
        feed = None
        if data:
            readings, is_drawn = [rows.Reading(tensor) for tensor in data], self._draws.any_since_mark()
            feed = _Feed(readings, list(loaders.recent), _newest(), len(data) == len(tensors), is_drawn)
            feed.bypass = _own_line() if weights.bypasses_ddp(args[0]) else None
        output = original(*args, **kwargs)
        outputs = rows.tensors_in(output) if feed else []
        # A change in place replaces the node of a view, but not that of its base.
        nodes = [(t if t._base is None else t._base).grad_fn or t.grad_fn for t in outputs]
        if feed and (any(nodes) or (not outputs and args[0].training)):
            feed.is_trained = not outputs  # The output is of a class that cannot be looked into.
            for node in filter(None, nodes):
                node.register_prehook(feed.note_backward)
            self._feeds.append(feed)
        if feed or not torch.is_grad_enabled():
            self._draws.mark()
        return output

    def zero_grad(self, observer: Observer, original: tap.Around, /, *args: Any, **kwargs: Any) -> Any:
        """Note the trial passes that a program makes at its start, as to measure its memory."""
        if not self._has_stepped:
            for feed in self._feeds:
                feed.is_discarded = feed.is_trained
        return original(*args, **kwargs)

    def step(
        self,
        around: Callable[..., Any] | None,
        observer: Observer,
        optimizer: torch.optim.Optimizer,
        step: Callable[[], Any],
    ) -> Any:
        result = around(observer, optimizer, step) if around else step()
        feeds = _without_trials([feed for feed in self._feeds if feed.is_trained])
        self._feeds.clear()
        self._has_stepped = True
        newest = _newest()

        def record() -> None:
            if batches := _batches(feeds) if feeds else _unfed(newest):
                # One call through the wrapper would have reduced the gradients of the others too.
                if feeds and (bypass := feeds[0].bypass) and all(feed.bypass for feed in feeds):
                    batches[0]["bypass"] = bypass
                observer.emit(events.Trained, batches=batches)

        readback.then(record)
        return result


@functools.cache
def install(after_import: Callable[[str, Callable[[], None]], None]) -> None:
    """Install the taps. Call this after `weights.install`, as a step's batches must follow its weights."""
    recorder = _Recorder()
    loaders.install()
    module_calls.install(recorder.call_module, after_import)
    tap.patch(torch.optim.Optimizer, "zero_grad", recorder.zero_grad)
    steps.around = functools.partial(recorder.step, steps.around)


def _own_line() -> events.Site | None:
    """Return the user's line that is calling a module, unless a library makes the call for it."""
    frame = sys._getframe()
    site = sites.caller(frame)
    return None if sites.library_below(site, frame) else sites.site_of(site)


def _is_parameter(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter)


def _without_trials(feeds: list[_Feed]) -> list[_Feed]:
    """Drop the trial passes. A batch whose step a scaler skipped is of the loop's own pass, and stays."""
    last = feeds[-1].newest if feeds else None
    return [
        feed
        for feed in feeds
        if not feed.is_discarded or (last and feed.newest and feed.newest.loader_pass is last.loader_pass)
    ]


def _newest() -> Fetch | None:
    for fetch in reversed(list(loaders.recent)):
        source = fetch.loader_pass
        if source.is_one_ahead:
            is_given = source.is_over or fetch.position < source.returned - 1
            if fetch.has_grad and is_given:
                return fetch
        elif fetch.has_grad and not source.is_over:
            return fetch
    return None


def _batches(feeds: list[_Feed]) -> list[events.Batch]:
    """Return one batch for each fetch that the feeds came from, or else one for each feed."""
    found: dict[object, events.Batch] = {}
    origins = [_origins(feed) for feed in feeds]
    is_traced = any(origins)
    if not is_traced:
        origins = [[feed.newest] if feed.newest and not feed.newest.is_used else [] for feed in feeds]
    for feed, fetches in zip(feeds, origins, strict=True):
        for fetch in fetches:
            if fetch not in found:
                fed = next((f for f in feeds if f.is_first_layer and f.newest is feed.newest), feed)
                tensors = (feed if feed.is_first_layer else fed).tensors
                batch = events.Batch(rows=rows.identities(tensors), is_fed=True, is_drawn=fed.is_drawn)
                found[fetch] = _with_origin(batch, fetch, () if is_traced else feed.fetches)
    first_layers = (feed for feed in feeds if feed.is_first_layer)
    return list(found.values()) or [
        events.Batch(rows=rows.identities(feed.tensors), is_fed=True, is_drawn=feed.is_drawn)
        for feed in first_layers
    ]


def _unfed(fetch: Fetch | None) -> list[events.Batch]:
    """Return the batch of a step in which no module was seen, as when a compiled function calls the model."""
    if fetch is None or fetch.is_used:
        return []
    batch = events.Batch(rows=rows.identities(fetch.tensors), is_fed=False, is_drawn=False)
    return [_with_origin(batch, fetch, list(loaders.recent))]


def _with_origin(batch: events.Batch, fetch: Fetch, rivals: Sequence[Fetch]) -> events.Batch:
    batch["indices"], batch["position"] = fetch.indices, fetch.position
    batch["loader_pass"] = fetch.loader_pass.facts
    same_pass = (other for other in rivals if other.loader_pass is fetch.loader_pass)
    if any(other.position == fetch.position - 1 and not other.is_used for other in same_pass):
        batch["is_ambiguous"] = True
    fetch.is_used = True
    return batch


def _origins(feed: _Feed) -> list[Fetch]:
    """Return the fetched batches that a feed's tensors are known to come from."""
    unused = [fetch for fetch in feed.fetches if not fetch.is_used]
    # Without a new fetch, the batch may be one that the program has kept, as `itertools.cycle` does.
    kept = [] if feed.newest in unused[-1:] and feed.newest is feed.fetches[-1] else feed.fetches
    for fetches, is_same in (
        (unused, rows.Reading.begins_at),
        (unused, rows.Reading.has_rows_of),
        (kept, rows.Reading.begins_at),
    ):
        found = [
            _only([fetch for fetch in fetches if any(is_same(tensor, other) for other in fetch.tensors)])
            for tensor in feed.tensors
        ]
        if any(found):
            return list(dict.fromkeys(filter(None, found)))
    return []


def _only(matches: list[Fetch]) -> Fetch | None:
    """Return the match in the newest pass, unless it has several, as for a mask that is always the same."""
    newest = [fetch for fetch in matches if fetch.loader_pass is matches[-1].loader_pass]
    return newest[0] if len(newest) == 1 else None
