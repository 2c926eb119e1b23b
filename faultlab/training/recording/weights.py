"""Records the weights after each optimizer step, and samples of all else that decides the next one."""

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
from faultlab.training.recording import digests

_SAMPLED_TENSORS = 8
_SAMPLED_ELEMENTS = 256
_UNREADABLE = digests.Digest(events.UNREADABLE_DIGEST, None)
_SIGNS = numpy.sign(numpy.sin(numpy.arange(1, _SAMPLED_ELEMENTS + 1) ** 2))
_NO_SAMPLE = numpy.zeros(0)

# These are asked for only within `readback.then`.
_Sample = Callable[[], "numpy.ndarray[Any, Any]"]
_Text = Callable[[], str]


class _Layout(NamedTuple):
    ids: list[int]  # of the parameters
    names: list[str]
    event: int


class _Replicas(NamedTuple):
    group: int
    unstepped: set[int]  # the ids of its parameters that no optimizer has updated


# Nothing here keeps a module or an optimizer alive, as that could keep a process group alive too.
_modules: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
_layouts: weakref.WeakKeyDictionary[torch.optim.Optimizer, _Layout] = weakref.WeakKeyDictionary()
_replicated: dict[int, _Replicas] = {}  # by a parameter's id, for as long as DDP holds it
_latest_batch: list[_Text] = []


@functools.cache
def install() -> None:
    modules.register_module_parameter_registration_hook(_note_module)
    modules.register_module_module_registration_hook(_note_module)
    tap.patch(DistributedDataParallel, "__init__", _replicate)
    tap.patch(_BaseDataLoaderIter, "__next__", _next_batch)
    steps.around = _step
    atexit.register(_record_generators)


def _note_module(module: torch.nn.Module, name: str, child: object) -> None:
    _modules[id(module)] = module


def _names(parameters: Sequence[torch.Tensor]) -> list[str]:
    """As the outermost module names them, less the wrappers that DDP and torch.compile add."""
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
    for name in names:
        numbered = (name if n == 1 else f"{name} #{n}" for n in range(1, len(taken) + 2))
        taken.add(free := next(one for one in numbered if one not in taken))
        yield free


def _layout(observer: Observer, optimizer: torch.optim.Optimizer, parameters: list[torch.Tensor]) -> int:
    ids = list(map(id, parameters))
    if optimizer not in _layouts or _layouts[optimizer].ids != ids:
        own = set(ids)
        taken = {
            name
            for other, layout in _layouts.items()
            for parameter, name in zip(layout.ids, layout.names, strict=True)
            if other is not optimizer and parameter not in own
        }
        names = list(_distinct(_names(parameters), taken))
        replicas = [_replicated.get(parameter) for parameter in ids]
        for parameter, its in zip(ids, replicas, strict=True):
            if its:
                its.unstepped.discard(parameter)
        event = observer.emit(events.Parameters, names=names, groups=[its and its.group for its in replicas])
        _layouts[optimizer] = _Layout(ids, names, event)
    return _layouts[optimizer].event


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor).detach()


def _digest(parameter: torch.Tensor) -> Callable[[], digests.Digest]:
    try:
        return readback.read([_local(parameter)], digests.of_tensor, _UNREADABLE)
    except Exception:  # a tensor subclass may raise anything, and the program's step must not
        return lambda: _UNREADABLE


