"""What torch's imports depend on and change, where `import_recording` cannot find that out by itself.

These facts can change with a release of torch. If a warm run differs from a cold one after an upgrade, look
here first. This module must not import torch, which would reveal it in a process where it is hidden.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

PACKAGE = "torch"

# This module's default arguments capture the default group. Running it again does that and nothing else.
CAPTURES_GROUP = "torch.distributed.nn.functional"

# torch._dynamo replaces this function with a wrapper that imports torch._dynamo, and so the module above.
REBOUND = (("torch", "manual_seed"),)

# torch's C++ may read variables with these prefixes as it is loaded, but it reads `_READ_LATER` only later.
_NATIVE_VARIABLES = ("TORCH_", "PYTORCH_", "C10_", "ATEN_", "GLOG_")
_READ_LATER = (
    *("TORCH_NCCL_", "TORCH_GLOO_", "TORCH_ELASTIC_", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "TORCH_HOME"),
    "PYTORCH_NVML_BASED_CUDA_CHECK",
)

# As torch is loaded, it looks in these only for the allocator's `backend`. It reads the rest at first use.
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")

# pyarrow's jemalloc starts a thread as it is loaded, only to return unused memory sooner.
_ARROW_VARIABLE, _NO_ARROW_THREAD = "JE_ARROW_MALLOC_CONF", "background_thread:false"

_GROUPS = "torch.distributed.distributed_c10d"


def native_variables(extension: str) -> tuple[str, ...]:
    return _NATIVE_VARIABLES if extension.partition(".")[0] == PACKAGE else ()


def is_read_later(variable: str, *values: str | None) -> bool:
    """Return whether torch's C++ is loaded in the same way, whichever of these values the variable has."""
    if variable in _ALLOCATOR_VARIABLES:
        return not any("backend" in (value or "") for value in values)
    return variable.startswith(_READ_LATER)


@contextlib.contextmanager
def without_optional_threads() -> Iterator[None]:
    """Keep native libraries from starting threads that they can do without. `os.environ` does not show it."""
    own = os.environ.get(_ARROW_VARIABLE)
    os.putenv(_ARROW_VARIABLE, f"{own},{_NO_ARROW_THREAD}" if own else _NO_ARROW_THREAD)
    try:
        yield
    finally:
        if _ARROW_VARIABLE in os.environ:
            os.putenv(_ARROW_VARIABLE, os.environ[_ARROW_VARIABLE])
        else:
            os.unsetenv(_ARROW_VARIABLE)


def has_default_group() -> bool:
    world = getattr(sys.modules.get(_GROUPS), "_world", None)
    return world is not None and world.default_pg is not None


@contextlib.contextmanager
def watching_default_group(on_read: Callable[[], None]) -> Iterator[None]:
    """Call back whenever the default group is asked for, as `is_initialized` and `group.WORLD` do."""
    world: Any = getattr(sys.modules.get(_GROUPS), "_World", None)
    if world is None:
        yield
        return
    original = world.default_pg

    def read(instance: object) -> object:
        on_read()
        return original.fget(instance)

    world.default_pg = property(read, original.fset)
    try:
        yield
    finally:
        world.default_pg = original


def has_initialized_cuda() -> bool:
    """Ask the driver, as even `torch.cuda.is_available()` initializes it. No fork can then use a GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


def generator_state() -> bytes:
    return bytes(sys.modules[PACKAGE].default_generator.get_state().numpy())


def holds_groups(module: str) -> bool:
    """Return whether the module's globals may keep a group or a store alive."""
    return module == "torch.distributed" or module.startswith("torch.distributed.")
