"""Reads what only earlier releases wrote, so that every stored run still opens (see tests/stored)."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from faultlab.history import rank_identity
from faultlab.history.assemble import Assembler, shared
from faultlab.history.model import Form, Launch, Process, Wait
from faultlab.protocol import events

_EPSILON_OF_SUMS = 1e-8


class UpgradingAssembler(Assembler):
    """Also accepts `block` events, ranks that have no `rank_identity`, and steps that have no `gradients`.

    A `block` event is a call and its wait in one, which share a number. The timeouts of the wait are in the
    `form` event, and the `key` of a store call is in the `block` event.

    A step's `gradient` is a sum with mixed signs and the sum of the magnitudes. Those two serve as a sketch.
    """

    def __init__(self, first: events.Launch, folder: Path | None) -> None:
        super().__init__(first, folder)
        self._launch.has_default_checks = first.get("defaults", False)
        self._apply["block"] = self._on_block
        self._timeouts: dict[tuple[int, int], tuple[Any, ...]] = {}  # by process id and form number
        self._with_key = functools.lru_cache(maxsize=1024)(_with_key)

    def assemble(self, processes: Iterable[events.Event], in_order: Iterable[events.Event]) -> Launch:
        launch = super().assemble(processes, in_order)
        _add_rank_identities(launch.ranks)
        return launch

    def _on_form(self, event: Any, t: float) -> None:
        super()._on_form(event, t)
        if "timeout" in event:
            self._timeouts[event["p"], event["n"]] = shared(event["timeout"], event.get("asked"))

    def _on_weights(self, event: Any, t: float) -> None:
        if "gradient" in (step := event.get("step") or {}):
            step |= {"gradients": step.pop("gradient")[::-1], "epsilon": _EPSILON_OF_SUMS}
        super()._on_weights(event, t)

    def _on_block(self, event: Any, t: float) -> None:
        if self._launch.stuck:
            return
        call = self._on_call(event, t)
        if "key" in event:
            call.form = self._with_key(call.form, event["key"])
        timeout_s, asked_s = self._timeouts.get((event["p"], event["form"]), (None, None))
        self._begin(event, Wait(call, t, call.thread, timeout_s, asked_s))


def _with_key(form: Form, key: str) -> Form:
    return dataclasses.replace(form, detail=form.detail | {"keys": [key]})


def _add_rank_identities(ranks: list[Process]) -> None:
    """Fill in missing identities. Old releases counted every repeated LOCAL_RANK as a restart."""
    for index, new in enumerate(ranks):
        if new.rank_identity < 0:
            earlier = rank_identity.last_attempts(ranks[:index]) if new.attempt > 1 else []
            over = [old for old in earlier if old.rank == new.rank or (old.exit and old.exit.t < new.started)]
            predecessor = rank_identity.predecessor(new, over, lambda _: True)
            new.rank_identity = predecessor.rank_identity if predecessor else new.id
