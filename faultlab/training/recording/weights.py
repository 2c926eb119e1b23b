"""Records the weights after each optimizer step, and samples of everything that decided the step.

Each parameter gets a digest of all its bytes. The optimizer's state and the gradients are only
sampled, which is enough to explain a difference. The weights are read once more when their optimizer is
dropped, because a job may average them after its last step.

Reading a tensor on a GPU must not wait for its stream, so most functions here start a read and return a
callable, which may be called only within `readback.then`.
"""

from __future__ import annotations

import atexit
import functools
import math
import random
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as modules
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parallel import DistributedDataParallel

from faultlab.c10d.taps import cuda_events, groups, readback, steps
from faultlab.observe import entropy, sites, tap
from faultlab.observe.observer import Observer
from faultlab.protocol import events
from faultlab.training.recording import digests, sampling, wholes

_SAMPLED_TENSORS = 8  # This keeps the cost of sampling a step independent of the size of the model.
_MOST_SUMMED = 8  # A job may have an optimizer for each parameter.
_UNREADABLE = digests.Digest(events.UNREADABLE_DIGEST, None)


class _Layout(NamedTuple):
    """The parameters of an optimizer."""

    ids: list[int]
    names: list[str]
    event: int  # the number of the event that recorded the names
    is_under_ddp: bool  # DDP replicates all of them, so their gradients need not show that.
    last_read: weakref.finalize[..., torch.optim.Optimizer]


class _Description(NamedTuple):
    """What the modules say about some parameters."""

    names: list[str]
    sites: list[events.Site | None]  # the lines that built their models
    buffers: list[str]  # the buffers of those models that are meant to hold no NaN


class _Replicas(NamedTuple):
    """The parameters of a DDP wrapper."""

    group: int
    unread: dict[int, tuple[str, torch.Tensor]]  # by id, the parameters that have not been recorded yet
    put_off: dict[tuple[str, ...], list[torch.Tensor]]  # by their names, those whose optimizer is gone


# Nothing here keeps a module or an optimizer alive, as that could keep a process group alive too.
_modules: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
_built_at: dict[int, events.Site | None] = {}  # by a module's id
_layouts: weakref.WeakKeyDictionary[torch.optim.Optimizer, _Layout] = weakref.WeakKeyDictionary()
_unwrappers: weakref.WeakKeyDictionary[torch.nn.Module, Callable[[], None]] = weakref.WeakKeyDictionary()
_replicated: dict[int, _Replicas] = {}  # by a parameter's id, for as long as DDP holds it


@functools.cache
def install() -> None:
    modules.register_module_parameter_registration_hook(_note_module)
    modules.register_module_module_registration_hook(_note_module)
    tap.patch(DistributedDataParallel, "__init__", _wrap_in_ddp)
    steps.around = _step
    steps.on_entry.append(_sum_up_all)
    atexit.register(_record_generators)
    atexit.register(_record_remaining)


def bypasses_ddp(module: torch.nn.Module) -> bool:
    """Return whether DDP replicates a module's parameters, although calling it does not go through DDP."""
    if not _replicated or id(next(torch.nn.Module.parameters(module), None)) not in _replicated:
        return False
    return not any(isinstance(part, DistributedDataParallel) for part in torch.nn.Module.modules(module))


def _note_module(module: torch.nn.Module, name: str, child: object) -> None:
    if id(module) not in _modules:
        _modules[id(module)] = module
        _built_at[id(module)] = _building_line()


def _building_line() -> events.Site | None:
    """Return the user's line that is building a module. The constructors of modules call `__init__`."""
    frame = sites.caller(sys._getframe())
    while frame and frame.f_code.co_name == "__init__" and "__init__" in frame.f_code.co_names:
        frame = sites.caller(frame.f_back)
    return sites.site_of(frame)


def _describe(parameters: Sequence[torch.Tensor]) -> _Description:
    """Name parameters as their outermost module does, without the wrappers of DDP and torch.compile."""
    known = list(_modules.values())
    inner = {id(child) for module in known for child in module._modules.values()}
    owners: dict[int, tuple[str, torch.nn.Module]] = {}
    for root in (module for module in known if id(module) not in inner):
        while isinstance(root, DistributedDataParallel) or "_orig_mod" in root._modules:
            root = next(root.children())
        for name, parameter in torch.nn.Module.named_parameters(root):
            owners.setdefault(id(parameter), (f"{type(root).__name__}.{name}", root))
    found = [owners.get(id(parameter)) for parameter in parameters]
    models = {id(owner[1]): owner[1] for owner in found if owner}
    return _Description(
        [owner[0] if owner else f"parameter {n}" for n, owner in enumerate(found)],
        [_built_at.get(id(owner[1])) if owner else None for owner in found],
        [name for model in models.values() for name in _buffers_without_nan(model)],
    )


