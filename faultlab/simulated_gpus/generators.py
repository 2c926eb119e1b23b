"""Gives the host and each GPU a random number generator of their own, as on a real machine.

A job that restores only one of them therefore resumes exactly only if it would on real GPUs. Dropout takes no
generator, and always draws from torch's default one. So that generator holds the state of the GPU in use, and
the generator of any other place is passed explicitly to the functions that draw.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from faultlab.observe import entropy, tap
from faultlab.observe.hook_errors import on_behalf
from faultlab.simulated_gpus import devices, patching
from faultlab.simulated_gpus.devices import HOST, required_gpu

_IN_PLACE = (
    *("uniform_", "normal_", "random_", "bernoulli_"),
    *("exponential_", "geometric_", "log_normal_", "cauchy_"),
)
_FROM_TENSOR = ("bernoulli", "multinomial")
_REAL_STATE_BYTES = 16  # the size of the state in a checkpoint that was saved on a real GPU

_native = torch.default_generator
_by_place: dict[int, torch.Generator] = {HOST: _native}
_seed_of_all: int | None = None


def install() -> None:
    devices.listeners.append(_give_native_to)
    for owner, names in ((torch.Tensor, _IN_PLACE + _FROM_TENSOR), (torch, (*_FROM_TENSOR, "poisson"))):
        for name in names:
            patching.wrap(owner, name, _drawing)
    accelerator = (
        [torch.accelerator, torch.accelerator.random] if hasattr(torch.accelerator, "random") else []
    )
    patching.substitute(
        (torch.cuda, torch.cuda.random, *accelerator),
        get_rng_state=_get_state,
        set_rng_state=_set_state,
        get_rng_state_all=lambda: [_get_state(gpu) for gpu in range(devices.count())],
        set_rng_state_all=_set_all_states,
        manual_seed=_seed_current,
        manual_seed_all=_seed_all,
        seed=lambda: _seed_current(torch.Generator().seed()),
        seed_all=lambda: _seed_all(torch.Generator().seed()),
        initial_seed=lambda device=None: _of(required_gpu(device)).initial_seed(),
    )
    torch.cuda.default_generators = _GpuGenerators()  # type: ignore[assignment]
    for module in (torch, torch.random):
        patching.answer(module, "get_rng_state", lambda: _of(HOST).get_state(), _get_both)
        patching.substitute((module,), set_rng_state=_set_host_state)
    patching.around(torch.random, "fork_rng", _fork_rng)
    patching.around_constructor(torch.Generator, _new_generator)


def takes_generator(name: str) -> bool:
    """Return whether a factory function takes a generator. `rand_like` does so only in later releases."""
    if name.startswith("rand") and name.endswith("_like"):
        return "generator" in getattr(torch.ops.aten, name).overloads()
    return name in ("rand", "randn", "randint", "randperm", "normal")


def choose(place: int | None, kwargs: dict[str, Any]) -> None:
    """Add the generator of `place` to the arguments of a call, unless it would be used anyway."""
    if place is None:
        place = HOST if devices.local.loads_data else devices.in_use
    else:
        devices.note_placed(place)
    if place != devices.in_use and kwargs.get("generator") is None:
        kwargs["generator"] = _of(place)


def _drawing(original: Callable[..., Any]) -> Callable[..., Any]:
    def draw(*args: Any, **kwargs: Any) -> Any:
        place = devices.mark_of(args[0]) if args else None
        choose(place, kwargs)
        return devices.marked(original(*args, **kwargs), place)

    return draw


def _of(place: int) -> torch.Generator:
    if place not in _by_place:
        generator = _by_place[place] = torch.Generator()
        if _seed_of_all is not None:
            generator.manual_seed(_seed_of_all)
        elif entropy.is_fixed():
            generator.manual_seed(entropy.seed_of(f"GPU {place}"))
        else:
            generator.seed()
    return _by_place[place]


def _fork_rng(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Restore the GPUs that the program names. torch would count none, yet restore the one in use."""
    if not patching.is_program() or tap.argument(args, kwargs, 4, "device_type") not in (None, "cuda"):
        return original(*args, **kwargs)
    if tap.argument(args, kwargs, 1, "enabled") is False:
        return original(*args, **kwargs)
    named = tap.argument(args, kwargs, 0, "devices")
    return _restoring([HOST, *map(required_gpu, range(devices.count()) if named is None else named)])


@contextlib.contextmanager
def _restoring(places: Iterable[int]) -> Iterator[None]:
    states = {place: _of(place).get_state() for place in places}
    try:
        yield
    finally:
        for place, state in states.items():
            _of(place).set_state(state)


