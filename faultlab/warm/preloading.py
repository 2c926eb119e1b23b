"""Imports modules before the fork, and hides each one until the program itself imports it.

A hidden module is missing from `sys.modules` and from its package, and the variables that it set are unset.
The program's import reveals exactly the modules that a real import would have loaded, and repeats their
recorded effects. So a bug that depends on the order of imports, as the pinned default group does, still
shows. A module cannot be loaded a second time, so if a real import would have run differently, the fork must
not go on. It asks the harness to make the run again without that module.
"""

from __future__ import annotations

import _imp
import contextlib
import functools
import gc
import importlib
import os
import random
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

from faultlab.observe import sites, tap
from faultlab.protocol.nodes import as_without_nodes
from faultlab.protocol.plan import TREE_VARIABLE
from faultlab.rank import control
from faultlab.rank.startup import imports
from faultlab.warm import import_effects, import_log
from faultlab.warm.import_log import Batch, Learned
from faultlab.warm.import_recording import Record, Recording, Settings, set_variable

_OBJECTS_PER_COLLECTION = 100_003

_bootstrap: Any = sys.modules["_frozen_importlib"]
_find_spec: Callable[..., ModuleSpec | None] = _bootstrap._find_spec

_records: dict[str, Record] = {}
_hidden: dict[str, Record] = {}  # A record is also listed under its module's aliases.
_of_torch: set[str] = set()  # the modules that `import torch` has loaded
_dependent_in_torch: list[Record] = []  # the records of those that read variables
_environ: dict[str, str] = {}  # the variables before the imports
_written: set[tuple[str, str | None]] = set()  # the values that the imports gave to variables
_path: set[str] = set()  # `sys.path` during the imports
_top_names: set[str] = set()  # the top-level modules that the imports asked for, found or not
_batches: list[Batch] = []  # those that have been preloaded
_left_out: set[str] = set()  # Their imports need no line in the log.
_files: dict[str, tuple[int, int] | None] = {}  # the signature of each imported file


def preload_torch(own_modules: list[str]) -> None:
    """Import and hide torch. `own_modules`, of faultlab, would reveal parts of it if imported later."""
    _environ.update(os.environ)
    recording = Recording(vetting=False)
    _record(recording, [((), [import_effects.PACKAGE, *own_modules])])
    importlib.import_module(import_effects.PACKAGE)  # This raises the error, if the import failed.
    _of_torch.update(recording.records)
    _dependent_in_torch.extend(record for record in _records.values() if record.reads or record.prefixes)
    _hide(list(recording.records.values()))


def preload(learned: Learned) -> dict[str, str]:
    """Import and hide the modules that were learned since the last call.

    If any is unfit, return the reasons: this process is spoiled.
    """
    if not _environ:
        _environ.update(os.environ)
    batches, left_out = learned.batches[len(_batches) :], learned.left_out
    _batches.extend(batches)
    _left_out.update(left_out)
    hidden = [record for record in _records.values() if record.name in _hidden]
    _show(hidden)
    recording = Recording(vetting=True, earlier=hidden)
    _record(
        recording,
        [(_settings(batch), [name for name in batch.modules if name not in left_out]) for batch in batches],
    )
    problems = left_out | _problems(recording.records, batches)
    if left_out := _with_importers(problems, recording.records):
        return left_out
    _hide([*hidden, *recording.records.values()])
    return {}


def has_torch() -> bool:
    return bool(_of_torch)


def module(name: str) -> Any:
    """Return a loaded module, even a hidden one, without revealing it. Return None if it is not loaded."""
    return _hidden[name].entries.get(name) if name in _hidden else sys.modules.get(name)


def why_torch_differs(env: Mapping[str, str]) -> str | None:
    """Return why the loaded torch may differ from one that is imported with `env`, if it may."""
    reasons = map(_Differences(env).affecting, _dependent_in_torch)
    return next((reason for reason in reasons if reason), None)


def has_changed_on_disk() -> bool:
    return any(_signature(file) != signature for file, signature in _files.items())


def watch_imports() -> None:
    """Tap the import system. `importlib.util.find_spec` keeps the original, so it reveals no module."""
    _bootstrap._find_spec = _find


# Preloading


def _record(recording: Recording, batches: list[tuple[Settings, list[str]]]) -> None:
    # The collector would take a fifth of the time, and nearly all that an import makes is there to stay.
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    recording.import_all(batches)
    if gc.get_threshold()[0] == _OBJECTS_PER_COLLECTION:
        gc.set_threshold(*thresholds)
    _records.update(recording.records)
    _path.update(sys.path)
    for record in recording.records.values():
        _written.update(record.writes.items())
        _top_names.update(name.partition(".")[0] for name in record.imports)
        if record.origin and os.path.isabs(record.origin):
            _files[record.origin] = _signature(record.origin)


