"""Records what a launch has left on disk, since the checks see only the history."""

from __future__ import annotations

import glob
import io
import json
import os
import pickletools
import sys

from faultlab.harness.context import LaunchContext
from faultlab.harness.monitors.changed_files import changed_files
from faultlab.protocol import events
from faultlab.sandbox.paths import is_within
from faultlab.system import linux


def record(context: LaunchContext) -> None:
    spec, emit = context.spec, context.journal.emit
    for path in sorted(context.store_files):
        if path == spec.settings.store_file and is_released(path, spec.ranks):
            os.remove(path)
        emit(events.StoreFile, path=path, left=os.path.exists(path))
    _record_changed_files(context)
    for child in context.table.all:
        if child.rank is None or not child.pid:
            continue
        expected = spec.expected(child.rank, context.table.is_victim(child))
        for pattern in expected.files:
            filled = spec.fill(pattern, child.rank).removeprefix(spec.settings.workdir + os.sep)
            found = glob.iglob(filled, root_dir=spec.settings.workdir, recursive=True)
            emit(events.File, p=child.id, glob=pattern, found=any(found))
        if expected.dump:
            path = spec.fill(expected.dump, child.rank)
            state = dump_state(os.path.join(spec.settings.workdir, path), context.began_at)
            emit(events.Dump, p=child.id, path=path, state=state)


def _record_changed_files(context: LaunchContext) -> None:
    """Only where file operations are recorded, since those are what the files are compared with."""
    spec, settings = context.spec, context.spec.settings
    if settings.survey or settings.files:
        left_out = {*context.store_files, os.path.realpath(spec.folder.parent)}
        # A private copy reaches above the working folder, and holds the job's folders that lie elsewhere.
        copies = [folder for folder in settings.private if is_within(folder, str(spec.folder))]
        paths = changed_files(min(copies, key=len, default=settings.workdir), context.began_at, left_out)
        if paths:
            context.journal.emit(events.ChangedFiles, paths=sorted(map(settings.name_of, paths)))


def is_released(path: str, world_size: int) -> bool:
    """Whether a FileStore's file says that all ranks have released it, and is there all the same.

    Its destructor updates two counters in two steps, so when two ranks do that at once, neither may see
    that it was last. With the file that faultlab chose, no program is to blame for that.
    """
    log, fields = io.BytesIO(linux.read(path)), []
    while length := log.read(4):
        fields.append(log.read(int.from_bytes(length, sys.byteorder)))
    values = dict(zip(fields[::2], fields[1::2], strict=False))
    return values.get(b"refcount/") == b"0" and values.get(b"cleanup/") == b"%d" % world_size


def dump_state(path: str, since: float = 0.0) -> events.DumpState:
    """A flight-recorder dump is JSON or a pickle. A pickle is walked to its end, and never loaded."""
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_mtime < since:
                return "stale"
            data = file.read()
    except OSError:
        return "missing"
    try:
        if data.lstrip().startswith(b"{"):
            whole = "entries" in json.loads(data)
        else:
            whole = "entries" in [argument for _, argument, _ in pickletools.genops(data)]
    except ValueError:
        return "torn"
    return "whole" if whole else "torn"
