"""Imports modules, and records what each one imported, read and changed as it ran.

While a `Recording` imports, it taps the import system, `os.environ`, `os.getcwd` and the default group, and
captures the output. It attributes each event to the innermost module that is running. Every effect that a
program could see must end up in that module's `Record`: either in a field that `preloading` can undo and
repeat, or as a `problem`, which keeps the module from being preloaded.
"""

from __future__ import annotations

import builtins
import contextlib
import importlib
import importlib.util
import os
import random
import re
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import FrameType, FunctionType, ModuleType
from typing import Any, cast

from faultlab.adapters.torchrun import PLACEMENT_VARIABLES
from faultlab.observe import sites
from faultlab.system import linux
from faultlab.warm import cloning, import_effects
from faultlab.warm.import_log import DEFAULT_GROUP
from faultlab.warm.stored_ranks import StoredRank

_MISSING: Any = object()

Settings = tuple[tuple[str, str | None], ...]  # variables with the program's values, or None if it unsets one

_VARIABLE = re.compile(r"[A-Z][A-Z0-9_]+")
# No tap sees what native code reads. The math libraries read these variables as they are loaded.
_NATIVE_VARIABLES = ("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "DNNL_", "ONEDNN_")
# These only derive paths for debugging output, tracebacks, documentation and caches from the current folder.
_MAY_READ_FOLDER = ("torch.", "rich.", "transformers.utils.auto_docstring", "hypothesis.configuration")
_MAY_DRAW = ("rich.",)  # It only numbers the links in its output from a random start.
_MOST_DRAWS = 16  # A module that draws more is doing something else.
_SIGNALS = (
    *(signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGALRM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD),
)

_bootstrap: Any = sys.modules["_frozen_importlib"]


def _numpy_state() -> object:
    get_state = getattr(sys.modules.get("numpy.random.mtrand"), "get_state", None)
    if get_state is None:
        return None
    _, keys, position, *_ = get_state()
    return keys.tobytes(), position


def _folder_state() -> object:
    status = os.stat(".")
    return status.st_ino, status.st_nlink, os.listdir(".")


_USES_RANDOM = "uses Python's global random number generator"
_STATES: dict[str, Callable[[], object]] = {
    _USES_RANDOM: random.getstate,
    "uses torch's global random number generator": import_effects.generator_state,
    "uses NumPy's global random number generator": _numpy_state,
    "sets a signal handler or a timer": lambda: (
        [signal.getsignal(number) for number in _SIGNALS],
        any(signal.getitimer(signal.ITIMER_REAL)),
    ),
    "changes the current folder or writes to it": _folder_state,
}
_RESOURCES: dict[str, Callable[[], list[int]]] = {
    "starts a thread": lambda: linux.threads(os.getpid()),
    "starts a process": lambda: linux.children(os.getpid()),
    "opens a descriptor": cloning.open_descriptors,
}


class SideEffects:
    """Finds what an import does to its process that a fork would not inherit, or would inherit too early."""

    def __init__(self) -> None:
        self._states = {problem: read() for problem, read in _STATES.items()}
        self._owners: dict[str, dict[object, str | None]] = {}

    def begin(self) -> None:
        self._owners = {problem: dict.fromkeys(read()) for problem, read in _RESOURCES.items()}

    def harmless_draws(self, module: str) -> int:
        """Return how many words a module in `_MAY_DRAW` has taken from `random`. Call this before `check`."""
        if module.startswith(_MAY_DRAW):
            twin, now = random.Random(), random.getstate()
            twin.setstate(cast("Any", self._states[_USES_RANDOM]))
            for draws in range(_MOST_DRAWS):
                if twin.getstate() == now:
                    self._states[_USES_RANDOM] = now
                    return draws
                twin.getrandbits(32)
        return 0

    def check(self, module: str) -> str | None:
        """Attribute all changes since the last check to `module`, and return the problem, if any."""
        for problem, read in _RESOURCES.items():
            self._owners[problem] = {item: self._owners[problem].get(item, module) for item in read()}
        before, self._states = self._states, {problem: read() for problem, read in _STATES.items()}
        changed = [problem for problem, state in self._states.items() if before[problem] not in (None, state)]
        return f"{changed[0]} when it is imported" if changed else None

    def lasting(self) -> Iterator[tuple[str, str]]:
        """Yield each module whose threads, processes or descriptors are still there, with its problem."""
        for problem, read in _RESOURCES.items():
            for item in read():
                if module := self._owners[problem].get(item):
                    yield module, f"{problem} when it is imported"


@dataclass(eq=False, slots=True)
class Binding:
    """A name that an import has set in another module."""

    namespace: dict[str, Any]
    name: str
    before: object
    after: object

    def undo(self) -> None:
        if self.before is _MISSING:
            self.namespace.pop(self.name, None)
        else:
            self.namespace[self.name] = self.before

    def redo(self) -> None:
        """Set the name again, unless the program has set it in the meantime."""
        if self.namespace.get(self.name, _MISSING) is self.before:
            self.namespace[self.name] = self.after


@dataclass(eq=False, slots=True)
class Record:
    """What one module did while it was imported."""

    name: str
    origin: str | None
    settings: Settings = ()  # what was set for the import, as the program had set it
    imports: dict[str, None] = field(default_factory=dict)  # in order, whether loaded already or not
    entries: dict[str, Any] = field(default_factory=dict)  # in `sys.modules`: itself, and any aliases
    reads: set[str] = field(default_factory=set)  # variables, and the default group
    prefixes: tuple[str, ...] = ()  # It may also have read the variables that begin with these.
    writes: dict[str, str | None] = field(default_factory=dict)  # variable -> its new value
    bindings: list[Binding] = field(default_factory=list)
    stored_rank: StoredRank | None = None  # The variables that only this statement reads are not in `reads`.
    output: tuple[bytes, ...] = ()  # to descriptors 1 and 2
    draws: int = 0  # 32-bit words that it took from Python's global random number generator
    problem: str | None = None  # what it does that a fork cannot inherit
    names: frozenset[str] | None = None  # if it imports lazily, the names that it had after its import


class _WatchedArguments(list[str]):
    """Stands for `sys.argv`, and reports each look at the arguments. Many imports ask for the first word."""

    def __init__(self, on_read: Callable[[], None]) -> None:
        super().__init__(sys.argv)
        self._on_read = on_read

    def __getitem__(self, index: Any) -> Any:
        if index not in (0, slice(1), slice(0, 1)):
            self._on_read()
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[str]:
        self._on_read()
        return super().__iter__()

    def __contains__(self, word: object) -> bool:
        self._on_read()
        return super().__contains__(word)

    def copy(self) -> list[str]:
        return list(iter(self))


class Recording:
    """Imports modules, and records each. With `vetting` it also looks for side effects, which is slower."""

    def __init__(self, *, vetting: bool, earlier: Iterable[Record] = ()) -> None:
        self.records: dict[str, Record] = {}
        self._stored_ranks = {record.name: record.stored_rank for record in earlier if record.stored_rank}
        self._settings: Settings = ()
        self._raiser = 0, ""  # the id of the latest exception, and the module in which it began
        self._running: list[Record] = []
        self._finished: set[str] = set(sys.modules)
        self._seen = {*sys.modules, "__mp_main__"}  # Each process sets that alias for itself.
        self._effects = SideEffects() if vetting else None
        self._rebound = [
            Binding(vars(sys.modules[home]), name, None, vars(sys.modules[home]).get(name))
            for home, name in import_effects.REBOUND
            if home in sys.modules
        ]
        self._captured: list[int] = []
        self._scanned: dict[int, object] = {}  # by id, the names that a scan has yielded
        self._argv, self._blamed_holders = _WatchedArguments(self._read_arguments), 0

    def import_all(self, batches: Iterable[tuple[Settings, list[str]]]) -> None:
        """Import each list of modules with its settings."""
        for stored in self._stored_ranks.values():
            stored.watch(self._use_rank)
        with contextlib.ExitStack() as stack:
            stack.enter_context(import_effects.without_optional_threads())
            self._tap(stack)
            if self._effects:
                self._effects.begin()
            for self._settings, names in batches:
                with _set_for_now(self._settings):
                    for name in names:
                        if name not in self.records:
                            self._import(name)
        for name, stored in self._stored_ranks.items():
            if not stored.stop_watching():
                record = self.records.setdefault(name, Record(name, None))
                record.problem = "stores the rank when it is imported, and an import depends on that"
        for name, problem in self._effects.lasting() if self._effects else ():
            self.records[name].problem = problem
        for record in self.records.values():
            if record.name in record.entries:  # A later module may have replaced the entry.
                record.entries[record.name] = sys.modules.get(record.name)

    def _import(self, name: str) -> None:
        self._raiser = 0, ""
        try:
            importlib.import_module(name)
        except BaseException as error:
            self.records.setdefault(name, Record(name, None))
            raiser = self._raiser[1] if self._raiser[0] == id(error) else name
            problem = f"raises {type(error).__name__} when it is imported ahead of the program"
            self.records[raiser].problem = problem

    def _tap(self, stack: contextlib.ExitStack) -> None:
        environ: Any = type(os.environ)
        for owner, name, around in (
            (_bootstrap, "_load_unlocked", self._load),
            (_bootstrap, "_gcd_import", self._import_by_name),
            (builtins, "__import__", self._import_statement),
            (environ, "__getitem__", self._read),
            (environ, "__iter__", self._scan),
            (environ, "__setitem__", self._write),
            (environ, "__delitem__", self._write),
            (os, "getcwd", self._read_folder),
        ):
            stack.enter_context(_tapped(owner, name, around))
        stack.enter_context(import_effects.watching_default_group(self._read_group))
        if self._effects:
            stack.callback(setattr, sys, "argv", sys.argv)
            sys.argv = self._argv
        self._captured = [stack.enter_context(_captured(fd)) for fd in (1, 2)]

    def _load(self, load: Callable[[ModuleSpec], ModuleType], spec: ModuleSpec) -> ModuleType:
        name = spec.name
        if name.partition(".")[0] == "faultlab":  # faultlab's own modules are never hidden.
            self._seen.add(name)
            return load(spec)
        is_native = isinstance(spec.loader, ExtensionFileLoader) and "lib-dynload" not in (spec.origin or "")
        prefixes = _NATIVE_VARIABLES + import_effects.native_variables(name) if is_native else ()
        if self._running and self._running[-1].name == name:
            # A package such as cv2 loads its native part under its own name. The two are one record.
            self._running[-1].prefixes += prefixes
            return load(spec)
        self._claim_aliases()
        self._note_import(name)
        self._seen.add(name)
        for running in self._running:  # This module takes the place of an alias that its package has set.
            running.entries.pop(name, None)
        parent, _, child = name.rpartition(".")
        record = self.records[name] = Record(name, spec.origin, self._settings, prefixes=prefixes)
        if parent:
            record.imports[parent] = None
        namespace = getattr(sys.modules.get(parent), "__dict__", {})
        binding = Binding(namespace, child, namespace.get(child, _MISSING), None)
        self._running.append(record)
        holders_of_argv = sys.getrefcount(self._argv)
        try:
            module = record.entries[name] = binding.after = load(spec)
            if (holders := sys.getrefcount(self._argv)) > max(holders_of_argv, self._blamed_holders):
                self._blamed_holders = holders  # The module keeps the list, which a fork replaces.
                self._read_arguments()
            if parent in self._finished:  # Otherwise the package itself imports this module.
                record.bindings.append(binding)
            if _imports_lazily(module):
                record.names = frozenset(vars(module))
            self._finished.add(name)
            return module
        except BaseException as error:
            if self._raiser[0] != id(error):
                self._raiser = id(error), name
            raise
        finally:
            self._finish(record)
            self._running.pop()

    def _finish(self, record: Record) -> None:
        """Note the effects so far. Some may be an importer's, but that always brings this module along."""
        self._claim_aliases()
        output = tuple(map(_drain, self._captured))
        record.output = output if any(output) else ()
        for binding in self._rebound:
            if (now := binding.namespace.get(binding.name)) is not binding.after:
                record.bindings.append(Binding(binding.namespace, binding.name, binding.after, now))
                binding.after = now
        if self._effects:
            record.draws = self._effects.harmless_draws(record.name)
            record.problem = self._effects.check(record.name) or record.problem

    def _claim_aliases(self) -> None:
        """Give the running module the new entries at the end of `sys.modules`, where its own may be too."""
        if not self._running:
            return
        record = self._running[-1]
        for name in reversed(sys.modules):
            if name not in self._seen:
                self._seen.add(name)
                record.entries[name] = sys.modules[name]
            elif name not in (record.name, "__mp_main__"):
                break

    def _note_import(self, name: str) -> None:
        if self._running:
            self._running[-1].imports[name] = None

    def _import_by_name(
        self, original: Callable[..., Any], name: str, package: str | None = None, level: int = 0
    ) -> Any:
        self._note_import(importlib.util.resolve_name("." * level + name, package))
        return original(name, package, level)

    def _import_statement(
        self,
        original: Callable[..., Any],
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Any = (),
        level: int = 0,
    ) -> Any:
        if level == 0:
            self._note_import(name)
        module = original(name, globals, locals, fromlist, level)
        if fromlist and (namespace := getattr(module, "__dict__", None)):
            home = namespace.get("__name__", name) if level else name
            self._note_import(home)
            is_lazy = _imports_lazily(module)
            for item in namespace.get("__all__", ()) if "*" in fromlist else fromlist:
                if f"{home}.{item}" in sys.modules:
                    self._note_import(f"{home}.{item}")
                elif is_lazy and isinstance(value := namespace.get(item), type | FunctionType):
                    # The package has cached this name. A first look-up would import its module.
                    self._note_import(value.__module__)
        return module

    def _read(self, original: Callable[..., Any], environ: Any, key: Any) -> Any:
        if self._running and isinstance(key, str | bytes) and id(key) not in self._scanned:
            name = os.fsdecode(key)
            if not (self._effects and name in PLACEMENT_VARIABLES and self._is_storing_rank()):
                self._running[-1].reads.add(name)
        return original(environ, key)

    def _is_storing_rank(self) -> bool:
        """Return whether the running module is in a statement that a fork can run again by itself."""
        record = self._running[-1]
        frame: FrameType | None = sys._getframe(1)
        while frame and (frame.f_code.co_name, frame.f_code.co_filename) != ("<module>", record.origin):
            frame = frame.f_back
        if frame and not record.stored_rank and (stored := StoredRank.running_in(frame, self._use_rank)):
            record.stored_rank = self._stored_ranks[record.name] = stored
        return bool(frame and record.stored_rank and frame.f_lineno in record.stored_rank.lines)

    def _use_rank(self) -> None:
        if self._running:
            self._running[-1].problem = "uses the rank when it is imported"

    def _scan(self, original: Callable[..., Iterator[Any]], environ: Any) -> Iterator[Any]:
        """Assume that code which iterates over all variables, or copies them, uses the ones that it names."""
        names = list(original(environ))
        self._scanned |= {id(name): name for name in names}
        frame: FrameType | None = sys._getframe(2)
        while self._running and frame and frame.f_globals is not vars(_bootstrap):
            words = [
                word for word in (*frame.f_code.co_consts, *frame.f_locals.values()) if type(word) is str
            ]
            self._running[-1].prefixes += tuple(filter(_VARIABLE.fullmatch, words))
            frame = frame.f_back
        return iter(names)

    def _write(self, original: Callable[..., None], environ: Any, key: Any, *value: Any) -> None:
        original(environ, key, *value)
        if self._running:
            self._running[-1].writes[os.fsdecode(key)] = os.fsdecode(value[0]) if value else None

    def _read_group(self) -> None:
        if self._running:
            self._running[-1].reads.add(DEFAULT_GROUP)

    def _read_arguments(self) -> None:
        if self._running:
            self._running[-1].problem = "reads the command line when it is imported"

    def _read_folder(self, original: Callable[[], str]) -> str:
        frame: FrameType | None = sys._getframe(2)
        while frame and frame.f_globals.get("__name__", "").startswith(("posixpath", "pathlib")):
            frame = frame.f_back
        if (
            frame
            and self._running
            and sites.kind_of(frame.f_code.co_filename) is not sites.Code.STANDARD
            and not f"{frame.f_globals.get('__name__')}.".startswith(_MAY_READ_FOLDER)
        ):
            self._running[-1].problem = "reads the current folder when it is imported"
        return original()


def set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


@contextlib.contextmanager
def _set_for_now(settings: Settings) -> Iterator[None]:
    before = {name: os.environ.get(name) for name, _ in settings}
    for name, value in settings:
        set_variable(name, value)
    yield
    for name, value in settings:
        if os.environ.get(name) == value:
            set_variable(name, before[name])


def _imports_lazily(module: object) -> bool:
    return isinstance(module, ModuleType) and (
        "__getattr__" in vars(module) or hasattr(type(module), "__getattr__")
    )


@contextlib.contextmanager
def _tapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Tap a function for a while. A module may keep the tap, so afterwards it only passes calls on."""
    original, is_on = getattr(owner, name), True

    def tap(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if is_on else original(*args, **kwargs)

    # A class may keep a built-in function, as in Python 3.10's pathlib, and that takes no `self`.
    placed = staticmethod(tap) if owner is os else tap
    setattr(owner, name, placed)
    try:
        yield
    finally:
        is_on = False
        if getattr(owner, name) is placed:
            setattr(owner, name, original)


@contextlib.contextmanager
def _captured(fd: int) -> Iterator[int]:
    """Redirect `fd` to a file in memory, and yield that file."""
    saved, file = os.dup(fd), linux.memfd_create("output")
    os.dup2(file, fd)
    try:
        yield file
    finally:
        os.dup2(saved, fd)
        os.close(saved)
        os.close(file)


def _drain(file: int) -> bytes:
    if not (size := os.lseek(file, 0, os.SEEK_CUR)):
        return b""
    os.lseek(file, 0, os.SEEK_SET)
    return os.pread(file, size, 0)
