"""`copy_cwd`: each run of a case works in a private copy of the user's folder.

Three things protect the user's files. Paths in the scenario are redirected to the copy. Python processes
copy a linked file before they write it (`rank.copy_on_write`). And leases stop any other writer of one.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from faultlab.checks.words import listed
from faultlab.harness.errors import Interrupted
from faultlab.harness.processes.process_tree import ProcessTree
from faultlab.protocol.private_copy import RULES_VARIABLE, Rules, copy_file, is_within
from faultlab.runner.leases import Leases
from faultlab.runner.programs import scripts_of
from faultlab.runner.snapshot import Snapshot
from faultlab.scenario import Scenario
from faultlab.scenario.placeholders import escape, literal

_RULES_FILE, _REFUSALS_FILE = "copy.json", "refused-writes"
_MOST_NAMED = 3
_PARTLY_GUARDED = "too large to copy, so only writes from Python, torch.save and safetensors are caught"


class NeedsLargerCopy(Exception):
    """The run was stopped as it opened a linked file for writing. The next copy holds that file itself."""


class WriteRefused(Exception):
    """The program wrote to the user's folder by its real path, so its run shows nothing."""


class Copies:
    """The source of a case's copies: the folder as it is when this is made. Any thread may use it."""

    def __init__(self, scenario: Scenario, out: Path) -> None:
        cwd = literal(scenario.cwd or "") or os.getcwd()
        self.folder = os.path.realpath(cwd)
        scripts = [os.path.normpath(os.path.join(cwd, script)) for script in scripts_of(scenario)]
        scripts = [
            script for script in scripts if os.path.isfile(script) and not is_within(script, sys.prefix)
        ]
        # A program may write beside its own file, so that folder is copied too.
        homes = {os.path.dirname(script): os.path.realpath(os.path.dirname(script)) for script in scripts}
        roots = [self.folder, *(home for home in homes.values() if not is_within(home, self.folder))]
        self._out = str(out.resolve())
        self.snapshot = Snapshot(roots, homes.values(), self._out)
        self.spellings = {cwd: self.folder} | {root: root for root in roots} | homes
        if os.path.realpath(logical := os.environ.get("PWD", os.sep)) == self.folder:
            self.spellings[logical] = self.folder
        self.since_s: float | None = None  # see `Rules`
        self.written: set[str] = set()  # large files that a run has tried to write
        self.unguarded: set[str] = set()
        self.changed: set[str] = set()

    @contextlib.contextmanager
    def made(self, copy: Path, excluded: Sequence[str] = ()) -> Iterator[PrivateCopy]:
        """A copy in the empty folder `copy`. Leave the block only when the run's processes are gone."""
        snapshot, written = self.snapshot, set(self.written)
        snapshot.lay_out(str(copy))
        for path in written:
            os.remove(place := snapshot.place(path, str(copy)))
            copy_file(path, place)
        _leave_out(excluded, snapshot.place(self.folder, str(copy)))
        shared = [path for path in snapshot.large if path not in written]
        before = {path: _version(path) for path in (*shared, *snapshot.trees)}
        with contextlib.closing(Leases(shared)) as leases:
            self.unguarded.update(leases.unguarded)
            try:
                yield PrivateCopy(self, copy, leases)
            except (Interrupted, NeedsLargerCopy):
                if not (wanted := leases.wanted()):
                    raise
                self.written.update(wanted)
                raise NeedsLargerCopy from None
            finally:
                _remove_links(snapshot, str(copy))
        self.changed.update(path for path, version in before.items() if _version(path) != version)
        if (refusals := copy.with_name(_REFUSALS_FILE)).exists():
            path = os.fsdecode(refusals.read_bytes().partition(b"\0")[0])
            raise WriteRefused(
                f"the program tried to change {path}, and not its private copy, which faultlab refused; "
                "give it a relative path, or pass it a path below '${workdir}' as an argument"
            )

    def notes(self) -> list[str]:
        notes = [f"each run works in a private copy of {self.folder}"]
        if self.snapshot.trees:
            notes.append(f"{_PARTLY_GUARDED}: {_some(self.snapshot.trees)}")
        return notes

    def warnings(self, written: list[str]) -> list[str]:
        """`written` are the files that a run wrote, as its `write:` points name them."""
        own = [*self.snapshot.roots, self._out, *_scratch_folders()]
        warnings = []
        if outside := {p for p in written if os.path.isabs(p) and not any(is_within(p, one) for one in own)}:
            warnings.append(
                f"the program writes {_some(outside)}, outside its folder, so one run may affect another; "
                "give it a relative path"
            )
        if self.unguarded:
            warnings.append(f"{_PARTLY_GUARDED}: {_some(self.unguarded)}")
        if self.changed:
            warnings.append(
                f"{_some(self.changed)} changed during a run, and is too large to copy, so one run may have "
                "affected another; if the program writes there, point it at an empty folder"
            )
        return warnings


