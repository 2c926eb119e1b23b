"""Records the weights after each optimizer step, and samples of everything that decided the step.

Each parameter gets a digest of all its bytes. The optimizer's state, the gradients and the batch are only
sampled, which is enough to explain a difference. Reading a tensor on a GPU must not wait for its stream, so
most functions here start a read and return a callable, which may be called only within `readback.then`.
"""

from __future__ import annotations

import atexit
import functools
import random
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch.nn.modules import module as modules
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data.dataloader import _BaseDataLoaderIter

from faultlab.c10d.taps import groups, readback, steps
from faultlab.observe import tap
from faultlab.observe.observer import Observer
from faultlab.protocol import events
from faultlab.training.recording import digests, sampling

_SAMPLED_TENSORS = 8  # This keeps the cost of sampling a step independent of the size of the model.
_UNREADABLE = digests.Digest(events.UNREADABLE_DIGEST, None)

_Text = Callable[[], str]


class _Layout(NamedTuple):
    """The parameters of an optimizer."""

    ids: list[int]
    names: list[str]
    event: int  # the number of the event that recorded the names


class _Replicas(NamedTuple):
    """The parameters of a DDP wrapper."""

    group: int
    unstepped: set[int]  # the ids of the parameters that no optimizer has updated


# Nothing here keeps a module or an optimizer alive, as that could keep a process group alive too.
_modules: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
_layouts: weakref.WeakKeyDictionary[torch.optim.Optimizer, _Layout] = weakref.WeakKeyDictionary()
_replicated: dict[int, _Replicas] = {}  # by a parameter's id, for as long as DDP holds it
_latest_batch: list[_Text] = []  # This is empty until a DataLoader has returned a batch.


@functools.cache
def install() -> None:
    modules.register_module_parameter_registration_hook(_note_module)
    modules.register_module_module_registration_hook(_note_module)
    tap.patch(DistributedDataParallel, "__init__", _wrap_in_ddp)
    tap.patch(_BaseDataLoaderIter, "__next__", _next_batch)
    steps.around = _step
    atexit.register(_record_generators)


def _note_module(module: torch.nn.Module, name: str, child: object) -> None:
    _modules[id(module)] = module


def _names(parameters: Sequence[torch.Tensor]) -> list[str]:
    """Name parameters as their outermost module does, without the wrappers of DDP and torch.compile."""
    known = list(_modules.values())
    inner = {id(child) for module in known for child in module._modules.values()}
    names: dict[int, str] = {}
    for root in (module for module in known if id(module) not in inner):
        while isinstance(root, DistributedDataParallel) or "_orig_mod" in root._modules:
            root = next(root.children())
        for name, parameter in torch.nn.Module.named_parameters(root):
            names.setdefault(id(parameter), f"{type(root).__name__}.{name}")
    return [names.get(id(parameter), f"parameter {n}") for n, parameter in enumerate(parameters)]


def _distinct(names: list[str], taken: set[str]) -> Iterator[str]:
    """Add a number to each name that is taken, as when a program trains two models of one class."""
    for name in names:
        free, number = name, 1
        while free in taken:
            number += 1
            free = f"{name} #{number}"
        taken.add(free)
        yield free


def _layout(observer: Observer, optimizer: torch.optim.Optimizer, parameters: list[torch.Tensor]) -> int:
    """Return the number of the event that names an optimizer's parameters, and record it if they changed."""
    ids = list(map(id, parameters))
    if optimizer not in _layouts or _layouts[optimizer].ids != ids:
        ours = set(ids)
        taken = {
            name
            for other, layout in _layouts.items()
            for parameter, name in zip(layout.ids, layout.names, strict=True)
            if other is not optimizer and parameter not in ours
        }
        names = list(_distinct(_names(parameters), taken))
        replicas = [_replicated.get(parameter) for parameter in ids]
        for parameter, wrapper in zip(ids, replicas, strict=True):
            if wrapper:
                wrapper.unstepped.discard(parameter)
        replica_groups = [wrapper.group if wrapper else None for wrapper in replicas]
        event = observer.emit(events.Parameters, names=names, groups=replica_groups)
        _layouts[optimizer] = _Layout(ids, names, event)
    return _layouts[optimizer].event


def _shard(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor).detach()


def _digest(parameter: torch.Tensor) -> Callable[[], digests.Digest]:
    try:
        return readback.read([_shard(parameter)], digests.of_tensor, _UNREADABLE)
    except Exception:  # A tensor subclass may raise anything, and the program's step must not fail.
        return lambda: _UNREADABLE


def _sample_digest(values: Sequence[object]) -> _Text:
    samples = [sampling.sample(value) for value in values]
    return lambda: digests.of_bytes(b"".join(sample().tobytes() for sample in samples))


def _sampled(values: Sequence[object]) -> Callable[[], tuple[str, list[float]]]:
    """Start to read samples of the values, for a digest and a sketch of them all."""
    samples = [sampling.sample(value) for value in values]

    def read() -> tuple[str, list[float]]:
        arrays = [sample() for sample in samples]
        return digests.of_bytes(b"".join(array.tobytes() for array in arrays)), sampling.sketch(arrays)

    return read