def _conditions(batch: Batch) -> dict[str, str]:
    return {name: value for name, value in (_environ | batch.changes).items() if value is not None}


def _settings(batch: Batch) -> Settings:
    changed = _Differences(_conditions(batch)).changed(())
    return tuple(
        (name, value) for name, (_, value) in changed.items() if import_log.is_a_setting(name, value)
    )


def _signature(file: str) -> tuple[int, int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ctime_ns, status.st_size


def _problems(records: dict[str, Record], batches: list[Batch]) -> dict[str, str]:
    problems = {}
    for batch in batches:
        differences = _Differences(_conditions(batch))
        for name in batch.modules:
            if name in records and (reason := differences.affecting(records[name])):
                problems[name] = reason
    for name, record in records.items():
        if record.problem:
            problems.setdefault(name, f"{name} {record.problem}")
        elif record.origin and os.path.isabs(record.origin) and not _is_installed(record.origin):
            problems[name] = f"{name} is not installed, so it may change from run to run"
    return problems


def _with_importers(problems: dict[str, str], records: dict[str, Record]) -> dict[str, str]:
    """Return a reason for each recorded module that has a problem, or imports a module that has one."""
    importers: dict[str, list[str]] = {}
    for name, record in records.items():
        for imported in record.imports:
            importers.setdefault(imported, []).append(name)
    reasons, waiting = dict(problems), list(problems)
    while waiting:
        name = waiting.pop()
        for importer in importers.get(name, ()):
            if importer not in reasons:
                reasons[importer] = reasons[name]
                waiting.append(importer)
    return {name: reason for name, reason in reasons.items() if name in records}


def _is_installed(file: str) -> bool:
    return sites.kind_of(file) in (sites.Code.LIBRARY, sites.Code.STANDARD)


def _hide(records: list[Record]) -> None:
    for record in records:
        _forget_lazy_names(record)
    for record in reversed(records):
        for binding in reversed(record.bindings):
            binding.undo()
        if record.stored_rank:
            record.stored_rank.undo()
        for name in record.writes:
            set_variable(name, _environ.get(name))
        for name, entry in record.entries.items():
            sys.modules.pop(name, None)
            tap.hidden_modules[name] = entry
        _hidden.update(dict.fromkeys([record.name, *record.entries], record))
    for record in records:  # This leaves a fork much less to go through.
        record.imports = {name: None for name in record.imports if name in _hidden or "." not in name}
    watch_imports()


def _forget_lazy_names(record: Record) -> None:
    """Delete the names that a lazy package has cached. It would hand them out without an import."""
    package = record.entries.get(record.name)
    if record.names is None or not isinstance(package, ModuleType):
        return
    namespace = vars(package)
    for name in namespace.keys() - record.names:
        value = namespace[name]
        if isinstance(value, type | FunctionType | ModuleType) and f"{record.name}.{name}" not in _records:
            del namespace[name]
            try:
                is_lazy = getattr(package, name) is value
            except Exception:
                is_lazy = False
            namespace[name] = value
            if is_lazy:
                del namespace[name]


# Whether a real import would have gone the same way


class _Differences:
    """Compares a process's conditions with those under which modules were preloaded."""

    def __init__(self, conditions: Mapping[str, str]) -> None:
        conditions = as_without_nodes(conditions)
        # Each keeper has its own folder, for TMPDIR among others. What was learned under one holds for all.
        theirs, ours = conditions.get(TREE_VARIABLE), _environ.get(TREE_VARIABLE)
        if theirs and ours is not None and ours != theirs:
            conditions = {name: value.replace(theirs, ours) for name, value in conditions.items()}
        self._conditions = conditions
        self._changed: dict[Settings, dict[str, tuple[str | None, str | None]]] = {}

    def changed(self, settings: Settings) -> dict[str, tuple[str | None, str | None]]:
        """Return both values of each variable that differs, except in a way that the imports caused."""
        if settings not in self._changed:
            # A launcher that imports once for its children may itself be on a node.
            then, now = {**as_without_nodes(_environ), **dict(settings)}, self._conditions
            self._changed[settings] = {
                name: (then.get(name), now.get(name))
                for name in sorted(then.keys() | now.keys())
                if now.get(name) != then.get(name) and (name, now.get(name)) not in _written
            }
        return self._changed[settings]

    def affecting(self, record: Record) -> str | None:
        """Return why a module would run differently under these conditions, if it would."""
        if not (record.reads or record.prefixes) or record.name == import_effects.CAPTURES_GROUP:
            return None
        for name, values in self.changed(record.settings).items():
            if name in record.reads:
                return f"{record.name} reads {name} when it is imported"
            if name.startswith(record.prefixes) and not import_effects.is_read_later(name, *values):
                return f"{record.name} may read {name} when it is imported"
        return None


@functools.lru_cache(maxsize=1)
def _shadowed(path: tuple[str, ...]) -> set[str]:
    """Return the imported names under which the program's own folders have another module."""
    names: set[str] = set()
    for folder in set(path) - _path:
        with contextlib.suppress(OSError):
            names.update(file.partition(".")[0] for file in os.listdir(folder or "."))
    specs = (
        (name, _find_spec(name, None))
        for name in names & _top_names
        if name in _hidden or name not in sys.modules
    )
    return {
        name
        for name, spec in specs
        if spec and spec.origin not in (None, _records[name].origin if name in _records else None)
    }


def _mismatch(records: list[Record]) -> tuple[str, str] | None:
    """Return a module that would run differently if it were imported now, and the reason."""
    differences = _Differences(import_log.conditions())
    shadowed = _shadowed(tuple(entry for entry in sys.path if isinstance(entry, str)))
    for record in records:
        if reason := differences.affecting(record):
            return record.name, reason
        if record.entries and record.name in sys.modules:
            return record.name, f"the program puts a module of its own in the place of {record.name}"
        if shadowed and (names := shadowed.intersection(record.imports)):
            return (
                record.name,
                f"{record.name} imports {min(names)}, and the program has a module of that name",
            )
    return None


# Revealing


def _find(name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
    spec = _find_spec(name, path, target)
    if spec is None or target is not None:
        return spec
    if (record := _hidden.get(name)) and name in record.entries and record.origin == spec.origin:
        return ModuleSpec(name, _Revealer)  # type: ignore[arg-type]
    if spec.origin and os.path.isabs(spec.origin) and _is_installed(spec.origin) and name not in _left_out:
        import_log.note_import(name)
    return spec


class _Revealer:
    """The loader of a hidden module. It puts the real module in `sys.modules`, where the import finds it."""

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        _imp.acquire_lock()  # No other thread may see a module that is neither hidden nor shown.
        try:
            records = spec.loader_state = _loaded_with(spec.name)
            folder = import_log.folder
            if folder and (mismatch := _mismatch(records)):  # The harness ends this run, and makes it again.
                name, reason = mismatch
                control.ask(folder, "start_over", module=name, reason=reason, in_torch=name in _of_torch)
            _show(records)
        finally:
            _imp.release_lock()

    @staticmethod
    def exec_module(placeholder: Any) -> None:
        name, records = placeholder.__name__, placeholder.__spec__.loader_state
        real = sys.modules[name] = _records[name].entries[name]
        placeholder.__getattr__ = functools.partial(getattr, real)  # Another thread may hold the placeholder.
        for record in records:
            if record.output or record.draws or record.reads or record.stored_rank:
                _repeat(record)
        imports.announce([record.name for record in records if record.entries])


def _loaded_with(name: str) -> list[Record]:
    """Return the hidden modules that importing `name` loads, in the order in which they would finish."""
    if name not in _hidden:
        return []
    root = _hidden[name]
    seen, order, stack = {root}, [], [(root, iter(root.imports))]
    while stack:
        for imported in stack[-1][1]:
            if (record := _hidden.get(imported)) and record not in seen:
                seen.add(record)
                stack.append((record, iter(record.imports)))
                break
        else:
            order.append(stack.pop()[0])
    return order


def _show(records: Iterable[Record]) -> None:
    for record in records:
        sys.modules.update(record.entries)
        for name in (record.name, *record.entries):
            _hidden.pop(name, None)
            tap.hidden_modules.pop(name, None)
        for binding in record.bindings:
            binding.redo()
        for name, value in record.writes.items():
            # A module that also reads a variable is assumed to set only a default for it.
            if name not in record.reads or os.environ.get(name) == _environ.get(name):
                set_variable(name, value)


def _repeat(record: Record) -> None:
    """Repeat what an import printed, drew from `random`, or kept of the rank or of the default group."""
    if record.stored_rank:
        record.stored_rank.run_again()
    for fd, output in enumerate(record.output, 1):
        with contextlib.suppress(OSError):
            os.write(fd, output)
    for _ in range(record.draws):
        random.getrandbits(32)
    if record.name == import_effects.CAPTURES_GROUP and import_effects.has_default_group():
        loaded = record.entries[record.name]
        loaded.__spec__.loader.exec_module(loaded)
