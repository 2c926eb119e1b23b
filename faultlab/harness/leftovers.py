"""Records what a launch has left on disk, since the checks see only the history."""

from __future__ import annotations

import glob
import json
import os
import pickletools

from faultlab.harness.stage import Stage


def record(stage: Stage) -> None:
    spec, emit = stage.spec, stage.journal.emit
    for path in sorted(stage.store_files):
        emit("store_file", path=path, left=os.path.exists(path))
    for child in stage.roster.all:
        if child.rank is None or not child.pid:
            continue
        expected = spec.expected(child.rank, child.victim)
        for pattern in expected.files:
            filled = spec.fill(pattern, child.rank).removeprefix(spec.settings.workdir + os.sep)
            found = glob.iglob(filled, root_dir=spec.settings.workdir, recursive=True)
            emit("file", p=child.id, glob=pattern, found=any(found))
        if expected.dump:
            path = spec.fill(expected.dump, child.rank)
            emit("dump", p=child.id, path=path, state=dump_state(os.path.join(spec.settings.workdir, path)))


def dump_state(path: str) -> str:
    """A flight-recorder dump is JSON or a pickle. A pickle is walked to its end, and never loaded."""
    try:
        with open(path, "rb") as file:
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