def _buffers_without_nan(model: torch.nn.Module) -> Iterator[str]:
    """Name the running statistics of a model, and those of its other buffers that are seen to hold no NaN.

    A buffer may begin as NaN on purpose, to mean "not measured yet".
    """
    for prefix, module in torch.nn.Module.named_modules(model, prefix=type(model).__name__):
        for name, buffer in module._buffers.items():
            if buffer is None or not buffer.is_floating_point():
                continue
            is_readable = buffer.device.type == "cpu"  # Reading it then takes no wait for a stream.
            if isinstance(module, _NormBase) or (is_readable and _digest(buffer)().non_finite != "NaN"):
                yield f"{prefix}.{name}"


def _distinct(names: list[str], taken: set[str]) -> Iterator[str]:
    """Add a number to each name that is taken, as when a program trains two models of one class."""
    for name in names:
        free, number = name, 1
        while free in taken:
            number += 1
            free = f"{name} #{number}"
        taken.add(free)
        yield free


def _layout(observer: Observer, optimizer: torch.optim.Optimizer, parameters: list[torch.Tensor]) -> _Layout:
    """Return the layout of an optimizer's parameters, and record it if they have changed."""
    ids, earlier = list(map(id, parameters)), _layouts.get(optimizer)
    if earlier and earlier.ids == ids:
        return earlier
    if earlier:
        earlier.last_read.detach()
    ours = set(ids)
    taken = {
        name
        for other, layout in _layouts.items()
        for parameter, name in zip(layout.ids, layout.names, strict=True)
        if other is not optimizer and parameter not in ours
    }
    described = _describe(parameters)
    names = list(_distinct(described.names, taken))
    wrappers = [_replicated.get(parameter) for parameter in ids]
    for parameter, wrapper in zip(ids, wrappers, strict=True):
        if wrapper:
            wrapper.unread.pop(parameter, None)
    for wrapper in {id(wrapper): wrapper for wrapper in wrappers if wrapper}.values():
        # The end is too late for frozen parameters, as one rank may merge an adapter into them.
        _record_unread(wrapper, [key for key, (_, p) in wrapper.unread.items() if not p.requires_grad])
    event = observer.emit(
        events.Parameters,
        names=names,
        groups=[wrapper.group if wrapper else None for wrapper in wrappers],
        shapes=list(map(_local_shape, parameters)),
        sites=described.sites,
        buffers=described.buffers,
    )
    last_read = weakref.finalize(optimizer, _record_last, names, parameters)
    _layouts[optimizer] = _Layout(ids, names, event, all(wrappers), last_read)
    return _layouts[optimizer]


def _local_shape(parameter: torch.Tensor) -> list[int]:
    is_lazy = torch.nn.parameter.is_lazy(parameter)
    return [] if is_lazy else list(getattr(parameter, "_local_tensor", parameter).shape)


def _shard(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor).detach()


def _digest(parameter: torch.Tensor) -> Callable[[], digests.Digest]:
    try:
        shard = _shard(parameter)
        if type(shard) is torch.Tensor and shard.layout == torch.strided and _is_freed(shard):
            return lambda: _UNREADABLE
        return readback.read([shard], digests.of_tensor, _UNREADABLE)
    except Exception:  # A tensor subclass may raise anything, and the program's step must not fail.
        return lambda: _UNREADABLE


def _is_freed(tensor: torch.Tensor) -> bool:
    """Return whether the tensor's memory was released, as FSDP does. Reading it would crash the process."""
    return tensor.numel() > 0 and not tensor.untyped_storage().nbytes()


def _sampled(values: Sequence[object]) -> Callable[[], tuple[str, list[float]]]:
    """Start to read samples of the values, for a digest and a sketch of them all."""
    samples = [sampling.sample(value) for value in values]

    def read() -> tuple[str, list[float]]:
        arrays = [sample() for sample in samples]  # A count of steps would drown the rest in the sketch.
        return digests.of_bytes(b"".join(array.tobytes() for array in arrays)), sampling.sketch(
            [array for array in arrays if array.size > 1]
        )

    return read


def _gradient_digest(parameter: torch.Tensor) -> Callable[[], str]:
    """Digest a sample of a gradient. One that is zero or not finite says nothing about the other ranks."""
    sample = sampling.sample(parameter.grad)

    def text() -> str:
        values = sample()
        low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
        if not math.isfinite(high - low) or low == high == 0:
            return events.UNREADABLE_DIGEST
        digest = digests.of_bytes(values.tobytes())
        return events.UNIFORM + digest[1:] if low == high else digest

    return text


def _states(optimizer: torch.optim.Optimizer) -> Any:
    inner = getattr(optimizer, "optim", optimizer)  # ZeroRedundancyOptimizer keeps its state there.
    return getattr(inner, "state", {})


def _optimizer_state(optimizer: torch.optim.Optimizer, parameters: Sequence[torch.Tensor]) -> list[object]:
    states = [_states(optimizer).get(parameter, {}) for parameter in parameters]
    return [state[key] for state in states if isinstance(state, dict) for key in sorted(state, key=str)]


