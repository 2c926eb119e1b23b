"""Gives the sources of entropy in a process fixed values, which differ between ranks and launches.

This module names each process, and `observe.entropy` derives the numbers from that name. `generators` seeds
the generators of Python, NumPy and torch, `system` answers direct requests for entropy, and `clock` fixes
seeds that are made from the time or the pid. The last two change only the lines that `seed_lines` finds.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import os
import re
import sys
import threading
from collections.abc import Callable
from typing import Any

from faultlab.observe import entropy, hook_errors, tap
from faultlab.protocol.plan import LAUNCHER_VARIABLE
from faultlab.rank.entropy import clock, generators, system
from faultlab.rank.startup import imports

# These tell a process which of several equal ones it is, before it has a rank.
_PLACE_VARIABLES = ("LOCAL_RANK", "NODE_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_SMALL_NUMBER = re.compile(r"(-[\w-]+=)?\d{1,3}")  # It may be a rank. A port would differ between runs.
# The child may run another Python, which lacks faultlab.
_IN_SPAWNED_CHILD = "try: from faultlab.rank.entropy import fix\nexcept ImportError: pass\nelse: fix(*args)"

_forking = threading.local()


def fix_rank(launch: str, rank: int | None, folder: str) -> None:
    """Fix the entropy of a process that the harness has started. `launch` is `Settings.entropy`."""
    fix(_numbered(f"{launch} rank {rank}", folder))


def fix_below_command(launch: str, program: str, folder: str) -> None:
    """Fix the entropy of a new Python process, of which the harness does not know yet."""
    env = os.environ
    if "RANK" in env:
        # The nodes of one job get their ranks in any order, while separate jobs repeat each other's ranks.
        is_one_node = env.get("GROUP_WORLD_SIZE", "1") == "1"
        place = [env["RANK"], env[LAUNCHER_VARIABLE] if is_one_node else ""]
    else:
        place = [env.get(name, "") for name in (LAUNCHER_VARIABLE, *_PLACE_VARIABLES)]
        place += filter(_SMALL_NUMBER.fullmatch, sys.argv[1:])
    fix(_numbered(f"{launch} {program} {place}", folder))


def _numbered(name: str, folder: str) -> str:
    """Count the processes of this launch that have had the name, so that a restarted one differs."""
    stem = os.path.join(folder, f"entropy-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}")
    for number in itertools.count():
        try:
            os.close(os.open(f"{stem}-{number}", os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            break
        except FileExistsError:
            continue
        except OSError:  # The launch is over, or this process may not write there.
            break
    return f"{name} {number}"


def fix(name: str, script: str = "") -> None:
    """Call this before the program's first line, so that the program's own seeds win."""
    entropy.begin(name)
    _install()
    generators.seed_global_ones()
    clock.fix_seeds_in(script or sys.argv[0])


@functools.cache
def _install() -> None:
    generators.install()
    system.install()
    clock.install()
    tap.replace(threading.Thread, "start", _starting_thread)
    os.register_at_fork(before=_before_fork, after_in_child=_in_forked_child)
    module = "multiprocessing.spawn"
    imports.after(module, lambda: tap.replace(sys.modules[module], "get_preparation_data", _preparing))


def _starting_thread(start: Callable[[threading.Thread], None]) -> Callable[..., None]:
    passed_on = hook_errors.on_behalf(start)

    def start_with_own_numbers(thread: threading.Thread) -> None:
        entropy.give_own_numbers(thread)
        passed_on(thread)

    return functools.wraps(start)(tap.guarded(start_with_own_numbers))


def _before_fork() -> None:
    _forking.name = entropy.next_name()


def _in_forked_child() -> None:
    """Python seeds `random` anew in a fork. The generators of NumPy and torch keep their states."""
    entropy.begin(_forking.name, is_fork=True)
    generators.seed_python()


class _FixWhenUnpickled:
    def __init__(self, script: str) -> None:
        self._args = entropy.next_name(), script

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_IN_SPAWNED_CHILD, {"args": self._args})


def _preparing(get_data: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    """A spawned child unpickles this data before it imports the program, and ignores unknown keys."""
    passed_on = hook_errors.on_behalf(get_data)

    def with_entropy(name: str) -> dict[str, Any]:
        data = passed_on(name)
        return data | {"faultlab": _FixWhenUnpickled(data.get("init_main_from_path", ""))}

    return functools.wraps(get_data)(tap.guarded(with_entropy))
