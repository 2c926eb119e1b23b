"""Checkpoints and batches on their way to a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import dataloader
from torch.utils.data._utils import worker

from faultlab.observe.hook_errors import on_behalf
from faultlab.simulated_gpus import devices, patching
from faultlab.simulated_gpus.devices import HOST

_BEFORE_CUDA = 1  # the priority of a deserializer


def install() -> None:
    torch.serialization.register_package(_BEFORE_CUDA, lambda storage: None, _restore_on_gpu)
    patching.around(torch.serialization, "_get_restore_location", _restorer)
    for kind in (torch.UntypedStorage, torch.storage.TypedStorage):
        patching.substitute((kind,), cuda=_storage_to_gpu, pin_memory=lambda storage, device=None: storage)
    patching.around(dataloader._BaseDataLoaderIter, "__init__", _without_pinning)
    patching.around(dataloader._BaseDataLoaderIter, "__next__", _on_host)
    patching.around(worker, "_worker_loop", _on_host)


def _restore_on_gpu(storage: Any, location: str) -> Any:
    gpu = devices.gpu_named(location)
    return None if gpu is None else devices.mark_storage(storage, gpu)


def _restorer(original: Callable[[object], Any], map_location: object) -> Any:
    restore = original(map_location)
    if isinstance(map_location, str | torch.device) and devices.names_host(map_location):
        return lambda storage, location: devices.mark_storage(on_behalf(restore)(storage, location), HOST)
    return restore


def _storage_to_gpu(storage: Any, device: object = None, non_blocking: bool = False) -> Any:
    return devices.mark_storage(storage.clone(), devices.required_gpu(device))


def _without_pinning(original: Callable[..., None], iterator: object, loader: Any) -> None:
    """torch would warn that there is no accelerator."""
    pins, loader.pin_memory = loader.pin_memory, False
    try:
        original(iterator, loader)
    finally:
        loader.pin_memory = pins


def _on_host(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer, devices.local.loads_data = devices.local.loads_data, True
    try:
        return original(*args, **kwargs)
    finally:
        devices.local.loads_data = outer
