"""Brings faultlab into the children of a pytest that runs with `--fault-record`.

Many children of a test are no ranks, and have to run as they always do. So a new Python loads little more
than this module until it imports torch. A fork of pytest gets its taps as it begins, since pytest has none.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from types import SimpleNamespace

from faultlab.protocol.recording import RECORD_VARIABLE
from faultlab.rank.startup import imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_FOR_RANKS = ("descendant", "torch_library", "points.callables", "points.files", "points.training_loop")
# pytest has imported these before they were tapped, and its modules may know them under other names.
_ALIASED = ("init_process_group", "new_group", "destroy_process_group")

# This is the recording process's folder, if there is one. It is kept here, as a test may clear its variables.
folder: str | None = None


def start() -> None:
    """Have a new Python join once it has imported torch. `faultlab.pth` and `sitecustomize` call this."""
    global folder
    if not folder:
        folder = os.environ[RECORD_VARIABLE]
        imports.after("torch", _join)


def prepare_fork() -> None:
    """Do once in pytest what each of its forks would have to do. This installs no tap."""
    for name in _FOR_RANKS:
        importlib.import_module(f"faultlab.rank.{name}")
    sys.modules["faultlab.observe.tap"].index_aliases()


def start_in_fork(of_recording: str) -> None:
    """Have a fork of pytest join if it makes a process group."""
    global folder
    folder = of_recording
    imports.after("torch", _tap_fork)


@contextlib.contextmanager
def shielded() -> Iterator[None]:
    """Keep an error in faultlab's start-up from a recorded test, and report it for the summary."""
    try:
        yield
    except Exception as error:
        if not folder:
            raise
        with contextlib.suppress(Exception):
            from faultlab.rank import passive

            passive.ask(folder, "broken", error=f"{type(error).__name__}: {error}")


@shielded()
def _join() -> None:
    from faultlab.rank import descendant

    descendant.start_recorded(is_fork=False)


@shielded()
def _tap_fork() -> None:
    from faultlab.observe import tap
    from faultlab.rank import descendant

    dist = sys.modules["torch.distributed"]
    untapped = SimpleNamespace(**{name: getattr(dist, name) for name in _ALIASED})
    descendant.start_recorded(is_fork=True)
    for name in _ALIASED:
        tap.replace(untapped, name, lambda original: getattr(dist, original.__name__), aliases_in="")
