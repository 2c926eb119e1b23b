"""Refuses the calls that cannot be simulated. Any such call makes the run a `skip`, even if it is caught."""

from __future__ import annotations

import functools
import linecache
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import torch

from faultlab.c10d.errors import NOT_SIMULATED
from faultlab.observe import sites, tap
from faultlab.protocol import events
from faultlab.simulated_gpus import patching

_CALLS = {
    "torch.cuda": (
        *("CUDAGraph", "graph", "make_graphed_callables", "graph_pool_handle", "ExternalStream"),
        *("MemPool", "CUDAPluggableAllocator", "caching_allocator_alloc", "_compile_kernel"),
    ),
    "torch.accelerator": ("Graph",),
    "torch.cuda.nccl": ("all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter", "unique_id"),
    "torch.distributed": ("shrink_group",),
    "torch.distributed._symmetric_memory": ("empty", "rendezvous", "enable_symm_mem_for_group"),
    "torch.utils.cpp_extension": ("CUDAExtension",),
}
_EXTENSIONS = "torch.utils.cpp_extension"
_TRITON = "triton.runtime"


def install(after_import: patching.AfterImport) -> None:
    for module in _CALLS:
        if module.count(".") == 1 or module == "torch.cuda.nccl":  # `import torch` loads these.
            _refuse_all(module)
        else:
            after_import(module, functools.partial(_refuse_all, module))
    after_import(_EXTENSIONS, lambda: patching.around(sys.modules[_EXTENSIONS], "_jit_compile", _extension))
    after_import(_TRITON, _install_triton)
    patching.put(torch.cuda, "_lazy_init", _reach_cuda)  # Native code calls this before it touches a GPU.


def refuse(call: str) -> NoReturn:
    """Record that a call needs a real GPU, and raise NotImplementedError."""
    if tap.observer:
        tap.observer.emit(events.Unsimulated, call=call, site=sites.site_of(sites.caller(sys._getframe())))
    raise NotImplementedError(f"{call} {NOT_SIMULATED}")


def _refuse_all(module: str) -> None:
    for name in _CALLS[module]:
        refusal = functools.partial(_refuse_call, f"{module}.{name}")
        kind = getattr(sys.modules[module], name, None)
        if isinstance(kind, type):  # It must remain a class, because annotations may name it.
            kind.__new__ = staticmethod(refusal)  # type: ignore[method-assign]
        else:
            patching.around(sys.modules[module], name, refusal)


def _refuse_call(call: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    refuse(call)


def _extension(original: Callable[..., Any], name: str, sources: Any, /, *args: Any, **kwargs: Any) -> Any:
    files = [sources] if isinstance(sources, str) else sources
    if kwargs.get("with_cuda") or any(str(file).endswith((".cu", ".cuh")) for file in files):
        refuse(f"the CUDA extension {name}")
    return original(name, sources, *args, **kwargs)


def _install_triton() -> None:
    """Refuse a kernel only when it is launched. Defining a tuned one must not look for the driver."""
    runtime = sys.modules[_TRITON]
    patching.around(runtime.Autotuner, "__init__", _without_benchmark)
    for kind in (runtime.JITFunction, runtime.Autotuner):
        patching.around(kind, "run", _kernel)


def _without_benchmark(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs | {"do_bench": patching.nothing})


def _kernel(original: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> NoReturn:
    kernel = getattr(kernel, "base_fn", kernel)
    refuse(f"the Triton kernel {kernel.__name__}")


def _reach_cuda() -> NoReturn:
    """Refuse the function of torch that the program called. For a native function, quote the line."""
    frame: FrameType = sys._getframe(1)
    called = None
    while frame.f_back:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("torch."):
            called = f"{module}.{frame.f_code.co_name}"
        elif not module.startswith("faultlab."):
            break
        frame = frame.f_back
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    refuse(called or (f"`{line}`" if line else "a call into CUDA"))