class PrivateCopy:
    """The copy of one run."""

    def __init__(self, copies: Copies, copy: Path, leases: Leases) -> None:
        snapshot, self._leases = copies.snapshot, leases
        self.workdir = Path(snapshot.place(copies.folder, str(copy)))
        # An environment must keep its own path, and a path in the run's folder is in the copy already.
        moves = {path: snapshot.place(real, str(copy)) for path, real in copies.spellings.items()}
        moves |= {path: path for path in (*snapshot.tools, sys.prefix, str(copy.parent))}
        self._moves = {escape(path): escape(place) for path, place in moves.items()}
        paths = "|".join(map(re.escape, sorted(self._moves.keys() - {os.sep}, key=len, reverse=True)))
        self._pattern = re.compile(rf"(?<![\w./}}-])(?:{paths})(?=$|[/\s'\":;,)])")
        rules = Rules(
            str(copy),
            snapshot.roots,
            _allowed(snapshot.roots, copy),
            str(copy.with_name(_REFUSALS_FILE)),
            copies.since_s,
        )
        copy.with_name(_RULES_FILE).write_text(json.dumps(rules))
        self._rules_file = os.path.relpath(copy.with_name(_RULES_FILE), self.workdir)

    @contextlib.contextmanager
    def guarded(self, tree: ProcessTree) -> Iterator[None]:
        """Ends the run as soon as a process waits to write a linked file. The tree must then be closed."""
        with self._leases.watched(tree.interrupt):
            yield
        if self._leases.wanted():
            raise NeedsLargerCopy

    def redirected(self, text: str) -> str:
        """A scenario's text, with each path in the user's folder redirected to the copy."""
        return self._moves.get(text) or self._pattern.sub(lambda found: self._moves[found[0]], text)

    def env(self, given: dict[str, str]) -> dict[str, str]:
        """A value with a placeholder is set for each run, and so does not call for a new warm parent."""
        own = {RULES_VARIABLE: f"${{workdir}}/{self._rules_file}"}
        return {"GIT_OPTIONAL_LOCKS": "0"} | given | own  # or else `git status` rewrites the user's index


def _scratch_folders() -> list[str]:
    """Libraries keep their temporary files and caches in these."""
    folders = (tempfile.gettempdir(), "/dev", "/proc", "~/.cache", "~/.triton")
    return [os.path.realpath(os.path.expanduser(folder)) for folder in folders]


def _allowed(roots: list[str], copy: Path) -> list[str]:
    inner = (folder for folder in _scratch_folders() if any(is_within(folder, root) for root in roots))
    return [str(copy.parent), *inner]


def _leave_out(globs: Sequence[str], workdir: str) -> None:
    """Of the copy, and never of what a link in it leads to."""
    for name in [name for one in globs for name in glob.glob(literal(one) or one, root_dir=workdir)]:
        path = os.path.join(workdir, name)
        if is_within(os.path.realpath(os.path.dirname(path)), os.path.realpath(workdir)) and os.path.lexists(
            path
        ):
            (shutil.rmtree if os.path.isdir(path) and not os.path.islink(path) else os.remove)(path)


def _remove_links(snapshot: Snapshot, copy: str) -> None:
    """A folder that is kept must not lead an archiver, or its reader, into the user's files."""
    real = functools.cache(os.path.realpath)
    for path in snapshot.linked:
        with contextlib.suppress(OSError):
            place = snapshot.place(path, copy)
            if os.readlink(place) == path and is_within(real(os.path.dirname(place)), copy):
                os.remove(place)


def _version(path: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return status.st_mtime_ns, status.st_size
    return None


def _some(paths: set[str] | list[str]) -> str:
    named = sorted(paths)[:_MOST_NAMED]
    return listed([*named, f"{len(paths) - len(named)} more"] if len(paths) > len(named) else named)