def _sample(value: object) -> _Sample:
    """Evenly spaced elements. Whether a count is a tensor or a number makes no difference."""
    if isinstance(value, int | float):
        return lambda: numpy.array([value], numpy.float64)
    try:
        flat = _local(value).reshape(-1)  # type: ignore[arg-type]
        spaced = flat[:: (flat.numel() // _SAMPLED_ELEMENTS) | 1][:_SAMPLED_ELEMENTS]
    except Exception:  # it is sparse, or no tensor at all
        return lambda: _NO_SAMPLE
    return readback.read([spaced], lambda host: host.to(torch.float64, copy=True).numpy(), _NO_SAMPLE)


def _sampled(values: Sequence[object]) -> _Text:
    samples = [_sample(value) for value in values]
    return lambda: digests.of_bytes(b"".join(sample().tobytes() for sample in samples))


def _optimizer_state(optimizer: torch.optim.Optimizer, parameters: Sequence[torch.Tensor]) -> _Text:
    inner = getattr(optimizer, "optim", optimizer)  # ZeroRedundancyOptimizer keeps the state there
    states = [getattr(inner, "state", {}).get(parameter, {}) for parameter in parameters]
    return _sampled(
        [state[key] for state in states if isinstance(state, dict) for key in sorted(state, key=str)]
    )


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
    """Distributed checkpoint takes a step of size 0, to have an optimizer state to save or to load into."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "_init_optim_state":
        frame = frame.f_back
    return frame is not None


def _step(observer: Observer, optimizer: torch.optim.Optimizer, step: Callable[[], Any]) -> Any:
    if _is_initializing_state():
        return step()
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    trained = [parameter for parameter in parameters if parameter.requires_grad] or parameters
    some = trained[:: -(-len(trained) // _SAMPLED_TENSORS) or 1]
    before = [_sampled(some), _optimizer_state(optimizer, some)]
    rates = [_sample(group.get("lr")) for group in optimizer.param_groups]
    result = step()
    after = [_sampled(some), _optimizer_state(optimizer, some)]
    gradients = [_sample(parameter.grad) for parameter in some]
    batch, generators = list(_latest_batch), _generators()

    def samples() -> events.Samples:
        return events.Samples(
            weights=(before[0](), after[0]()),
            optimizer=(before[1](), after[1]()),
            rates=", ".join(f"{float(first):.12g}" for rate in rates for first in rate()[:1]),
            gradient=_sums([gradient() for gradient in gradients]),
            batch="".join(text() for text in batch),
            generators=generators,
        )

    _record_weights(observer, _layout(observer, optimizer, parameters), parameters, samples)
    return result


def _sums(gradients: list[numpy.ndarray[Any, Any]]) -> list[float]:
    with numpy.errstate(all="ignore"):
        sums = [
            sum(float(g @ _SIGNS[: g.size]) for g in gradients),
            sum(float(abs(g).sum()) for g in gradients),
        ]
    return sums if numpy.isfinite(sums).all() else []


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


def _replicate(observer: Observer, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    wrapper = args[0]
    for module in wrapper.module.modules():  # a copied or unpickled module registered nothing
        _modules[id(module)] = module
    if view := groups.view_of(wrapper.process_group):
        named = {n: p for n, p in wrapper.module.named_parameters() if n not in wrapper.parameters_to_ignore}
        replicas = _Replicas(view.n, set(map(id, named.values())))
        _replicated.update(dict.fromkeys(replicas.unstepped, replicas))
        weakref.finalize(wrapper, _record_unstepped, type(wrapper.module).__name__, named, replicas)


def _record_unstepped(model: str, named: Mapping[str, torch.Tensor], replicas: _Replicas) -> None:
    """As DDP's wrapper goes: the parameters that the program updates by hand, or not at all."""
    rest = {f"{model}.{name}": p for name, p in named.items() if id(p) in replicas.unstepped}
    if rest and tap.observer:
        layout = tap.observer.emit(events.Parameters, names=list(rest), groups=[replicas.group] * len(rest))
        _record_weights(tap.observer, layout, list(rest.values()), None)
    for parameter in map(id, named.values()):
        if _replicated.get(parameter) is replicas:
            del _replicated[parameter]


def _next_batch(observer: Observer, original: Callable[[Any], Any], iterator: Any) -> Any:
    batch = original(iterator)
    _latest_batch[:] = [_sampled(list(_leaves(batch))[:_SAMPLED_TENSORS])]
    return batch


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, Mapping | list | tuple):
        for item in list(value.values() if isinstance(value, Mapping) else value)[:_SAMPLED_TENSORS]:
            yield from _leaves(item)
    else:
        yield value