def _optimizer_state(optimizer: torch.optim.Optimizer, parameters: Sequence[torch.Tensor]) -> list[object]:
    inner = getattr(optimizer, "optim", optimizer)  # ZeroRedundancyOptimizer keeps its state there.
    states = [getattr(inner, "state", {}).get(parameter, {}) for parameter in parameters]
    return [state[key] for state in states if isinstance(state, dict) for key in sorted(state, key=str)]


def _generators() -> dict[str, str]:
    found = {
        "torch": digests.of_bytes(torch.get_rng_state().numpy().data),
        "Python": digests.of_bytes(str(hash(random.getstate()[1])).encode()),
    }
    if "numpy.random" in sys.modules:
        state: Any = numpy.random.get_state(legacy=False)["state"]
        found["NumPy"] = digests.of_bytes(b"".join(numpy.asarray(part).tobytes() for part in state.values()))
    return found


def _record_generators() -> None:
    if tap.observer:
        tap.observer.emit(events.Generators, states=_generators())


def _is_initializing_state() -> bool:
    """Return whether this is the empty step that distributed checkpoint takes to create optimizer state."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "_init_optim_state":
        frame = frame.f_back
    return frame is not None


def _step(observer: Observer, optimizer: torch.optim.Optimizer, step: Callable[[], Any]) -> Any:
    if _is_initializing_state():
        return step()
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    trained = [parameter for parameter in parameters if parameter.requires_grad] or parameters
    sampled = sampling.evenly(trained, _SAMPLED_TENSORS)
    before = _sampled(sampled), _sampled(_optimizer_state(optimizer, sampled))
    began_with = [] if optimizer in _layouts else [_digest(parameter) for parameter in parameters]
    rates = [sampling.sample(group.get("lr")) for group in optimizer.param_groups]
    result = step()
    after = _sampled(sampled), _sampled(_optimizer_state(optimizer, sampled))
    gradients = [sampling.sample(parameter.grad) for parameter in sampled]
    batch, generators = list(_latest_batch), _generators()

    def samples() -> events.Samples:
        weights, state = ((first(), last()) for first, last in zip(before, after, strict=True))
        found = events.Samples(
            weights=(weights[0][0], weights[1][0]),
            weight_sketches=(weights[0][1], weights[1][1]),
            optimizer=(state[0][0], state[1][0]),
            optimizer_sketches=(state[0][1], state[1][1]),
            rates=", ".join(f"{float(first):.12g}" for rate in rates for first in rate()[:1]),
            gradients=sampling.sketch([gradient() for gradient in gradients]),
            epsilon=max((torch.finfo(p.dtype).eps for p in sampled if p.is_floating_point()), default=0.0),
            batch="".join(text() for text in batch),
            generators=generators,
        )
        if began_with:
            found["began_with"] = "".join(read().text for read in began_with)
        return found

    _record_weights(observer, _layout(observer, optimizer, parameters), parameters, samples)
    return result


def _record_weights(
    observer: Observer,
    layout: int,
    parameters: Sequence[torch.Tensor],
    samples: Callable[[], events.Samples] | None,
) -> None:
    reads, read_s = [_digest(parameter) for parameter in parameters], time.monotonic()

    def record() -> None:
        found, step = [read() for read in reads], samples() if samples else None
        observer.emit(
            events.Weights,
            parameters=layout,
            digests="".join(digest.text for digest in found),
            non_finite=[(n, digest.non_finite) for n, digest in enumerate(found) if digest.non_finite],
            step=step,
            age=round(time.monotonic() - read_s, 6),
        )

    readback.then(record)


def _wrap_in_ddp(observer: Observer, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    wrapper = args[0]
    for module in wrapper.module.modules():  # A copied or unpickled module has called no hook.
        _modules[id(module)] = module
    if view := groups.view_of(wrapper.process_group):
        named = {n: p for n, p in wrapper.module.named_parameters() if n not in wrapper.parameters_to_ignore}
        replicas = _Replicas(view.n, set(map(id, named.values())))
        _replicated.update(dict.fromkeys(replicas.unstepped, replicas))
        weakref.finalize(wrapper, _record_unstepped, type(wrapper.module).__name__, named, replicas)


def _record_unstepped(model: str, named: Mapping[str, torch.Tensor], replicas: _Replicas) -> None:
    """When a DDP wrapper is dropped, record the parameters that were updated by hand or not at all."""
    rest = {f"{model}.{name}": p for name, p in named.items() if id(p) in replicas.unstepped}
    if rest and tap.observer:
        layout = tap.observer.emit(events.Parameters, names=list(rest), groups=[replicas.group] * len(rest))
        _record_weights(tap.observer, layout, list(rest.values()), None)
    for parameter in map(id, named.values()):
        if _replicated.get(parameter) is replicas:
            del _replicated[parameter]


def _next_batch(observer: Observer, original: Callable[[Any], Any], iterator: Any) -> Any:
    batch = original(iterator)
    _latest_batch[:] = [_sample_digest(list(_leaves(batch))[:_SAMPLED_TENSORS])]
    return batch


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, Mapping | list | tuple):
        for item in list(value.values() if isinstance(value, Mapping) else value)[:_SAMPLED_TENSORS]:
            yield from _leaves(item)
    else:
        yield value