def _give_native_to(gpu: int) -> None:
    """Swap generators and their states, so that torch's default generator becomes that of this GPU."""
    owner = next(place for place, generator in _by_place.items() if generator is _native)
    other, state = _of(gpu), _native.get_state()
    _native.set_state(other.get_state())
    other.set_state(state)
    _by_place.update({owner: other, gpu: _native})
    torch.default_generator = torch.random.default_generator = _by_place[HOST]  # type: ignore[attr-defined]


class _GpuGenerators:
    """Replaces the tuple `torch.cuda.default_generators`."""

    def __getitem__(self, gpu: int) -> torch.Generator:
        if not 0 <= gpu < max(devices.count(), devices.current() + 1):
            raise IndexError("tuple index out of range")
        return _of(gpu)

    def __len__(self) -> int:
        return devices.count()


def _new_generator(original: Callable[..., Any], cls: type, /, device: object = "cpu") -> Any:
    return original(cls, device if devices.gpu_named(device) is None else "cpu")


def _seed_current(seed: int) -> None:
    _of(devices.current()).manual_seed(int(seed))


def _seed_all(seed: int) -> None:
    global _seed_of_all
    _seed_of_all = int(seed)
    for place, generator in _by_place.items():
        if place != HOST:
            generator.manual_seed(_seed_of_all)


def _get_state(device: object = None) -> torch.Tensor:
    return devices.marked(_of(required_gpu(device)).get_state(), HOST)


def _on_host(state: torch.Tensor) -> torch.Tensor:
    """Refuse a state that is on a GPU, as torch does. `torch.load(map_location="cuda")` puts it there."""
    if devices.mark_of(state) not in (None, HOST):
        raise TypeError("RNG state must be a torch.ByteTensor")
    return state


def _set_state(new_state: torch.Tensor, device: object = None) -> None:
    generator, state = _of(required_gpu(device)), _on_host(new_state).clone()
    if state.numel() == _REAL_STATE_BYTES:
        generator.manual_seed(hash(tuple(state.tolist())))
    else:
        on_behalf(generator.set_state)(state)


def _set_all_states(new_states: list[torch.Tensor]) -> None:
    for gpu, state in enumerate(new_states):
        _set_state(state, gpu)


def _get_both() -> torch.Tensor:
    """Return the states of the host and the GPU in use, joined, for torch's own callers.

    Activation checkpointing sees only CPU tensors, so it would otherwise save only the host's state.
    """
    places = dict.fromkeys([HOST, devices.in_use])
    return torch.cat([_of(place).get_state() for place in places])


def _set_host_state(new_state: torch.Tensor) -> None:
    size = _native.get_state().numel()
    if isinstance(new_state, torch.Tensor) and new_state.numel() == 2 * size:
        _native.set_state(new_state[size:].clone())
        new_state = new_state[:size]
    _of(HOST).set_state(_on_host(new_state))


DTENSOR = "torch.distributed.tensor"
_SEEDS = 1 << 31  # The CPU's generator uses only 32 bits of a seed.


def install_for_dtensors(is_gpu_mesh: Callable[[Any], bool]) -> None:
    """Make random DTensors behave as on GPUs: the replicas of a shard agree, and different shards differ.

    torch achieves this with offsets into a GPU's generator, and does not try on the CPU. Ranks with different
    seeds would begin with different replicas, and ranks with one seed would all draw the same shard.

    Call this once `DTENSOR` has been imported. `is_gpu_mesh` says whether a mesh stands for a mesh of GPUs.
    """
    random = sys.modules[f"{DTENSOR}._random"]
    patching.around(
        random,
        "is_rng_supported_mesh",
        lambda original, device_mesh: is_gpu_mesh(device_mesh) or original(device_mesh),
        aliases_in=DTENSOR,
    )
    patching.put(random, "OffsetBasedRNGTracker", _Tracker)


class _Tracker:
    """Replaces torch's `OffsetBasedRNGTracker`."""

    def __init__(self, device_mesh: object, run_state_sync: bool = True) -> None:
        self.distribute_region_enabled = True
        if run_state_sync:
            generator = _of(devices.in_use)
            state = devices.marked(generator.get_state(), devices.in_use)
            on_behalf(dist.broadcast)(state, 0)
            generator.set_state(state)

    @contextlib.contextmanager
    def _distribute_region(self, spec: Any, generator: torch.Generator | None = None) -> Iterator[None]:
        """Advance every rank's generator equally, and draw each shard from a seed of its own."""
        default = _of(devices.in_use)
        seed = int(torch.randint(_SEEDS, (), device=devices.CPU, generator=generator or default))
        state = default.get_state()
        default.manual_seed(seed + _shard_index(spec))
        try:
            yield
        finally:
            default.set_state(state)


def _shard_index(spec: Any) -> int:
    index, coordinate = 0, spec.mesh.get_coordinate() or ()
    for placement, position, size in zip(spec.placements, coordinate, spec.mesh.shape, strict=False):
        if not (placement.is_replicate() or placement.is_partial()):
            index = index * size + position
    return index
