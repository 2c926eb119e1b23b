"""The batches that a DataLoader hands out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from faultlab.c10d.taps import corruption
from faultlab.observe import tap
from faultlab.observe.observer import Observer


def install() -> None:
    tap.patch(_BaseDataLoaderIter, "__next__", _next)


def _next(observer: Observer, original: Callable[[object], Any], iterator: object) -> Any:
    """The point comes after the fetch, so that the end of an epoch is no arrival."""
    return corruption.handed_over(observer, "batch", "batch", original(iterator))
