"""Seeds the generators of Python, NumPy and torch wherever they would take the system's entropy."""

from __future__ import annotations

import ctypes
import functools
import gc
import random
import sys
from collections.abc import Callable
from typing import Any

from faultlab.observe import entropy, hook_errors, sites, tap
from faultlab.rank.entropy.system import asker
from faultlab.rank.startup import imports

_CUDA_SEEDS = 1 << 53  # torch keeps a GPU's seed small enough for a double.
_PROGRAMS = ("__main__", "__mp_main__")


def install() -> None:
    tap.replace(random.Random, "seed", _seeding)
    random.seed = random._inst.seed
    _when_loaded("numpy.random", _tap_numpy)
    _when_loaded("torch", _tap_torch)


def seed_global_ones() -> None:
    seed_python()
    _when_loaded("numpy.random", _seed_numpy)
    _when_loaded("torch", _seed_torch)


def set_native_method(owner: type, name: str, method: object) -> None:
    """Set an attribute of a class that is written in C, which `setattr` refuses to do."""
    gc.get_referents(vars(owner))[0][name] = method
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


def _when_loaded(name: str, use: Callable[[Any], None]) -> None:
    """A preloaded module is used at once, as another may lead the program to it without an import."""
    if name in tap.hidden_modules:
        use(tap.hidden_modules[name])
    else:
        imports.after(name, tap.installer(lambda: use(sys.modules[name])))


def _fresh_seed(bits: int) -> int | None:
    """Return None for a generator that keeps the system's entropy.

    Those are Python's own, and those that a library makes as it is imported. They are there to stay out of
    reach of the program's seeds, as for the names of temporary files and of files in a cache.
    """
    frame = asker()
    if frame is None or sites.kind_of(frame.f_code.co_filename) not in (sites.Code.USER, sites.Code.LIBRARY):
        return None
    *_, outermost = entropy.frames_up_to_module()
    is_import = (
        outermost.f_code.co_name == "<module>" and outermost.f_globals.get("__name__") not in _PROGRAMS
    )
    if is_import and sites.kind_of(outermost.f_code.co_filename) is sites.Code.LIBRARY:
        return None
    return int.from_bytes(entropy.draw((bits + 7) // 8, frame), "big") >> -bits % 8


def _seeding(seed: Callable[..., None]) -> Callable[..., None]:
    passed_on = hook_errors.on_behalf(seed)

    def seed_fixed(self: random.Random, a: object = None, *args: Any, **kwargs: Any) -> None:
        if self is random._inst:
            entropy.before_seeding("Python")
        passed_on(self, _fresh_seed(128) if a is None else a, *args, **kwargs)

    return functools.wraps(seed)(tap.guarded(seed_fixed, seed))


def seed_python() -> None:
    entropy.untouched.pop("Python", None)
    random.seed(seed := entropy.seed_of("Python"))
    first, twin = random.getstate(), random.Random(seed)
    twin.getrandbits(32)
    second = twin.getstate()
    # rich takes one word when it is imported, to number the links in its output.
    entropy.untouched["Python"] = lambda: (
        (state := random.getstate()) == first or (state == second and "rich.style" in sys.modules)
    )


def _tap_numpy(module: Any) -> None:
    real = module.bit_generator.randbits  # Every generator that is given no seed gets one from here.
    module.bit_generator.randbits = lambda bits: _fresh_seed(bits) or real(bits)

    def noting(seed: Callable[..., None]) -> Callable[..., None]:
        passed_on = hook_errors.on_behalf(seed)

        def note_first(*args: Any, **kwargs: Any) -> None:
            entropy.before_seeding("NumPy")
            passed_on(*args, **kwargs)

        return functools.wraps(seed)(tap.guarded(note_first))

    tap.replace(module, "seed", noting)
    module.mtrand.seed = module.seed  # pickle looks for it there.


def _seed_numpy(module: Any) -> None:
    def state() -> list[bytes]:
        parts = module.get_state(legacy=False)["state"].values()
        return [part.tobytes() if hasattr(part, "tobytes") else part for part in parts]

    entropy.untouched.pop("NumPy", None)
    module.seed(divmod(entropy.seed_of("NumPy"), 1 << 32))
    first = state()
    entropy.untouched["NumPy"] = lambda: state() == first


def _tap_torch(torch: Any) -> None:
    """`torch.Generator()` itself needs nothing, since it always starts from the same seed."""
    native = torch._C.Generator
    real_seed, real_manual_seed = map(hook_errors.on_behalf, (native.seed, native.manual_seed))

    def seed(self: Any) -> Any:
        number = _fresh_seed(64)
        if number is None:
            return real_seed(self)
        number = number if self.device.type == "cpu" else number % _CUDA_SEEDS
        self.manual_seed(number)
        return number

    def manual_seed(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self is torch.default_generator:
            entropy.before_seeding("torch")
        return real_manual_seed(self, *args, **kwargs)

    for name, method in (("seed", seed), ("manual_seed", manual_seed)):
        set_native_method(native, name, functools.wraps(getattr(native, name))(tap.guarded(method)))


def _seed_torch(torch: Any) -> None:
    def as_bytes(state: Any) -> bytes:
        return ctypes.string_at(state.data_ptr(), state.numel())

    def is_untouched() -> bool:
        held = as_bytes(torch.get_rng_state())
        if gpu := held[len(first) :]:  # This is the state of a simulated GPU. It begins with its seed.
            new = torch.Generator().manual_seed(int.from_bytes(gpu[:8], sys.byteorder))
            return held == first + as_bytes(new.get_state())
        return held == first

    entropy.untouched.pop("torch", None)
    first = as_bytes(torch.default_generator.manual_seed(entropy.seed_of("torch")).get_state())
    entropy.untouched["torch"] = is_untouched

    def seed_gpus() -> None:
        for gpu, generator in enumerate(torch.cuda.default_generators):
            generator.manual_seed(entropy.seed_of(f"GPU {gpu}") % _CUDA_SEEDS)

    # torch runs this if it ever initializes CUDA, before what the program has asked for until then.
    torch.cuda._queued_calls.insert(0, (seed_gpus, []))
