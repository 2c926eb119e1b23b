"""Spares torchrun's rendezvous a cost that changes nothing in what it does.

For each line of its log, the rendezvous finds the name of the calling method with `inspect.stack`, which
looks through all loaded modules and reads their source. That is most of what torchrun costs in a warm start,
and the heartbeat repeats it hundreds of times in a hang.
"""

from __future__ import annotations

import sys

MODULE = "torch.distributed.elastic.rendezvous.dynamic_rendezvous"


def install() -> None:
    """Replace the function that finds the name. Call this once `MODULE` has been imported."""
    vars(sys.modules[MODULE])["get_method_name"] = method_name


def method_name(depth: int = 2) -> str:
    try:
        return sys._getframe(depth).f_code.co_name
    except ValueError:
        return "no_method_name"
