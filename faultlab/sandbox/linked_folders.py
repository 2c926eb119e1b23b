"""Lets `shutil.rmtree` remove a large folder in a private copy, where that folder is only a link."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from faultlab.observe import tap
from faultlab.protocol.plan import TREE_VARIABLE


def install(after_import: Callable[[str, Callable[[], None]], None]) -> None:
    """Wrap `rmtree`, which refuses to remove a link, once `shutil` is imported in a guarded run."""
    if TREE_VARIABLE in os.environ:
        after_import("shutil", lambda: tap.replace(sys.modules["shutil"], "rmtree", _unsharing))


def _unsharing(rmtree: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(rmtree)
    def unshare_first(*args: Any, **kwargs: Any) -> None:
        path = tap.argument(args, kwargs, 0, "path")
        with contextlib.suppress(OSError, TypeError):
            if os.path.isabs(os.readlink(path)) and os.path.isdir(path):
                os.chmod(path, os.stat(path).st_mode)  # The keeper replaces the link before any change.
        try:
            rmtree(*args, **kwargs)
        except BaseException as error:
            tap.hide_frames(error)
            raise

    return unshare_first