def _generators(parameters: Sequence[torch.Tensor] = ()) -> dict[str, str]:
    """Return a digest of each global generator, and of that of the GPU which holds the parameters."""
    found = {
        "torch": digests.of_bytes(torch.get_rng_state().numpy().data),
        "Python": digests.of_bytes(str(hash(random.getstate()[1])).encode()),
    }
    if numpy_random := sys.modules.get("numpy.random"):
        found["NumPy"] = digests.of_bytes(digests.numpy_state(numpy_random.mtrand._rand._bit_generator))
    # A simulated GPU's generator is part of torch's. A real one keeps its state on the host.
    if parameters and (device := parameters[0].device).type == "cuda" and cuda_events.current_stream(device):
        found["CUDA"] = digests.of_bytes(torch.cuda.get_rng_state(device).numpy().data)
    return found | entropy.digests()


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
    if observer.settings.wholes and began_with:
        _sum_up(observer, optimizer, is_after_step=False)
    result = step()
    if observer.settings.wholes:
        _sum_up(observer, optimizer, is_after_step=True)
    after = _sampled(sampled), _sampled(_optimizer_state(optimizer, sampled))
    gradients = [sampling.sample(parameter.grad) for parameter in sampled]
    generators = _generators(sampled)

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
            generators=generators,
        )
        if began_with:
            found["began_with"] = "".join(read().text for read in began_with)
        return found

    layout = _layout(observer, optimizer, parameters)
    by_hand = [] if layout.is_under_ddp else list(map(_gradient_digest, parameters))
    _record_weights(observer, layout.event, parameters, samples, by_hand)
    return result


def _sum_up_all(observer: Observer, entered: torch.optim.Optimizer) -> None:
    """Sum up the tensors as a step is entered. A job may change its weights between a step and its save."""
    if observer.settings.wholes:
        for optimizer in list(_layouts) if len(_layouts) <= _MOST_SUMMED else {entered} & set(_layouts):
            _sum_up(observer, optimizer, is_after_step=False)


def _sum_up(observer: Observer, optimizer: torch.optim.Optimizer, *, is_after_step: bool) -> None:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    layout = _layout(observer, optimizer, parameters)
    read = wholes.start_reading(layout.names, parameters, _states(optimizer))

    def record() -> None:
        observer.emit(events.Wholes, parameters=layout.event, is_after_step=is_after_step, pieces=read())

    readback.then(record)


def _record_weights(
    observer: Observer,
    layout: int,
    parameters: Sequence[torch.Tensor],
    samples: Callable[[], events.Samples] | None = None,
    gradients: Sequence[Callable[[], str]] = (),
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
            gradients="".join(text() for text in gradients) or None,
            age=round(time.monotonic() - read_s, 6),
        )

    readback.then(record)


def _wrap_in_ddp(observer: Observer, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    wrapper = args[0]
    for module in wrapper.module.modules():  # A copied or unpickled module has called no hook.
        _modules[id(module)] = module
    if view := groups.view_of(wrapper.process_group):
        model, ignored = type(wrapper.module).__name__, wrapper.parameters_to_ignore
        named = wrapper.module.named_parameters()
        replicas = _Replicas(view.n, {id(p): (f"{model}.{n}", p) for n, p in named if n not in ignored}, {})
        _replicated.update(dict.fromkeys(replicas.unread, replicas))
        parameters = [parameter for _, parameter in replicas.unread.values()]
        _unwrappers[wrapper] = weakref.finalize(wrapper, _unwrap, replicas, parameters)


def _unwrap(replicas: _Replicas, parameters: Sequence[torch.Tensor]) -> None:
    """When a DDP wrapper is dropped, record the parameters that were updated by hand or not at all."""
    _record_unread(replicas, list(replicas.unread))
    for names, stepped in replicas.put_off.items():
        _record_outside_step(list(names), stepped, None)
    for parameter in map(id, parameters):
        if _replicated.get(parameter) is replicas:
            del _replicated[parameter]


def _record_remaining() -> None:
    """Read the weights that are still alive at exit. `weakref` would do so after the recording has ended."""
    for layout in list(_layouts.values()):
        layout.last_read()
    for unwrap in list(_unwrappers.values()):
        unwrap()


def record_at_stop() -> None:
    """Record the generators, and the replicas that no optimizer updates, in the middle of training."""
    _record_generators()
    for replicas in {id(replicas): replicas for replicas in _replicated.values()}.values():
        _record_unread(replicas, list(replicas.unread))


def _record_last(names: list[str], parameters: list[torch.Tensor]) -> None:
    """Record the weights of a dropped optimizer, or leave that to a DDP wrapper which may yet change them."""
    if wrapper := next(filter(None, (_replicated.get(id(parameter)) for parameter in parameters)), None):
        wrapper.put_off[tuple(names)] = parameters
    else:
        _record_outside_step(names, parameters, None)


def _record_unread(replicas: _Replicas, ids: Sequence[int]) -> None:
    named = dict(map(replicas.unread.pop, ids))
    _record_outside_step(list(named), list(named.values()), replicas.group)


def _record_outside_step(names: list[str], parameters: Sequence[torch.Tensor], group: int | None) -> None:
    if names and tap.observer:
        layout = tap.observer.emit(events.Parameters, names=names, groups=[group] * len(names))
        _record_weights(tap.observer, layout, parameters)
