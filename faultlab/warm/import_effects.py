"""What importing torch's modules depends on, and what it changes. This file does not import torch."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

PACKAGE = "torch"

# Its default arguments capture the default group. Running it a second time does that and nothing else.
CAPTURES_GROUP = "torch.distributed.nn.functional"

# torch._dynamo replaces this with a wrapper that imports torch._dynamo, and so the module above.
REBOUND = (("torch", "manual_seed"),)

# Variables that torch's C++ may read as it is loaded, and those among them that it reads only later.
_NATIVE_VARIABLES = ("TORCH_", "PYTORCH_", "C10_", "ATEN_", "GLOG_")
READ_LATER = (
    *("TORCH_NCCL_", "TORCH_GLOO_", "TORCH_ELASTIC_", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "TORCH_HOME"),
    "PYTORCH_NVML_BASED_CUDA_CHECK",
)

_GROUPS = "torch.distributed.distributed_c10d"


def native_variables(extension: str) -> tuple[str, ...]:
    return _NATIVE_VARIABLES if extension.partition(".")[0] == PACKAGE else ()


def has_default_group() -> bool:
    world = getattr(sys.modules.get(_GROUPS), "_world", None)
    return world is not None and world.default_pg is not None


@contextlib.contextmanager
def watching_default_group(on_read: Callable[[], None]) -> Iterator[None]:
    """Calls back whenever the default group is asked for, as `is_initialized` and `group.WORLD` do."""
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
    """If so, no fork can use a GPU. Even `torch.cuda.is_available()` does it, so the driver is asked."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


def generator_state() -> bytes:
    return bytes(sys.modules[PACKAGE].default_generator.get_state().numpy())


def reseed(torch: Any) -> None:
    torch.default_generator.seed()


def holds_groups(module: str) -> bool:
    """Whether the module's globals may keep a group or a store alive."""
    return module == "torch.distributed" or module.startswith("torch.distributed.")
