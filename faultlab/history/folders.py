"""Creates the folders of runs, OUT/NAME/0001, OUT/NAME/0002 and so on, which other users cannot read."""

from __future__ import annotations

import re
import uuid
from collections.abc import Iterable
from pathlib import Path

DEFAULT_OUT = ".faultlab"
SCENARIO_FILE = "scenario.yaml"
RESULT_FILE = "result.json"

_LONGEST_NAME_BYTES = 120  # well below the 255 that file systems allow, which leaves room for suffixes
# The latest number in each folder, so that ten thousand runs do not list it ten thousand times.
_latest: dict[Path, int] = {}


def safe_name(name: str) -> str:
    """Return a name that is safe as one component of a path, whatever characters `name` has."""
    plain = re.sub(r"[^\w.=+@-]+", "-", name).encode(errors="replace")[:_LONGEST_NAME_BYTES]
    return plain.decode(errors="ignore").strip("-.") or "scenario"


def replace_file(path: Path, content: Iterable[bytes]) -> None:
    """Replace a file atomically. Hard links to the old file keep the old content."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with partial.open("wb") as file:
            file.writelines(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def out_folder(out: Path) -> Path:
    """Create the folder of runs unless it exists, and return its absolute path."""
    if not out.exists():
        out.mkdir(0o700, parents=True, exist_ok=True)
        (out / ".gitignore").write_text("*\n")
    return out.resolve()


def new_run_folder(out: Path, name: str) -> Path:
    """Create and return the next numbered folder. Other processes may safely do so at the same time."""
    case = out_folder(out) / safe_name(name)
    case.mkdir(0o700, exist_ok=True)
    numbers = (int(path.name) for path in case.glob("*") if path.name.isdecimal())
    number = _latest.get(case) or max(numbers, default=0)
    while True:
        number = _latest[case] = number + 1
        try:
            (case / f"{number:04}").mkdir(0o700)
        except FileExistsError:
            continue
        except FileNotFoundError:  # Another process has removed the folder with its last run.
            case.mkdir(0o700, exist_ok=True)
            continue
        return case / f"{number:04}"
